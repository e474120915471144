"""Resume a streamed training job on exactly the next batch."""

from resumable.dataset import ResumableDataset
from resumable.errors import ResumableError, StateMismatchError
from resumable.loader import ResumableDataLoader
from resumable.sources.mix import mix
from resumable.sources.mosaic import open_mds

__all__ = [
    "ResumableDataLoader",
    "ResumableDataset",
    "ResumableError",
    "StateMismatchError",
    "mix",
    "open_mds",
]
