"""Loading and collating one batch of indices, in whichever process that happens."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from resumable.order.steps import BadRow
from resumable.runtime.sampled.indices import IndexBatch
from resumable.storage.retry import Retrier
from resumable.streams.rows.bad_rows import blames_row
from resumable.streams.rows.collation import collate
from resumable.support.diagnostics import Collector, Notice
from resumable.support.failures import Failure


class Fetched(NamedTuple):
    batch: Any
    failure: Failure | None
    bad_rows: dict[int, BadRow]  # by their places in the batch
    notices: list[Notice]
    seconds: float


class BatchLoader:
    """Loads and collates one batch, like the fetcher of torch's DataLoader. The caller seeds the RNGs."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        collates_lists: bool,
        skips_bad_rows: bool,
        retrier: Retrier,
    ) -> None:
        self.dataset = dataset
        self._collate_fn = collate_fn
        self._collates_lists = collates_lists
        self._skips_bad_rows = skips_bad_rows
        self._retrier = retrier

    def fetch(self, batch: IndexBatch, collector: Collector) -> Fetched:
        began = perf_counter()
        bad_rows: dict[int, BadRow] = {}
        result = failure = None
        with collector:
            try:
                result = self._collated(self._rows(batch.indices, bad_rows), bad_rows)
            except Exception as error:
                error.add_note(f"Raised for the indices {batch.indices!r:.200}.")
                failure = Failure(error)
            self._retrier.warn()
        return Fetched(result, failure, bad_rows, collector.drain(), perf_counter() - began)

    def _collated(self, rows: Any, bad_rows: dict[int, BadRow]) -> Any:
        if bad_rows and not rows:
            return None
        is_default = self._collate_fn is default_collate and type(rows) is list
        return collate(rows) if is_default else self._collate_fn(rows)

    def _rows(self, indices: Any, bad_rows: dict[int, BadRow]) -> Any:
        try:
            return self._retrier.call(lambda: self._load(indices)) if self._retrier.timeout else self._load(indices)
        except Exception as error:
            if not self._skips_bad_rows or not blames_row(error):
                raise
        rows = []
        for place, index in enumerate(indices if self._collates_lists else [indices]):
            try:
                rows.append(self.dataset[index])
            except Exception as error:
                bad_rows[place] = BadRow(f"row {index!r:.60}", Failure(error))
        return rows if self._collates_lists or not rows else rows[0]

    def _load(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._collates_lists:
            return dataset[indices]
        if load_all := getattr(dataset, "__getitems__", None):
            return load_all(indices)
        return [dataset[index] for index in indices]
