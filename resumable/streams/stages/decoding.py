"""The outermost plan of one source, which attaches the decoder of its stored rows."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.streams.base import PassingOn, Stream
from resumable.streams.context import Context
from resumable.streams.rows.views import Part, RowDecoder, Rows


@dataclass
class Decoded(PassingOn, is_stateless=True):
    decoder: RowDecoder

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        decoder = copy.copy(self.decoder)  # it may keep a cache
        return _DecodedStream(self.inner.open(context, cursor), decoder)


class _DecodedStream(Stream):
    def __init__(self, inner: Stream, decoder: RowDecoder) -> None:
        self.inner = inner
        self._decoder = decoder
        self._stored: Sequence[Part] = ()
        self._decoded: Sequence[Part] = ()

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        rows = self.inner.take(count, bad_rows)
        if rows.parts is not self._stored:  # they stay the same for a whole window
            self._stored = rows.parts
            self._decoded = rows.decoded_by(self._decoder).parts
        return Rows(self._decoded, rows.index, rows.origins, rows.groups)
