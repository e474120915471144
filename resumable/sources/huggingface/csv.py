"""CSV files. Cells may contain line breaks, so only their parser can tell where a row begins."""

import io
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from resumable.sources.huggingface.shards import SequentialShard
from resumable.state.fingerprints import table_digest
from resumable.storage.remote import SMALLEST_BLOCK
from resumable.streams.shards.shard import Chunk, Request

LINES_AT_ONCE = 256
# With any of these, reading from the middle of a file would mean something else.
_POSITIONAL_OPTIONS = ("skiprows", "nrows", "skipfooter", "lineterminator", "comment", "converters")


def is_plain_csv(builder: Any) -> bool:
    if type(builder).__name__ != "Csv":
        return False
    config = builder.config
    usual = config.header in ("infer", 0) and config.index_col is None and config.engine in (None, "c")
    usual = usual and config.encoding in (None, "utf-8") and len(config.sep or "") == 1 and bool(config.chunksize)
    return usual and not any(getattr(config, name) for name in _POSITIONAL_OPTIONS)


class CsvShard(SequentialShard):
    def read(self, request: Request) -> Iterator[Chunk]:
        config = self.builder.config
        offset = request.offset
        has_header = config.header == 0 or config.names is None
        header = b""
        if offset and has_header:
            self.fetch_only(0, SMALLEST_BLOCK)
            header = self.contents_from(0).readline()
        lines = _Lines(header, self.contents_from(offset), offset, config.encoding_errors or "strict")
        row = request.row if offset else 0
        lines.due = config.chunksize
        for table in self.tables(lines):
            span = self.span_of(offset, lines.offset, request.piece) if lines.offset else None
            yield Chunk(table, row, table_digest(table, self.stored_size), offset, span=span)
            row += len(table)
            offset = lines.offset
            lines.due = config.chunksize


class _Lines(io.TextIOBase):
    """Feeds the parser only the lines that it needs, so that after a chunk `offset` is the next row's first byte.

    A chunk needs at least as many lines as it has rows. After the `due` lines, the parser gets one line at a time.
    """

    def __init__(self, header: bytes, file: IO[bytes], offset: int, errors: str) -> None:
        self._header = header
        self._lines = iter(file.readline, b"")
        self._errors = errors
        self._offset: int | None = offset
        self.due = 0

    @property
    def offset(self) -> int:
        return self._offset or 0

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> str:
        lines = list(islice(self._lines, min(max(1, self.due), LINES_AT_ONCE)))
        data = b"".join(lines)
        self.due -= len(lines)
        if self._offset is not None:
            # A lone carriage return ends a row too, and then a line may contain rows of the next chunk.
            self._offset = self._offset + len(data) if data.count(b"\r") == data.count(b"\r\n") else None
        header = self._header
        self._header = b""
        return (header + data).decode("utf-8", self._errors)
