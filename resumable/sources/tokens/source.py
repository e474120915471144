"""Files of tokens as a source of rows of one length."""

import glob
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from resumable.errors import OptionError
from resumable.order.rng import digest
from resumable.sources import names
from resumable.sources.base import Options, Source, SourceSpec, shuffle_settings
from resumable.sources.tokens.headers import ZEROS_BETWEEN, inspect_file
from resumable.sources.tokens.mapped import MappedFiles, MappedRows
from resumable.sources.tokens.shards import MaskedTokenRows, TokenRows, TokenShard
from resumable.sources.tokens.token_file import TokenFile
from resumable.state.settings import Contents, Settings
from resumable.storage.files import Location
from resumable.storage.hub import Commits
from resumable.storage.retry import Retrier
from resumable.streams.base import Plan
from resumable.streams.shards.shard_list import Entry
from resumable.streams.shards.sharded import Sharded
from resumable.streams.shuffling.window import Shuffled
from resumable.streams.stages.decoding import Decoded
from resumable.support import diagnostics

REMOTE_BUFFER_TOKENS = 1 << 24  # part of the state format
HEADERS_AT_ONCE = 16

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class TokenFiles(SourceSpec):
    files: list[TokenFile]
    length: int
    shuffle: bool
    seed: int | None

    @property
    def tokens_left(self) -> int:
        """The number of tokens at the ends of the files that do not fill a row."""
        return sum(file.tokens % self.length for file in self.files)

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        return f"open_tokens({len(self.files)} files, {self.length})", {}

    def adapt(self, options: Options) -> Source:
        labels = names.relative([file.location.url for file in self.files])
        has_masks = any(file.loss_mask for file in self.files)
        has_labels = has_masks and options.rules.reads_whole_indexes
        shards = [
            TokenShard(file, labels[number], self.length, number, has_labels) for number, file in enumerate(self.files)
        ]
        entries = list(map(Entry, shards))
        seed = options.seed_or(self.seed or 0)
        shuffle = options.shuffle(max(1, REMOTE_BUFFER_TOKENS // self.length) if self.shuffle else 0, self.seed or 0)
        described = [(label, file.dtype.str, file.digest) for label, file in zip(labels, self.files, strict=True)]
        contents = Contents(len(shards), "files", digest(described))
        plan: Plan
        if has_labels or any(file.location.remote for file in self.files):
            plan = Sharded(entries, shuffle)
            plan = Decoded(
                Shuffled(plan, shuffle.buffer, seed) if shuffle else plan,
                MaskedTokenRows() if has_labels else TokenRows(),
            )
            settings = shuffle_settings(seed, shuffle, contents)
        else:
            rows = MappedRows(self.files, self.length)
            plan = Decoded(MappedFiles(entries, seed=seed if shuffle else None, rows=rows), rows)
            settings = Settings(seed, contents, shuffle=bool(shuffle))
        source = with_index_traits(Source(plan, seed, len(shards), settings._replace(length=self.length)), self.files)
        source = replace(source, names_seed=self.seed is not None)
        if (wide := [file for file in self.files if file.doubt == ZEROS_BETWEEN]) and options.rules.checks_on_proof:
            return replace(source, doubts=(_too_narrow(wide[0]), *source.doubts))
        return source


def _too_narrow(file: TokenFile) -> str:
    return (
        f"Read as {file.dtype}, {file.location.url} has {ZEROS_BETWEEN}, so its tokens are twice as wide. Pass "
        f'dtype="uint{16 * file.dtype.itemsize}". If those zeros really are tokens, pass verify=False.'
    )


def with_index_traits(source: Source, files: list[TokenFile]) -> Source:
    doubts = tuple(file.index_doubt for file in files if file.index_doubt)
    return replace(source, doubts=doubts)


def token_files(paths: Paths, length: int, dtype: Any, shuffle: bool, seed: int | None) -> TokenFiles:
    try:
        kind = (
            None if dtype is None else np.dtype(str(dtype).removeprefix("torch.") if "torch." in str(dtype) else dtype)
        )
    except TypeError as error:
        raise OptionError(f'dtype must be an integer type, such as "uint16", not {dtype!r}.') from error
    files = inspected(paths, kind)
    source = TokenFiles(files, length, shuffle, seed)
    if not any(file.tokens >= length for file in files):
        raise OptionError(f"No file contains as many as length={length} tokens. Choose a smaller length.")
    if source.tokens_left:
        diagnostics.log(f"open_tokens leaves out {source.tokens_left} tokens at the ends of {len(files)} file(s).")
    return source


def inspected(
    paths: Paths, dtype: np.dtype[Any] | None, inspect: Callable[..., TokenFile] = inspect_file
) -> list[TokenFile]:
    """Inspect the files that these paths and patterns name."""
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    urls = [url for path in given for url in _expanded(os.fspath(path))]
    if not urls:
        raise OptionError("No file of tokens was given. Check the pattern or folder that they were listed from.")
    retrier = Retrier(logs=True)
    commits = Commits(retrier)
    locations = [Location(url).pinned(commits) for url in urls]
    with (
        diagnostics.telling_if_slow("reading the headers of the token files"),
        ThreadPoolExecutor(HEADERS_AT_ONCE) as threads,
    ):
        files = list(threads.map(lambda location: inspect(location, dtype, retrier), locations))
    if doubtful := next((file for file in files if file.doubt), None):
        diagnostics.Announcer().warn(
            f"Read as {doubtful.dtype}, {doubtful.location.url} has {doubtful.doubt}, which is not like a vocabulary's "
            "tokens. Check dtype=."
        )
    return files


def _expanded(path: str) -> list[str]:
    if "://" in path:
        return [path]
    path = os.path.abspath(os.path.expanduser(path))
    found = [path] if os.path.exists(path) else sorted(glob.glob(path))
    if not found or not all(map(os.path.isfile, found)):
        raise OptionError(f'{path} is no file. Pass files of tokens, or a pattern such as "data/*.bin".')
    return found
