"""Every random choice is a function of a key. The results are part of the state format."""

import hashlib
import json

import numpy as np

Key = tuple[int | str, ...]


def entropy(key: Key) -> int:
    """128 bits that depend on the key alone."""
    return int.from_bytes(hashlib.blake2b(json.dumps(key, default=int).encode(), digest_size=16).digest(), "little")


def permutation(size: int, key: Key) -> np.ndarray:
    # NumPy freezes the results of RandomState across its releases, and not those of Generator.
    return np.random.RandomState(np.random.PCG64(entropy(key))).permutation(size)


def digest(value: object) -> str:
    """A short, stable fingerprint of plain data."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True, default=int).encode(), digest_size=6).hexdigest()
