"""Every random choice is a function of a key. The results are part of the state format."""

import hashlib
import json
import math

import numpy as np

Key = tuple[int | str, ...]

_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_HALF_WORD = np.uint64(32)
_as_json = json.JSONEncoder(default=int).encode


def entropy(key: Key) -> int:
    """Return 128 random bits that depend only on the key."""
    return int.from_bytes(hashlib.blake2b(_as_json(key).encode(), digest_size=16).digest(), "little")


def permutation(size: int, key: Key) -> np.ndarray:
    # NumPy freezes the results of RandomState across its releases, and not those of Generator.
    return np.random.RandomState(np.random.PCG64(entropy(key))).permutation(size)


def digest(value: object) -> str:
    """Return a short, stable fingerprint of plain data."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True, default=int).encode(), digest_size=6).hexdigest()


def permute(positions: np.ndarray, size: int, key: Key) -> np.ndarray:
    """Return the values at these positions of a permutation of `range(size)`, without storing the permutation.

    It is a Feistel network over the next square number. Values past `size` go through it again.
    """
    side = np.uint64(max(4, math.isqrt(size - 1) + 1))
    round_keys = np.frombuffer(hashlib.blake2b(str(entropy(key)).encode(), digest_size=48).digest(), "<u8")
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = np.divmod(values[outside], side)
        for round_key in round_keys:
            mixed = (right ^ round_key) * _ODD_MULTIPLIER
            mixed = (mixed ^ mixed >> _HALF_WORD) * _ODD_MULTIPLIER
            mixed = left + ((mixed >> _HALF_WORD) * side >> _HALF_WORD)
            left = right
            right = np.minimum(mixed, mixed - side)  # modulo `side`, as a negative one wraps around
        values[outside] = left * side + right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def seed_from(key: Key) -> int:
    """Derive a 63-bit seed, which torch's RNGs accept."""
    return entropy(key) >> 65
