"""The top of one source's plan, which says how its stored rows become what the user sees."""

import copy
from dataclasses import dataclass

from resumable.cursors import Cursor
from resumable.order.steps import BadRow
from resumable.streams.base import PassingOn, Stream
from resumable.streams.context import Context
from resumable.streams.rows.views import RowDecoder, Rows


@dataclass
class Decoded(PassingOn):
    decoder: RowDecoder

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        decoder = copy.copy(self.decoder)  # it may keep a cache
        return _DecodedStream(self.inner.open(context, cursor), decoder)


@dataclass
class _DecodedStream(Stream):
    inner: Stream
    decoder: RowDecoder

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        return self.inner.take(count, bad_rows).decoded_by(self.decoder)
