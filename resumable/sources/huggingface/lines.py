"""JSON Lines and text files. We cut them into chunks of whole lines, and their builder parses each."""

import codecs
import json
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from resumable.order.assignment import Piece
from resumable.sources.huggingface.shards import FileShard
from resumable.state.fingerprints import bytes_digest
from resumable.storage.files import RemoteFile
from resumable.streams.shards.piece import PieceCursor
from resumable.streams.shards.shard import Chunk, Request

# Part of the state format. Below it, lanes take strides where that keeps a later stage's batches as they were.
LEAST_BYTES_TO_CUT_BATCHES = 1 << 20
LONGEST_PROBED_LINE = 1 << 26


def is_line_format(builder: Any) -> bool:
    config, kind = builder.config, type(builder).__name__
    if kind not in ("Json", "Text") or codecs.lookup(config.encoding).name != "utf-8":
        return False
    if kind == "Text":
        return config.sample_by == "line"
    return config.field is None and "trace" not in (builder.info.features or ())  # an agent's trace is a whole file


class LineShard(FileShard):
    """A whole file is cut just as its builder would cut it, since types are inferred for each chunk."""

    @property
    def _is_json(self) -> bool:
        return type(self.builder).__name__ == "Json"

    @property
    def splits_by_bytes(self) -> bool:  # type: ignore[override]
        """Without features to cast to, the types of JSON values would depend on where a part begins."""
        return not self.location.compression and not (self._is_json and self.builder.info.features is None)

    def resolve(self, piece: Piece) -> Piece:
        if piece.parts == 1 or piece.split != "bytes":
            return piece
        if (piece.multiple > 1 and self.stored_size < LEAST_BYTES_TO_CUT_BATCHES) or not self._holds_lines():
            return piece._replace(split="strides")
        first, stop = (self.stored_size * (piece.part + end) // piece.parts for end in (0, 1))
        return piece._replace(part=0, parts=1, first_byte=first, stop_byte=stop)

    def split_bytes(self, piece: Piece, parts: int) -> list[Piece] | None:
        if not self.splits_by_bytes or piece.parts > 1 or piece.stop is not None or not self._holds_lines():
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
        split, row = piece.stop_byte is not None, request.row if request.offset else 0
        for offset, data in self._byte_chunks(request.offset, piece):
            if not offset and not split and not self._is_whole(data) and not self._is_line(data[: data.find(b"\n")]):
                yield from super().read(request)
                return
            table = self._parse(data, split)
            origins = self._line_origins(data, offset, len(table)) if split else None
            chunk = Chunk(table, row, bytes_digest(data, self.stored_size), offset, origins)
            del data
            yield chunk
            row += len(table)

    def _is_whole(self, data: bytes) -> bool:
        return len(data) < self.builder.config.chunksize

    def _chunk_end(self, offset: int, resume: PieceCursor) -> int:
        """The last byte at which a line of the chunk that is being read may start."""
        if not resume.offset:
            offset = self._first_line(offset)[0]
        return offset + self.builder.config.chunksize

    def _first_line(self, first_byte: int) -> tuple[int, IO[bytes]]:
        """Where the first line that starts at or after this byte does."""
        file = self.contents_from(max(0, first_byte - 1))
        return first_byte and first_byte - 1 + len(file.readline()), file

    def _byte_chunks(self, offset: int, piece: Piece) -> Iterator[tuple[int, bytes]]:
        """A piece holds the lines that start in its range."""
        stop, size = piece.stop_byte, self.builder.config.chunksize
        if isinstance(self.stored, RemoteFile) and stop is not None:
            self.stored.limit = stop
        offset, file = (offset, self.contents_from(offset)) if offset else self._first_line(piece.first_byte)
        while stop is None or offset < stop:
            if not (data := file.read(size if stop is None else min(size, stop - offset - 1)) + file.readline()):
                return
            yield offset, data
            offset += len(data)

    def _holds_lines(self) -> bool:
        if not self._is_json:
            return True
        if isinstance(self.stored, RemoteFile):
            self.stored.fetch(0, 1 << 14)
        file = self.contents_from(0)
        start = file.read(4).removeprefix(codecs.BOM_UTF8)
        return not start.startswith(b"[") and self._is_line(
            start + (b"" if b"\n" in start else file.readline(LONGEST_PROBED_LINE))
        )

    def _is_line(self, line: bytes) -> bool:
        """Whether a file that begins so has one row a line, and is not a list or an object spread over lines."""
        try:
            return not self._is_json or isinstance(json.loads(line), dict)
        except ValueError:
            return False

    def _parse(self, data: bytes, split: bool) -> pa.Table:
        # In a short part every string of a column may look like a date, and would be rewritten as one.
        guarded = split and self._is_json
        lead = json.dumps(_no_dates(pa.struct(self.builder.info.features.arrow_schema))) if guarded else ""
        # The builder takes only a path. This file has no name, so a killed run leaves nothing behind.
        with tempfile.TemporaryFile() as file:
            file.writelines([lead.encode(), b"\n", data.removeprefix(codecs.BOM_UTF8)] if lead else [data])
            file.seek(0)
            try:
                blank = self._is_json and not lead and data.isspace()
                tables = [] if blank else list(self.tables(f"/dev/fd/{file.fileno()}"))
            except ValueError:
                if not lead:
                    raise
                return self._parse(data, split=False)  # with stated features, a string may be written as a number
        return (pa.concat_tables(tables) if tables else pa.table({}))[bool(lead) :]

    def _line_origins(self, data: bytes, offset: int, rows: int) -> np.ndarray:
        characters = np.frombuffer(data, np.uint8)
        ends = characters == ord("\n")
        if not self._is_json and b"\r" in data:
            ends |= (characters == ord("\r")) & ~np.append(ends[1:], False)
        starts = np.append(0, np.flatnonzero(ends[:-1]) + 1)
        if len(starts) != rows:
            stops = [*starts[1:].tolist(), len(data)]
            starts = starts[[bool(data[start:stop].strip()) for start, stop in zip(starts, stops, strict=True)]]
        return np.column_stack(
            [np.full(rows, -1), ~(offset + (starts if len(starts) == rows else np.zeros(rows, int)))]
        )


def _no_dates(kind: pa.DataType) -> Any:
    """A value of this type whose strings cannot be taken for anything else."""
    if pa.types.is_struct(kind):
        return {field.name: _no_dates(field.type) for field in kind}
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return [] if (inner := _no_dates(kind.value_type)) is None else [inner]
    return "x" if pa.types.is_string(kind) or pa.types.is_large_string(kind) else None
