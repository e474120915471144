"""A checkpoint that was written before the script used this library."""

from typing import Any, NamedTuple


class StockCheckpoint(NamedTuple):
    epoch: int  # the one to start
    batches: int  # of that epoch, which were trained on and would come again

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> "StockCheckpoint":
        loop = checkpoint["loops"]["fit_loop"]
        started = loop["epoch_progress"]["current"]["started"]
        batches = loop["epoch_loop.batch_progress"]
        if batches["is_last_batch"] or not batches["current"]["ready"]:
            return cls(started - (not batches["is_last_batch"] and started > 0), 0)
        return cls(started - 1, batches["current"]["ready"])
