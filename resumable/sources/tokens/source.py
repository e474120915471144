"""`open_tokens`."""

import glob
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from resumable import diagnostics
from resumable.arguments import require_count
from resumable.errors import OptionError
from resumable.order.rng import digest
from resumable.sources import names
from resumable.sources.base import Options, Source, SourceSpec, shuffle_settings
from resumable.sources.tokens.headers import TokenFile, inspect_file
from resumable.sources.tokens.mapped import MappedFiles, MappedRows
from resumable.sources.tokens.shards import TokenRows, TokenShard
from resumable.state.settings import Contents, Settings
from resumable.storage.retry import Retrier
from resumable.streams.base import Plan
from resumable.streams.rows.decoding import Decoded
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled

REMOTE_BUFFER_TOKENS = 1 << 24  # part of the state format
HEADERS_AT_ONCE = 16

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class TokenFiles(SourceSpec):
    files: list[TokenFile]
    length: int
    shuffle: bool
    seed: int

    @property
    def tokens_left(self) -> int:
        """Those at the files' ends that fill no row."""
        return sum(file.tokens % self.length for file in self.files)

    def adapt(self, options: Options) -> Source:
        labels = names.relative([file.location.url for file in self.files])
        shards = [TokenShard(file, labels[number], self.length, number) for number, file in enumerate(self.files)]
        entries, seed = list(map(Entry, shards)), options.seed_or(self.seed)
        shuffle = options.shuffle(max(1, REMOTE_BUFFER_TOKENS // self.length) if self.shuffle else 0, self.seed)
        described = [(label, file.dtype.str, file.digest) for label, file in zip(labels, self.files, strict=True)]
        contents = Contents(len(shards), "files", digest(described))
        plan: Plan
        if any(file.location.remote for file in self.files):
            plan = Sharded(entries, shuffle)
            plan = Decoded(Shuffled(plan, shuffle.buffer, seed) if shuffle else plan, TokenRows())
            settings = shuffle_settings(seed, shuffle, contents)
        else:
            rows = MappedRows(self.files, self.length)
            plan = Decoded(MappedFiles(entries, seed=seed if shuffle else None, rows=rows), rows)
            settings = Settings(seed, contents, shuffle=bool(shuffle))
        return Source(plan, seed, len(shards), settings._replace(length=self.length))


def open_tokens(
    paths: Path | Iterable[Path], length: int, *, dtype: Any = None, shuffle: bool = False, seed: int = 0
) -> TokenFiles:
    """Files of tokens as a source, whose rows hold `input_ids`: int64 tensors of `length`.

    It reads raw arrays (nanoGPT's `.bin`, OLMo's `.npy`), real `.npy` files, llm.c's shards, Megatron's `.bin` with
    its `.idx` beside it, and datatrove's `.ds`. The tokens at a file's end that fill no row are left out: their number
    is logged, and is the result's `tokens_left`.

    Args:
        paths: A path, a local pattern such as "data/*.bin", a URL, or a list of those.
        length: The tokens in a row.
        dtype: The type of the tokens, such as "uint16". Files without a header need it.
        shuffle: Local files are shuffled all together, and remote ones through a buffer.
        seed: Seeds the shuffle.

    >>> import tempfile
    >>> from resumable import ResumableDataset
    >>> with tempfile.NamedTemporaryFile() as file:
    ...     np.arange(6, dtype="uint16").tofile(file.name)
    ...     [row["input_ids"].tolist() for row in ResumableDataset(open_tokens(file.name, 3, dtype="uint16"))]
    [[0, 1, 2], [3, 4, 5]]
    """
    length, seed = require_count("length", length, 1), require_count("seed", seed, 0)
    try:
        kind = None if dtype is None else np.dtype(str(dtype)[6:] if str(dtype).startswith("torch.") else dtype)
    except TypeError as error:
        raise OptionError(f'dtype must be an integer type, such as "uint16", not {dtype!r}.') from error
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    urls = [url for path in given for url in _expanded(os.fspath(path))]
    if not urls:
        raise OptionError("open_tokens was given no file. Check the pattern or folder that they were listed from.")
    retrier = Retrier(logs=True)
    with ThreadPoolExecutor(HEADERS_AT_ONCE) as threads:
        files = list(threads.map(lambda url: inspect_file(url, kind, retrier), urls))
    if doubtful := next((file for file in files if file.doubt), None):
        diagnostics.Announcer().warn(
            f"Read as {doubtful.dtype}, {doubtful.location.url} has {doubtful.doubt}, which is not like a vocabulary's "
            "tokens. Check dtype=."
        )
    source = TokenFiles(files, length, bool(shuffle), seed)
    if not any(file.tokens >= length for file in files):
        raise OptionError(f"No file holds as many as length={length} tokens. Choose a smaller length.")
    if source.tokens_left:
        diagnostics.log(f"open_tokens leaves out {source.tokens_left} tokens at the ends of {len(files)} file(s).")
    return source


def _expanded(path: str) -> list[str]:
    if "://" in path:
        return [path]
    path = os.path.abspath(os.path.expanduser(path))
    found = [path] if os.path.exists(path) else sorted(glob.glob(path))
    if not found or not all(map(os.path.isfile, found)):
        raise OptionError(f'{path} is no file. Pass files of tokens, or a pattern such as "data/*.bin".')
    return found
