"""JSON Lines and text files. They are split into chunks of whole lines, which pyarrow or their builder parses."""

import codecs
import json
import uuid
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import pairwise
from typing import IO, Any, cast

import fsspec
import numpy as np
import pyarrow as pa

from resumable.order.assignment import Piece
from resumable.sources.huggingface import json_objects
from resumable.sources.huggingface.plain_json import PROBED_BYTES, PlainJson, is_json_encoded, parsed_if_exact
from resumable.sources.huggingface.shards import SequentialShard, schema_of
from resumable.state.fingerprints import bytes_digest
from resumable.storage.remote import SMALLEST_BLOCK, RemoteFile
from resumable.streams.shards.piece import PieceCursor
from resumable.streams.shards.shard import Chunk, Request

# Part of the state format. Below it, lanes take strides where that keeps a later stage's batches as they were.
LEAST_BYTES_TO_CUT_BATCHES = 1 << 20
SMALL_CHUNK = 1 << 20  # also part of the format: the bytes of a chunk, where its values do not depend on its bounds
LONGEST_PROBED_LINE = 1 << 26


def is_line_format(builder: Any) -> bool:
    config = builder.config
    kind = type(builder).__name__
    if kind not in ("Json", "Text") or codecs.lookup(config.encoding).name != "utf-8":
        return False
    if kind == "Text":
        return cast(bool, config.sample_by == "line")
    return config.field is None and "trace" not in (builder.info.features or ())  # an agent's trace is a whole file


class LineShard(SequentialShard):
    """The builder infers JSON types separately for each of its own chunks, and then casts them, which can change
    values.

    In a *plain* file the lines already have the stated types, so each can be parsed alone and a chunk may end anywhere.
    The rows of any other file are taken from the builder's own chunks. Where one odd line would change the values of
    the others, only lines of the same types are parsed together.
    """

    _last_parsed: tuple[int, Any, Any] = (
        -1,
        None,
        None,
    )  # one of the builder's chunks: its start, its rows' and its table
    _probed: tuple[PlainJson | None] | None = None
    _by_object = True  # see `Rules.parses_json_by_object`

    @property
    def _is_json(self) -> bool:
        return type(self.builder).__name__ == "Json"

    @property
    def splits_by_bytes(self) -> bool:  # type: ignore[override]
        """Whether the file can be split by bytes. Without features, JSON types would depend on where a part begins."""
        return not self.location.compression and not (self._is_json and self.builder.info.features is None)

    def resolve(self, piece: Piece) -> Piece:
        if (piece.parts == 1 and not piece.turn) or piece.split != "bytes":
            return piece
        if (piece.multiple > 1 and self.stored_size < LEAST_BYTES_TO_CUT_BATCHES) or not self._contains_lines():
            return piece._replace(split="strides")
        first, stop = (self.stored_size * (piece.part + end) // piece.parts for end in (0, 1))
        return piece._replace(part=0, parts=1, first_byte=first, stop_byte=stop)

    def split_bytes(self, piece: Piece, parts: int) -> list[Piece] | None:
        if not self.splits_by_bytes or piece.parts > 1 or piece.stop is not None or not self._contains_lines():
            return None
        stop = self.stored_size if piece.stop_byte is None else piece.stop_byte
        resume = PieceCursor.expect(piece.resume) or PieceCursor(0)
        at = max(piece.first_byte, resume.offset)
        if resume.chunk_row and not resume.offset:
            return None  # it is not known where that chunk lies
        # The chunk that is being read has to stay whole.
        least = self._chunk_end(at, resume) + 1 if piece.start else at
        if least >= stop:
            return None
        first = max(least, at + (stop - at) // parts)
        bounds = [first + (stop - first) * part // (parts - 1) for part in range(parts)]
        rest = [Piece(piece.shard, first_byte=bounds[part], stop_byte=bounds[part + 1]) for part in range(parts - 1)]
        return [piece._replace(stop_byte=first), *rest]

    def read(self, request: Request) -> Iterator[Chunk]:
        piece = request.piece
        size = self.builder.config.chunksize
        self._by_object = request.rules.parses_json_by_object
        split = piece.stop_byte is not None
        row = request.row if request.offset else 0
        seeks = (request.offset or piece.first_byte) and not self.location.compression
        if self._is_json and seeks:
            self.fetch_only(0, PROBED_BYTES + SMALLEST_BLOCK)
        if request.rules.reads_small_chunks and self._parses_by_line:
            size = min(size, SMALL_CHUNK)
        for offset, data in self._byte_chunks(request.offset, piece, size):
            if not offset and not split and len(data) >= size and not self._is_line(data[: data.find(b"\n")]):
                yield from super().read(request)
                return
            table = self._parse(data, offset, is_builders_chunk=not split and size == self.builder.config.chunksize)
            origin_rows = self._origin_rows(data, offset, len(table)) if split else None
            span = self.span_of(offset, offset + len(data), piece)
            chunk = Chunk(table, row, bytes_digest(data, self.stored_size), offset, origin_rows, span=span)
            del data
            yield chunk
            row += len(table)

    @property
    def _plain_parser(self) -> PlainJson | None:
        # Before Python 3.12, `cached_property` would make the threads of all shards take turns here.
        self._probed = self._probed or (self._probe(),)
        return self._probed[0]

    def _probe(self) -> PlainJson | None:
        """Return a parser if the file is plain, or None. A small file is not probed."""
        if not self._is_json or (self.stored_size <= SMALL_CHUNK and not self.location.compression):
            return None
        with self._keeping_position():
            file = self.contents_from(0)
            return PlainJson.fitting(self.builder, file.read(PROBED_BYTES) + file.readline(LONGEST_PROBED_LINE))

    @property
    def _parses_by_line(self) -> bool:
        return not self._is_json or self._plain_parser is not None

    @contextmanager
    def _keeping_position(self) -> Iterator[None]:
        position = self.stored.tell()
        yield
        self.stored.seek(position)

    def _chunk_end(self, offset: int, resume: PieceCursor) -> int:
        """Return the last byte at which a line of the chunk that is being read may start."""
        if not resume.offset:
            offset = self._first_line(offset)[0]
        return cast(int, offset + self.builder.config.chunksize)

    def _first_line(self, first_byte: int) -> tuple[int, IO[bytes]]:
        """Return the offset of the first line that starts at or after this byte, and the file at that offset."""
        if self._is_json and first_byte:
            return json_objects.first_object_line(self.stored, first_byte), self.stored
        file = self.contents_from(max(0, first_byte - 1))
        return first_byte and first_byte - 1 + len(file.readline()), file

    def _byte_chunks(self, offset: int, piece: Piece, size: int) -> Iterator[tuple[int, bytes]]:
        """Runs of whole lines, with their offsets. A piece contains the lines that start in its range."""
        stop = piece.stop_byte
        if isinstance(self.stored, RemoteFile) and stop is not None:
            self.stored.limit = stop
        offset, file = (offset, self.contents_from(offset)) if offset else self._first_line(piece.first_byte)
        while stop is None or offset < stop:
            wanted = size if stop is None else min(size, stop - offset - 1)
            if not (data := file.read(wanted) + file.readline()):
                return
            data += json_objects.rest_of_object(data, file) if self._is_json else b""
            yield offset, data
            offset += len(data)

    def _contains_lines(self) -> bool:
        if not self._is_json:
            return True
        self.fetch_only(0, PROBED_BYTES + SMALLEST_BLOCK)
        file = self.contents_from(0)
        start = file.read(4).removeprefix(codecs.BOM_UTF8)
        return not start.startswith(b"[") and self._is_line(
            start + (b"" if b"\n" in start else file.readline(LONGEST_PROBED_LINE))
        )

    def _is_line(self, line: bytes) -> bool:
        """Whether a file with this first line has one row a line, and is not a list or a multi-line object."""
        try:
            return not self._is_json or isinstance(json.loads(line), dict)
        except ValueError:
            return False

    def _parse(self, data: bytes, offset: int, is_builders_chunk: bool) -> pa.Table:
        is_small_json = self._is_json and len(data) <= PROBED_BYTES
        if is_builders_chunk and is_small_json and (table := parsed_if_exact(data, schema_of(self.builder))):
            return table  # starting the builder takes longer than parsing so little
        if is_builders_chunk or not self._is_json:
            return self._without_added_quotes(data)
        table = self._plain_parser.parse(data) if self._plain_parser else None
        if table is None and self._plain_parser and self._by_object:
            table = self._by_shape(data)
        if table is None and not self.location.compression:
            with self._keeping_position():
                table = self._from_builders_chunks(offset, offset + len(data))
        return self._by_builder(data) if table is None else table

    def _without_added_quotes(self, data: bytes) -> pa.Table:
        """Parse with the builder. Fix any column that it encoded as JSON because one value had another type."""
        table = self._by_builder(data)
        has_features = self._is_json and self.builder.info.features is not None
        is_quoted = self._by_object and has_features and any(map(is_json_encoded, table.columns))
        by_shape = self._by_shape(data) if is_quoted else None
        return table if by_shape is None else by_shape

    def _by_shape(self, data: bytes) -> pa.Table | None:
        """Parse objects of the same types together. None unless the data is a run of objects."""
        groups: dict[Hashable, dict[int, bytes]] = defaultdict(dict)
        try:
            for row, (start, end, value) in enumerate(json_objects.objects_in(data)):
                groups[json_objects.shape_of(value)][row] = data[start:end].replace(b"\n", b" ").replace(b"\r", b" ")
        except ValueError:
            return None
        if not groups or not all(isinstance(shape, tuple) for shape in groups):
            return None
        tables = []
        for lines in (b"\n".join(group.values()) for group in groups.values()):
            table = self._plain_parser.parse(lines) if self._plain_parser else None
            tables.append(self._by_builder(lines) if table is None else table)
        names = self.builder.info.features.arrow_schema.names
        rows = [row for group in groups.values() for row in group]
        return pa.concat_tables([table.select(names) for table in tables]).take(np.argsort(rows))

    def _by_builder(self, data: bytes) -> pa.Table:
        if self._is_json and data.isspace():
            return pa.table({})
        # The builder takes only a path. One in memory needs no room on a disk, and a killed run leaves nothing behind.
        path = f"memory://resumable-{uuid.uuid4().hex}"
        memory = fsspec.filesystem("memory")
        memory.pipe_file(path, data)
        try:
            tables = list(self.tables(path))
        finally:
            memory.rm_file(path)
        return pa.concat_tables(tables) if tables else pa.table({})

    def _from_builders_chunks(self, first: int, stop: int) -> pa.Table | None:
        """Return the rows between two offsets as the builder yields them from the whole file, or None if that fails."""
        tables = []
        place = self._builders_chunk_at(first)
        while (start := self._builders_bounds[place]) < stop:
            end = self._builders_bounds[self._builders_chunk_at(start) + 1]
            if self._last_parsed[0] != start:
                data = self.contents_from(start).read(end - start)
                table = self._without_added_quotes(data)
                self._last_parsed = start, self._row_starts(data, len(table)), table
            _, starts, table = self._last_parsed
            if len(table) != len(starts):
                return None
            before, through = np.searchsorted(start + starts, [first, stop]).tolist()
            tables += [table[before:through]] if before < through else []
            place += 1
        return pa.concat_tables(tables) if tables else pa.table({})

    def _builders_chunk_at(self, offset: int) -> int:
        """Return the index in `_builders_bounds` of the chunk that contains this byte, and extend the bounds to it."""
        bounds = self._builders_bounds
        while bounds[-1] <= offset:
            inside = min(self.stored_size, bounds[-1] + self.builder.config.chunksize)
            # To the end of a block, so that chunks smaller than a block share one request.
            self.fetch_only(inside, round(inside / SMALLEST_BLOCK + 1) * SMALLEST_BLOCK)
            bounds.append(inside + len(self.contents_from(inside).readline()))
        return bisect_right(bounds, offset) - 1

    @cached_property
    def _builders_bounds(self) -> list[int]:
        return [0]

    def other_spellings(self, rows: np.ndarray) -> np.ndarray:
        found = []
        first = 0
        for offset, data in self._byte_chunks(0, Piece(0), SMALL_CHUNK):
            offsets = ~(offset + self._row_starts(data))
            numbers = np.arange(first, first + len(offsets))
            found += [offsets[np.isin(numbers, rows)], numbers[np.isin(offsets, rows)]]
            first += len(offsets)
            if first > rows.max() and offset + len(data) > ~rows.min():
                break
        return np.concatenate([rows, *found])

    def _origin_rows(self, data: bytes, offset: int, rows: int) -> np.ndarray:
        starts = self._row_starts(data, rows)
        if len(starts) != rows:  # they cannot be found, so each gets its chunk's offset
            starts = np.zeros(rows, int)
        return cast(np.ndarray, ~(offset + starts))

    def _row_starts(self, data: bytes, rows: int | None = None) -> np.ndarray:
        starts = self._line_starts(data, rows)
        if not self._is_json or not self._by_object or not len(starts):
            return starts
        return json_objects.object_starts(data, starts, rows)

    def _line_starts(self, data: bytes, rows: int | None = None) -> np.ndarray:
        """Return where each line that makes a row begins. If there are as many lines as `rows`, none is blank."""
        characters = np.frombuffer(data, np.uint8)
        ends = characters == ord("\n")
        if not self._is_json and b"\r" in data:
            ends |= (characters == ord("\r")) & ~np.append(ends[1:], False)
        starts = np.append(0, np.flatnonzero(ends[:-1]) + 1)
        if not self._is_json or len(starts) == rows:
            return starts
        return starts[[bool(data[start:stop].strip()) for start, stop in pairwise([*starts.tolist(), len(data)])]]
