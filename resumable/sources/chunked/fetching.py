"""The plan over a list of chunks. It prefetches each chunk before its rows are needed, and releases it afterwards."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from resumable.errors import DataChangedError
from resumable.order.steps import BadRow
from resumable.sources.chunked.reader import ROW_BITS, ChunkFormat, ChunkReader
from resumable.state.cursors import Cursor
from resumable.storage.cache import Cache
from resumable.streams.base import PassingOn, Stream, restored
from resumable.streams.context import ROWS_READ_AHEAD_AT_ONCE, Context
from resumable.streams.rows import checks
from resumable.streams.rows.views import Rows


@dataclass
class Chunked(PassingOn, is_stateless=True):
    chunk_format: ChunkFormat
    cache: Cache
    look: int  # how many rows ahead chunks are fetched

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        services = context.services
        make_reader = partial(ChunkReader, self.chunk_format, self.cache, services.retrier)
        reader = services.resources.shared(id(self.chunk_format), make_reader, ChunkReader.close)  # for all repeats
        at = cursor if isinstance(cursor, ChunksCursor) else ChunksCursor(cursor)  # one without digests is the inner
        return _ChunkedStream(self, context, at, reader)


@dataclass
class ChunksCursor(Cursor, tag="c"):
    at: Cursor | None = None
    digests: bytes = b""  # of the chunks that are being read

    @property
    def counts_source_rows(self) -> bool:
        return self.at is None or self.at.counts_source_rows


class _ChunkedStream(Stream):
    """Runs a second stream ahead from the same cursor, to learn which chunks are needed and for how long."""

    def __init__(self, plan: Chunked, context: Context, at: ChunksCursor, reader: ChunkReader) -> None:
        self._plan = plan
        self._reader = reader
        self._look = plan.look
        self.inner = plan.inner.open(context, at.at)
        services = replace(context.services, saves_rows=False, rows_at_once=ROWS_READ_AHEAD_AT_ONCE)
        self._lookahead = plan.inner.open(context._replace(services=services, reading=context.reading.lenient()), at.at)
        self._taken = self._looked_at = self._next_release = 0
        self._needed_until: dict[int, int] = {}
        self._digests = at.digests
        self._openings = reader.openings

    def restore(self) -> None:
        restored(self._lookahead)
        if self._digests:
            self._verify()

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        if self._looked_at < self._taken + count + self._look:
            self._look_ahead(count + self._look + self._look // 4 + self._taken - self._looked_at)
        if self._taken >= self._next_release:
            for chunk in [chunk for chunk, until in self._needed_until.items() if until <= self._taken]:
                del self._needed_until[chunk]
                self._reader.let_go(chunk)
            self._next_release = min(self._needed_until.values(), default=0)
        self._taken += count
        return self.inner.take(count, bad_rows).decoded_by(self._reader)

    def cursor(self, by_value: bool = False) -> Cursor:
        if self._openings != self._reader.openings:
            digests = {
                self._key(chunk): digest
                for chunk, digest in self._reader.digests.items()
                if chunk in self._needed_until
            }
            self._digests = checks.packed_digests(digests)
            self._openings = self._reader.openings
        return ChunksCursor(self.inner.cursor(by_value), self._digests)

    def _key(self, chunk: int) -> int:
        return checks.short_hash(self._plan.chunk_format.chunks[chunk].name)

    def _verify(self) -> None:
        """Check the chunks that were being read, as far as they are still needed."""
        self._look_ahead(self._look)
        for chunk in self._needed_until:
            key = self._key(chunk)
            if checks.contains(self._digests, key) and checks.differs(self._digests, key, self._reader.digest(chunk)):
                raise DataChangedError(f"shard {self._plan.chunk_format.chunks[chunk].name!r}")

    def _look_ahead(self, count: int) -> None:
        references = chain.from_iterable(self._lookahead.take(count, []).runs())
        seen = {reference >> ROW_BITS: place for place, reference in enumerate(references, self._looked_at + 1)}
        for chunk in seen:
            self._reader.expect(chunk)
        self._needed_until |= seen
        self._looked_at += count
        self._next_release = 0
