"""MDS folders, opened by their path."""

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from resumable.errors import UnsupportedSourceError
from resumable.sources.base import Options, Source, SourceSpec
from resumable.sources.chunked.source import cache_for, chunked_source, origin_of
from resumable.sources.mosaic.shards import Downloaders, Folder, MosaicShards
from resumable.storage.retry import Retrier, is_refusal, is_transient
from resumable.support import diagnostics
from resumable.support.text import without_secrets


@dataclass(frozen=True)
class MDSFolder(SourceSpec):
    folder: Folder
    shards: list[Any]
    shuffle: bool
    seed: int | None

    def adapt(self, options: Options) -> Source:
        shards = MosaicShards(self.shards, [self.folder] * len(self.shards), None)
        cache = cache_for(shards, options, None, None)
        return chunked_source(shards, range(len(self.shards)), cache, options, self.shuffle, self.seed)

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        return f"open_mds({without_secrets(self.folder.path)!r})", {}


def read_index(
    path: str | os.PathLike[str], shuffle: bool, seed: int | None, validate_hash: str | None, allow_unsafe_types: bool
) -> MDSFolder:
    try:
        from streaming.base.format import reader_from_json
    except ImportError as error:
        raise UnsupportedSourceError(f"open_mds needs the package mosaicml-streaming ({error}).") from error
    path = os.fspath(path)
    remote = "://" in path or urlsplit(path).scheme == "dbfs"
    folder = Folder(path if remote else os.path.abspath(path), remote, validate_hash)
    try:
        with diagnostics.telling_if_slow("reading the MDS index"), tempfile.TemporaryDirectory() as scratch:
            download = partial(Downloaders().download, origin_of(folder.path, "index.json"), folder, Path(scratch))
            index = json.loads(Retrier(logs=True).call(download, path))
            shards = [reader_from_json(folder.path, None, entry) for entry in index["shards"]]
    except Exception as error:
        if is_transient(error) or is_refusal(error):
            raise
        raise UnsupportedSourceError(
            f"{folder.path} has no readable MDS index ({error!r}). Pass the folder with MDSWriter's index.json."
        ) from error
    for shard in shards:
        shard.validate(allow_unsafe_types)
    return MDSFolder(folder, shards, shuffle, seed)
