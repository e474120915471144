"""litdata's StreamingDataset. Its item loaders decode; its threads, locks and eviction are never used."""

import copy
import io
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import litdata

from resumable.errors import UnsupportedSourceError
from resumable.order.chance import digest
from resumable.sources.base import Options, Source
from resumable.sources.chunk_reader import Chunk, Read
from resumable.sources.chunked import cache_for, chunked_source, origin_of
from resumable.sources.mix import mixed_source

_MOVED = "litdata {} lacks what we build on ({}). Install litdata 0.2.76, or upgrade resumable."
DOWNLOAD_TIMEOUT = 60

try:
    from botocore.config import Config
    from litdata.streaming import item_loader
    from litdata.streaming.cache import _resolve_max_cache_size
    from litdata.streaming.config import ChunksConfig
    from litdata.streaming.downloader import get_downloader
    from litdata.streaming.sampler import ChunkedIndex
    from litdata.streaming.serializers import _get_serializers
    from litdata.utilities.dataset_utilities import get_default_cache_dir

    from resumable.sources.litdata_items import owning, random_access, require_seam
except ImportError as error:
    raise UnsupportedSourceError(_MOVED.format(litdata.__version__, error)) from error


def adapt(dataset: Any, options: Options) -> Source | None:
    if isinstance(dataset, litdata.ParallelStreamingDataset):
        raise UnsupportedSourceError(
            "A ParallelStreamingDataset pairs rows by their place in its own order, which cannot be kept. Write "
            "the pairs as one dataset, or give each source a loader of its own."
        )
    kinds = (litdata.StreamingDataset, litdata.CombinedStreamingDataset)
    base: Any = next((kind for kind in kinds if isinstance(dataset, kind)), None)
    if not base:
        return None
    for method in ("__iter__", "__next__"):
        if getattr(type(dataset), method, None) is not getattr(base, method, None):
            raise UnsupportedSourceError(
                f"{type(dataset).__name__} overrides {method}, which would never run: the order is ours. Move "
                "that code into __getitem__ or transform=."
            )
    try:
        return _single(dataset, options) if base is kinds[0] else _combined(dataset, options)
    except AttributeError as error:
        raise UnsupportedSourceError(_MOVED.format(litdata.__version__, error)) from error


def _single(dataset: Any, options: Options) -> Source:
    library = _Litdata(dataset)
    folder = str(options.cache_dir or dataset.cache_dir.path or get_default_cache_dir())
    cache = cache_for(library, options, folder, _resolve_max_cache_size(dataset.max_cache_size, folder))
    return chunked_source(library, range(len(library.chunks)), cache, options, dataset.shuffle, dataset.seed)


def _combined(dataset: Any, options: Options) -> Source:
    if dataset._batching_method != "stratified":
        raise UnsupportedSourceError('Only batching_method="stratified" is supported: a batch mixes the sources.')
    members, weights = {}, {}
    for place, (member, weight) in enumerate(zip(dataset._datasets, dataset._weights, strict=True)):
        source = adapt(member, options)
        assert source
        # Its own weights come from lengths, which it computes by the ranks that it happened to find.
        weight = source.plan.count(0, 1) if dataset._iterate_over_all else weight
        if weight:
            members[f"{place:02}"], weights[f"{place:02}"] = source, weight
    return mixed_source(
        members, weights, "each" if dataset._iterate_over_all else "first", options.seed_or(dataset._seed)
    )


class _Litdata:
    def __init__(self, dataset: Any) -> None:
        self._dataset = copy.copy(dataset)
        self._dataset.cache = self._dataset.shuffler = None
        self._dataset.input_dir = copy.copy(dataset.input_dir)
        overrides = type(dataset).__getitem__ is not litdata.StreamingDataset.__getitem__
        self.draws = overrides or hasattr(dataset, "transform")
        self._encryption = dataset._encryption
        self._loader = copy.deepcopy(dataset.item_loader or item_loader.PyTreeLoader())
        self._loader.set_batch_decode(0)  # else it decodes rows that are not asked for
        self._serializers = {
            name: owning(serializer, name) for name, serializer in _get_serializers(dataset.serializers).items()
        }
        self._index = ChunksConfig(
            dataset.input_dir.path,
            self._serializers,
            None,
            copy.deepcopy(self._loader),
            dataset.subsampled_files,
            dataset.region_of_interest,
        )
        self._remote = dataset.input_dir.url and dataset.input_dir.url.removeprefix("local:")
        folder = self._remote or dataset.input_dir.path
        written = os.path.getmtime(os.path.join(dataset.input_dir.path, "index.json"))
        # litdata keeps a remote index in a folder that is named after the time when it was written.
        version = digest([os.path.basename(dataset.input_dir.path) if self._remote else written])
        self.chunks = [
            Chunk(
                name=entry["filename"],
                start=int(interval.roi_start_idx - interval.chunk_start),
                stop=int(interval.roi_end_idx - interval.chunk_start),
                size=entry["chunk_bytes"],
                origin=origin_of(folder, entry["filename"]),
                in_place=not self._remote and not self._is_packed(entry["filename"]),
                version=version,
            )
            for entry, interval in zip(self._index._chunks, self._index.intervals, strict=True)
        ]
        self._downloaders: dict[int, Any] = {}
        require_seam(self._loader)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_downloaders": {}}

    def fetch(self, chunk: int, scratch: Path) -> bytes:
        info = self.chunks[chunk]
        if "://" in info.origin:
            file = io.BytesIO()
            self._downloader().download_fileobj(info.origin, file)
            data = file.getvalue()
        else:
            data = Path(info.origin).read_bytes()
        return self._index._compressor.decompress(data) if self._is_packed(info.name) else data

    def open(self, chunk: int, path: str) -> Callable[[int], Any]:
        loader = copy.deepcopy(self._loader)
        loader.setup(self._index.config, [self._index._chunks[chunk]], self._serializers)
        loader.set_mmap_allowed_chunks({0})
        load = partial(loader.load_item_from_chunk, chunk_index=0, chunk_filepath=path, begin=0, filesize_bytes=0)
        if self._index.config.get("encryption"):
            return partial(load, encryption=self._encryption)
        return random_access(loader, load, path)

    def items(self, read: Read) -> Read:
        if not self.draws:
            return read
        dataset = copy.copy(self._dataset)
        dataset.cache = _CacheStandIn(self._index, read)
        intervals, chunks = self._index.intervals, self.chunks

        def item(chunk: int, row: int) -> Any:
            size = chunks[chunk].stop - chunks[chunk].start
            return dataset[ChunkedIndex(intervals[chunk].chunk_start + row, chunk, chunk_size=size)]

        return item

    def _is_packed(self, name: str) -> bool:
        return self._index._compressor is not None and f".{self._index.compression}" in name

    def _downloader(self) -> Any:
        if os.getpid() not in self._downloaders:
            dataset, options = self._dataset, dict(self._dataset.storage_options or {})
            if self._remote.startswith("s3://"):  # its own default is a thousand attempts
                limits = {"connect_timeout": DOWNLOAD_TIMEOUT, "read_timeout": DOWNLOAD_TIMEOUT}
                options.setdefault("config", Config(retries={"total_max_attempts": 1}, **limits))
            downloader = get_downloader(
                self._remote, dataset.input_dir.path, [], options, dataset.session_options or {}
            )
            self._downloaders[os.getpid()] = downloader
        return self._downloaders[os.getpid()]


class _CacheStandIn:
    """All that `StreamingDataset.__getitem__` asks of its cache."""

    def __init__(self, index: Any, read: Read) -> None:
        self._intervals, self._read = index.intervals, read
        self._get_chunk_index_from_index = index._get_chunk_index_from_index

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int):
            index = ChunkedIndex(*self._get_chunk_index_from_index(index))
        return self._read(index.chunk_index, index.index - self._intervals[index.chunk_index].chunk_start)
