"""The functions that open files as a source."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from resumable.errors import OptionError
from resumable.sources.custom import CustomShards
from resumable.sources.mosaic.folders import read_index
from resumable.sources.tokens.documents import document_files
from resumable.sources.tokens.source import Paths, token_files
from resumable.support.arguments import optional_count, require_count
from resumable.transforms.pipeline import Pipeline


def from_shards(shards: Iterable[Any], read: Callable[[Any, int], Iterable[Any]]) -> Pipeline:
    """Create a source from your own shards and reader. The `ResumableDataset` around it can shuffle it.

    Args:
        shards: Paths, URLs or other plain values, the same on every rank. A state knows them by these names.
        read: `read(shard, start)` yields that shard's rows from row number `start` on, the same ones each time.
            A resume is as quick as its way of getting to `start`.

    Examples:
        >>> def read(word, start):
        ...     yield from word[start:]
        >>> "".join(from_shards(["exact", "ly"], read).head(9))
        'exactly'
    """
    if isinstance(shards, str | bytes | set | frozenset) or not isinstance(shards, Iterable):
        raise OptionError(f"shards must be a list in a fixed order, such as sorted paths, not {type(shards).__name__}.")
    if not callable(read):
        raise OptionError(f"read must be a function of (shard, start) that yields rows, not {read!r}.")
    if not (shards := list(shards)):
        raise OptionError("shards is empty. Check the pattern or folder that it was listed from.")
    return Pipeline(CustomShards(shards, read))


def open_tokens(
    paths: Paths, length: int, *, dtype: Any = None, shuffle: bool = False, seed: int | None = None
) -> Pipeline:
    """Files of tokens as a source, whose rows contain `input_ids`: int64 tensors of `length`.

    It reads raw arrays (nanoGPT's `.bin`, OLMo's `.npy`), real `.npy` files, llm.c's shards, Megatron's `.bin` with
    its `.idx` beside it, and datatrove's `.ds`. The tokens at a file's end that fill no row are left out: their number
    is logged, and is the result's `tokens_left`.

    Args:
        paths: A path, a local pattern such as "data/*.bin", a URL, or a list of those.
        length: The tokens in a row.
        dtype: The type of the tokens, such as "uint16". Files without a header need it.
        shuffle: Local files are shuffled all together, and remote ones through a buffer.
        seed: Seeds the shuffle. None follows the script's seed.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> with tempfile.NamedTemporaryFile() as file:
        ...     np.arange(6, dtype="uint16").tofile(file.name)
        ...     [row["input_ids"].tolist() for row in open_tokens(file.name, 3, dtype="uint16").head()]
        [[0, 1, 2], [3, 4, 5]]
    """
    length = require_count("length", length, 1)
    seed = optional_count("seed", seed, 0)
    return Pipeline(token_files(paths, length, dtype, bool(shuffle), seed))


def open_documents(paths: Paths, *, shuffle: bool = False, seed: int | None = None) -> Pipeline:
    """Tokenized documents as a source for `pack`. A row contains one document's `input_ids`, as an int64 tensor.

    It reads Megatron's `.bin` with its `.idx` beside it, and datatrove's `.ds` with its `.ds.index`.

    Args:
        paths: A `.bin` or `.ds` file, a local pattern such as "data/*.ds", a URL, or a list of those.
        shuffle: Shuffle the files, and their documents through a buffer of 10,000, or of `shuffle_buffer`.
        seed: Seeds the shuffle. None follows the script's seed.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     np.array([7, 8, 9], "<u2").tofile(f"{folder}/a.ds")
        ...     np.array([2, 3], "<u8").tofile(f"{folder}/a.ds.index")
        ...     [row["input_ids"].tolist() for row in open_documents(f"{folder}/a.ds").head()]
        [[7, 8], [9]]
    """
    return Pipeline(document_files(paths, bool(shuffle), optional_count("seed", seed, 0)))


def open_mds(
    path: str | os.PathLike[str],
    *,
    shuffle: bool = False,
    seed: int | None = None,
    validate_hash: str | None = None,
    allow_unsafe_types: bool = False,
) -> Pipeline:
    """Open an MDS folder as a source.

    It avoids Mosaic's constructor, whose shared memory outlives a killed job and blocks the next job.

    Args:
        path: The folder that contains `index.json`: a local path, or any URL that Mosaic or fsspec knows.
        shuffle: Whether to shuffle the shards and their rows.
        seed: Seeds the shuffle. None follows the script's seed.
        validate_hash: The name of a hash in the index, against which each shard is checked. None means the fastest
            one there.
        allow_unsafe_types: Whether to read pickled columns, which can run code.

    Examples:
        ```python
        dataset = ResumableDataset(open_mds("s3://bucket/train", shuffle=True))
        ```
    """
    return Pipeline(read_index(path, shuffle, seed, validate_hash, allow_unsafe_types))
