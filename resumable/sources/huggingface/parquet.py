"""Parquet files, which seek by row group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets.table import table_cast

from resumable.sources.huggingface.shards import TABLE_ROWS, FileShard, schema_of
from resumable.state.fingerprints import table_digest
from resumable.storage.remote import RemoteFile
from resumable.storage.retry import Retrier
from resumable.streams.shards.shard import Chunk, Request, Shard

READ_BYTES = 4 << 20  # part of the state format: with `TABLE_ROWS`, it bounds a chunk
LEAST_WANTED_SHARE = 0.9  # of a range's bytes, for it to be fetched in one request
LARGEST_HUB_FETCH = 256 << 20  # the Hub limits the requests of an account, so larger groups are fetched whole there


def is_plain_parquet(builder: Any) -> bool:
    """Whether a row's number in the file is its number in the stream."""
    if getattr(getattr(builder, "_generate_tables", None), "__qualname__", "") != "Parquet._generate_tables":
        return False
    config = builder.config
    unusual = config.filters is not None or getattr(config, "fragment_scan_options", None) is not None
    return not unusual and getattr(config, "on_bad_files", "error") == "error"


class ParquetShard(FileShard):
    """Decodes a few megabytes at a time, however large a row group is."""

    seekable = True
    has_row_groups = True
    _bounds: list[int] | None = None  # the first row of each group, and then the number of rows
    _reader: pq.ParquetFile
    _metadata: pq.FileMetaData

    @contextmanager
    def opened(self, retrier: Retrier) -> Iterator[Shard]:
        with super().opened(retrier) as shard:
            assert isinstance(shard, ParquetShard)
            if isinstance(shard.stored, RemoteFile):
                shard.stored.limit = 0
            shard._reader = pq.ParquetFile(shard.stored, pre_buffer=False)
            shard._metadata = shard._reader.metadata
            sizes = (shard._metadata.row_group(group).num_rows for group in shard._groups())
            self._bounds = shard._bounds = list(accumulate(sizes, initial=0))
            yield shard

    def count(self) -> int:
        return self._group_bounds()[-1]

    def group_starts(self) -> Sequence[int]:
        return self._group_bounds()[:-1]

    def _group_bounds(self) -> list[int]:
        if self._bounds is None:
            with self.opened(Retrier()):
                pass
        assert self._bounds
        return self._bounds

    def read(self, request: Request) -> Iterator[Chunk]:
        wanted = []
        row = 0
        for group in self._groups():
            rows = self._metadata.row_group(group).num_rows
            if rows and request.row < row + rows and (request.piece.stop is None or row < request.piece.stop):
                wanted.append((group, row))
            row += rows
        for place, (group, row) in enumerate(wanted):
            if isinstance(self.stored, RemoteFile):
                self._fetch(self.stored, group, wanted[min(place + 1, len(wanted) - 1)][0], wanted[-1][0])
            for table in self._tables(group):
                if row + len(table) > request.row:
                    yield Chunk(self._cast(table), row, table_digest(table, self.stored_size))
                row += len(table)

    def _cast(self, table: pa.Table) -> pa.Table:
        """Cast the table as the builder does, but without computing the schema again for each table."""
        schema = schema_of(self.builder) if self.runs_no_user_code else None
        return self.builder._cast_table(table) if schema is None else table_cast(table, schema)

    def _fetch(self, file: RemoteFile, group: int, following: int, last: int) -> None:
        """Fetch a small row group whole. If little lies between it and the next, read ahead through the `last`."""
        start, stop, useful = self._bytes_of(group)
        largest = LARGEST_HUB_FETCH if self.on_hub else 4 * READ_BYTES
        if stop - start > largest or useful < LEAST_WANTED_SHARE * (stop - start):
            return  # Arrow asks for each column, in pieces
        next_start = self._bytes_of(following)[0]
        goes_on = stop <= next_start and useful >= LEAST_WANTED_SHARE * (next_start - start)
        file.fetch(start, stop, limit=self._bytes_of(last)[1] if goes_on else 0)

    def _bytes_of(self, group: int) -> tuple[int, int, int]:
        """Return the start and end offsets of a row group's wanted columns, and their total size."""
        info = self._metadata.row_group(group)
        names = self.builder.config.columns
        columns = [info.column(number) for number in range(info.num_columns)]
        columns = [column for column in columns if not names or column.path_in_schema.split(".")[0] in names] or columns
        starts = [
            min(column.dictionary_page_offset or column.data_page_offset, column.data_page_offset) for column in columns
        ]
        sizes = [column.total_compressed_size for column in columns]
        return min(starts), max(map(sum, zip(starts, sizes, strict=True))), sum(sizes)

    def _tables(self, group: int) -> Iterator[pa.Table]:
        info = self._metadata.row_group(group)
        columns = self.builder.config.columns
        if info.total_byte_size <= READ_BYTES and info.num_rows <= TABLE_ROWS:
            # Unlike `iter_batches`, this keeps no buffers while the other shards are read.
            yield self._reader.read_row_group(group, columns, use_threads=False)
            return
        # Reading in pieces costs a copy, which pays only where a group is large.
        piece = READ_BYTES if info.total_byte_size > 4 * READ_BYTES else 0
        parquet = pq.ParquetFile(self.stored, metadata=self._metadata, buffer_size=piece, pre_buffer=False)
        rows = min(TABLE_ROWS, 1 + READ_BYTES * info.num_rows // max(1, info.total_byte_size))
        for batch in parquet.iter_batches(rows, [group], columns, use_threads=False):
            yield pa.Table.from_batches([batch])

    def _groups(self) -> list[int]:
        chosen = self.arguments().get("row_groups_list", [None])[0]  # set by `reshard`
        return list(range(self._metadata.num_row_groups) if chosen is None else chosen)
