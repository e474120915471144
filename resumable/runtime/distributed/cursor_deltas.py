"""Shortens the cursors that ranks exchange. Most of a mixture's cursor is the same as in the lane's previous one."""

import zlib
from dataclasses import replace

from resumable.runtime.lane_group import Round

SHORTEST_COMPRESSED = 512  # characters
_RAW = -15  # a deflate stream without a header
_SEPARATOR = b"\n"  # between a cursor, which is one line, and the lane's totals


class CursorDeltas:
    """Compresses each cursor against the lane's previous one. Each rank has one instance for a pass.

    The sender packs a report once, and the other ranks unpack the reports in order.
    """

    def __init__(self) -> None:
        self._previous: dict[int, bytes] = {}  # by lane

    def packed(self, report: Round) -> Round:
        deltas = {}
        for batch in report.batches:
            if len(batch.cursor) >= SHORTEST_COMPRESSED:
                data = batch.cursor.encode() + _SEPARATOR + batch.totals
                compressor = zlib.compressobj(wbits=_RAW, zdict=self._previous.get(batch.lane, b""))
                deltas[batch.lane] = compressor.compress(data) + compressor.flush()
                self._previous[batch.lane] = data
        if not deltas:
            return report
        batches = [replace(batch, cursor="", totals=b"") if batch.lane in deltas else batch for batch in report.batches]
        return report._replace(batches=batches, cursor_deltas=deltas)

    def unpacked(self, report: Round) -> Round:
        for batch in report.batches if report.cursor_deltas else ():
            if delta := (report.cursor_deltas or {}).get(batch.lane):
                data = zlib.decompressobj(_RAW, self._previous.get(batch.lane, b"")).decompress(delta)
                self._previous[batch.lane] = data
                cursor, _, batch.totals = data.partition(_SEPARATOR)
                batch.cursor = cursor.decode()
        return report
