"""Token files with their indexes, for tests that cannot import the real writers."""

import struct

import numpy as np


def write_megatron(path, sequences, document_indices=None, dtype="<u2", code=8, modes=()):
    lengths = np.array(list(map(len, sequences)), "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    bounds = np.array(range(len(sequences) + 1) if document_indices is None else document_indices, "<i8")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(sequences), len(bounds))
    path.with_suffix(".idx").write_bytes(b"".join([header, lengths, pointers, bounds, bytes(modes)]))
    np.concatenate(sequences).astype(dtype).tofile(path)
    return path


def write_datatrove(path, documents, mask=None):
    np.concatenate(documents).astype("<u2").tofile(path)
    np.cumsum(list(map(len, documents))).astype("<u8").tofile(f"{path}.index")
    if mask is not None:
        np.array(mask, bool).tofile(f"{path}.loss")
    return path
