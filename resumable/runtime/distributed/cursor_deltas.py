"""Shortens the cursors that ranks exchange. Most of a mixture's cursor is the same as in the lane's previous one."""

import zlib
from dataclasses import replace

from resumable.runtime.lane_group import Round

SHORTEST_COMPRESSED = 512  # characters
_RAW = -15  # a deflate stream without a header


class CursorDeltas:
    """One for each rank and pass. A report is packed once by its sender, and unpacked in order by the others."""

    def __init__(self) -> None:
        self._previous: dict[int, bytes] = {}  # by lane

    def packed(self, report: Round) -> Round:
        deltas = {}
        for batch in report.batches:
            if len(batch.cursor) >= SHORTEST_COMPRESSED:
                text = batch.cursor.encode()
                compressor = zlib.compressobj(wbits=_RAW, zdict=self._previous.get(batch.lane, b""))
                deltas[batch.lane] = compressor.compress(text) + compressor.flush()
                self._previous[batch.lane] = text
        if not deltas:
            return report
        batches = [replace(batch, cursor="") if batch.lane in deltas else batch for batch in report.batches]
        return report._replace(batches=batches, cursor_deltas=deltas)

    def unpacked(self, report: Round) -> Round:
        for batch in report.batches if report.cursor_deltas else ():
            if delta := (report.cursor_deltas or {}).get(batch.lane):
                text = zlib.decompressobj(_RAW, self._previous.get(batch.lane, b"")).decompress(delta)
                self._previous[batch.lane] = text
                batch.cursor = text.decode()
        return report
