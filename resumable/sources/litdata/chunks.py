"""Fetching litdata's chunks with its downloaders, and decoding them with its item loaders."""

import copy
import io
import json
import os
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import litdata
from botocore.config import Config
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from litdata.streaming import item_loader
from litdata.streaming.config import ChunksConfig
from litdata.streaming.downloader import Downloader, get_downloader
from litdata.streaming.sampler import ChunkedIndex
from litdata.streaming.serializers import _get_serializers
from litdata.utilities.hf_fs import parse_hf_url

from resumable.order.rng import digest
from resumable.sources.chunked.reader import ChunkFile, Read, local_version, s3_object, s3_version
from resumable.sources.chunked.source import origin_of
from resumable.sources.litdata.items import owning, random_access

DOWNLOAD_TIMEOUT = 60
_S3 = ("s3://", "r2://")


class LitdataChunks:
    def __init__(self, dataset: Any) -> None:
        self._dataset = copy.copy(dataset)
        self._dataset.cache = self._dataset.shuffler = None
        self._dataset.input_dir = copy.copy(dataset.input_dir)
        overrides = type(dataset).__getitem__ is not litdata.StreamingDataset.__getitem__
        self.uses_rng = overrides or hasattr(dataset, "transform")
        self._encryption = dataset._encryption
        self._loader = copy.deepcopy(dataset.item_loader or item_loader.PyTreeLoader())
        self._loader.set_batch_decode(0)  # else it decodes rows that are not asked for
        trust = {"allow_pickle": dataset._allow_pickle} if hasattr(dataset, "_allow_pickle") else {}
        serializers = _get_serializers(dataset.serializers, **trust)
        self._serializers = {name: owning(serializer, name) for name, serializer in serializers.items()}
        self._index = ChunksConfig(
            dataset.input_dir.path,
            self._serializers,
            None,
            copy.deepcopy(self._loader),
            dataset.subsampled_files,
            dataset.region_of_interest,
        )
        self._entries = self._index._chunks or []
        self._remote = dataset.input_dir.url and dataset.input_dir.url.removeprefix("local:")
        folder = self._remote or dataset.input_dir.path
        self.chunks = [
            ChunkFile(
                name=entry["filename"],
                start=int(interval.roi_start_idx - interval.chunk_start),
                stop=int(interval.roi_end_idx - interval.chunk_start),
                size=entry["chunk_bytes"],
                origin=origin_of(folder, entry["filename"]),
                in_place=not self._remote and not self._is_packed(entry["filename"]),
            )
            for entry, interval in zip(self._entries, self._index.intervals, strict=True)
        ]
        self._downloaders: dict[int, Any] = {}
        # Where nothing tells one version of a chunk from another, no other run's copy can be trusted.
        index = json.loads(Path(dataset.input_dir.path, "index.json").read_bytes()) if self._remote else {}
        self._written_at = index.get("updated_at") or uuid.uuid4().hex

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_downloaders": {}}

    def version(self, chunk: int) -> str:
        origin = self.chunks[chunk].origin
        if "://" not in origin:
            return local_version(origin)
        if origin.startswith(_S3):
            return s3_version(self._downloader()._client.client, origin)
        if origin.startswith("hf://"):
            return self._hub_version(origin)
        return digest([self._written_at, self._entries[chunk]])

    def _hub_version(self, origin: str) -> str:
        repository, revision, name = parse_hf_url(origin)
        options = self._dataset.storage_options or {}
        url = hf_hub_url(repository, name, repo_type="dataset", revision=revision, endpoint=options.get("endpoint"))
        return get_hf_file_metadata(url, options.get("token"), endpoint=options.get("endpoint")).etag or ""

    def fetch(self, chunk: int, scratch: Path) -> bytes:
        info = self.chunks[chunk]
        if "://" not in info.origin:
            data = Path(info.origin).read_bytes()
        elif info.origin.startswith("hf://"):  # litdata's downloader hides an outage of the Hub
            repository, revision, name = parse_hf_url(info.origin)
            options = {"repo_type": "dataset", "revision": revision, **(self._dataset.storage_options or {})}
            data = Path(hf_hub_download(repository, name, cache_dir=scratch, **options)).read_bytes()
        elif info.origin.startswith(_S3):  # in one request, where its downloader takes three
            data = self._downloader()._client.client.get_object(**s3_object(info.origin))["Body"].read()
        elif type(downloader := self._downloader()).download_fileobj is Downloader.download_fileobj:
            downloader.download_file(info.origin, str(scratch / "download"))
            data = (scratch / "download").read_bytes()
        else:
            downloader.download_fileobj(info.origin, file := io.BytesIO())
            data = file.getvalue()
        compressor = self._index._compressor
        return compressor.decompress(data) if compressor and self._is_packed(info.name) else data

    def open(self, chunk: int, path: str) -> Callable[[int], Any]:
        loader = copy.deepcopy(self._loader)
        loader.setup(self._index.config, [self._entries[chunk]], self._serializers)
        loader.set_mmap_allowed_chunks({0})
        load = partial(loader.load_item_from_chunk, chunk_index=0, chunk_filepath=path, begin=0, filesize_bytes=0)
        if self._index.config.get("encryption"):
            return partial(load, encryption=self._encryption)
        return random_access(loader, load, path)

    def items(self, read: Read) -> Read:
        if not self.uses_rng:
            return read
        dataset = copy.copy(self._dataset)
        dataset.cache = _CacheStandIn(self._index, read)
        intervals = self._index.intervals
        chunks = self.chunks

        def item(chunk: int, row: int) -> Any:
            size = chunks[chunk].stop - chunks[chunk].start
            return dataset[ChunkedIndex(intervals[chunk].chunk_start + row, chunk, chunk_size=size)]

        return item

    def _is_packed(self, name: str) -> bool:
        return self._index._compressor is not None and f".{self._index.compression}" in name

    def _downloader(self) -> Any:
        if os.getpid() not in self._downloaders:
            dataset = self._dataset
            options = dict(self._dataset.storage_options or {})
            if self._remote.startswith("s3://"):  # its own default is a thousand attempts; the user's config stays
                limits = {"connect_timeout": DOWNLOAD_TIMEOUT, "read_timeout": DOWNLOAD_TIMEOUT}
                options.setdefault("config", Config(retries={"total_max_attempts": 1}, **limits))
            sessions = dataset.session_options or {}
            downloader = get_downloader(self._remote, dataset.input_dir.path, [], options, sessions)
            # Threads that race here must share one: its client takes longer to make than most downloads.
            self._downloaders.setdefault(os.getpid(), downloader)
        return self._downloaders[os.getpid()]


class _CacheStandIn:
    """All that `StreamingDataset.__getitem__` asks of its cache."""

    def __init__(self, index: Any, read: Read) -> None:
        self._intervals = index.intervals
        self._read = read
        self._get_chunk_index_from_index = index._get_chunk_index_from_index

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int):
            index = ChunkedIndex(*self._get_chunk_index_from_index(index))
        return self._read(index.chunk_index, index.index - self._intervals[index.chunk_index].chunk_start)
