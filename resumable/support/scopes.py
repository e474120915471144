"""What a `ResumableDataset` inside the user's own dataset class needs to know of the lane that runs that class."""

from contextvars import ContextVar

# True while a class runs whose batches the outer loader divides among the ranks. An inner dataset must not do so too.
reads_for_all_ranks: ContextVar[bool] = ContextVar("reads_for_all_ranks", default=False)
