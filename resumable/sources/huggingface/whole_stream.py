"""The fallback: part of a pipeline, run by `datasets` itself as one stream and resumed by counting rows."""

import types
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import count
from typing import Any

from datasets import iterable_dataset as hf

from resumable.order.rng import Key
from resumable.sources import generated
from resumable.sources.huggingface import nodes
from resumable.sources.huggingface.nodes import Node, kind
from resumable.sources.huggingface.shards import ordered_arguments
from resumable.state.fingerprints import bytes_digest, table_digest
from resumable.storage.files import Location
from resumable.storage.remote import UnknownSizeError
from resumable.storage.retry import Retrier
from resumable.streams.rows.randomness import seeded
from resumable.streams.rows.views import Data
from resumable.streams.shards.shard import Chunk, Request, Shard, numbered

# Both are part of the state format.
MOST_FILES_STAMPED = 64
STAMPED_BYTES = 1 << 14


class WholeStream(Shard):
    name = "the whole stream"
    may_vary = True  # the user's functions have run on its rows
    stamps_cursor = True

    def __init__(
        self,
        node: Node,
        as_tables: bool,
        maybe_endless: bool,
        cause: str,
        remedy: str,
        identity: str,
        files: Sequence[Shard],
        retrier: Retrier,
    ) -> None:
        self._identity = identity
        self._mapped = nodes.contains(node, "MappedExamples")
        self._locations = [file.location for file in files[:MOST_FILES_STAMPED] if file.location]
        self._retry_timeout = retrier.timeout
        self.samplers = tuple(dict.fromkeys(sampler for file in files for sampler in file.samplers))
        self.is_generated = bool(self.samplers) and not self._mapped and not as_tables
        self._node = node
        self._as_tables = as_tables
        self.maybe_endless = maybe_endless
        self.most_rows = node.n if kind(node) == "TakeExamples" else None
        self.caveat = (
            f"Because of {cause}, the pipeline up to there runs as one stream. That is exact but slow: every "
            f"lane reads all of it, and a resume reads it again from its start. {remedy}"
        )

    def identity(self) -> Any:
        return self._identity

    def size_stamp(self) -> int:
        """Return a digest of the sizes and first bytes of the first files, where the stream starts reading."""
        if not self._locations:
            return 0
        with ThreadPoolExecutor(len(self._locations)) as threads:
            return bytes_digest(b"".join(threads.map(self._head, self._locations)))

    def _head(self, location: Location) -> bytes:
        try:
            file, size = location.open(Retrier(self._retry_timeout), limit=STAMPED_BYTES)
        except (UnknownSizeError, IsADirectoryError):
            return b""
        with file:
            return b"%d " % size + file.read(STAMPED_BYTES)

    def read(self, request: Request) -> Iterator[Chunk]:
        node = private_copy(self._node)
        # A map may yield other values after a resume, so behind one the digests count only the rows.
        counts_only = self._mapped or bool(request.varying)
        if self.samplers and request.rules.checks_on_proof:
            counts_only = not request.compares_fields
        if self._as_tables:
            tables = _tables(iter(node.iter_arrow()), request.key)
            return numbered((table, len(table) if counts_only else table_digest(table)) for table in tables)
        chunks = generated.chunks_of((dict(example) for _, example in node), request)
        return (chunk._replace(digest=len(chunk.data)) for chunk in chunks) if counts_only else chunks


def _tables(tables: Iterator[tuple[Any, Any]], key: Key) -> Iterator[Data]:
    for number in count():
        with seeded((*key, number)):
            pair = next(tables, None)
        if pair is None:
            return
        yield pair[1]


def private_copy(node: Node) -> Node:
    """Copy the graph, so that it can run without changing the user's nodes and without starting a thread."""
    if kind(node) == "InterleavedShardsExamples":
        node = node._interleave_shards()
    node = nodes.stateless_copy(node)
    node._sleep_on_threads_shutdown = False
    if hasattr(node, "ex_iterable"):
        node.ex_iterable = private_copy(node.ex_iterable)
    elif hasattr(node, "ex_iterables"):
        node.ex_iterables = [private_copy(child) for child in node.ex_iterables]
    elif kind(node) in nodes.LEAVES:
        node.kwargs = ordered_arguments(node)
    if kind(node).endswith("CyclingMultiSourcesExamples"):
        node.__class__ = _without_threads(node.__class__)
    return node


class _InlineExecutor:
    def __init__(self, max_workers: int) -> None:
        pass

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(function(*args))
        return future

    def shutdown(self, wait: bool) -> None:
        pass


@cache
def _without_threads(cycling: Any) -> type:
    """Return a subclass whose same code runs its sources in the calling thread, where random values can be seeded.

    Its methods make their own thread pool and take no other. Patching `datasets` would reach every dataset in the
    process, and a copy of its code would miss each release's order. So the methods get other globals.
    """
    inline = types.SimpleNamespace(futures=types.SimpleNamespace(ThreadPoolExecutor=_InlineExecutor))
    scope = {**vars(hf), "concurrent": inline}
    names = [name for name in ("__iter__", "_iter_arrow") if hasattr(cycling, name)]
    methods = {name: types.FunctionType(getattr(cycling, name).__code__, scope) for name in names}
    return type(cycling.__name__, (cycling,), methods)
