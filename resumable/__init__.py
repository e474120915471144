"""Resume a streamed training job on exactly the next batch."""

from resumable.dataset import ResumableDataset
from resumable.errors import ResumableError, ResumableWarning, StateMismatchError
from resumable.loader import ResumableDataLoader
from resumable.sources.custom import from_shards
from resumable.sources.mosaic.folders import open_mds
from resumable.sources.tokens.source import open_tokens
from resumable.streams.rows.origins import Origin
from resumable.transforms.mix import mix
from resumable.transforms.packing import batch_by_length, pack

__all__ = [
    "Origin",
    "ResumableDataLoader",
    "ResumableDataset",
    "ResumableError",
    "ResumableWarning",
    "StateMismatchError",
    "batch_by_length",
    "from_shards",
    "mix",
    "open_mds",
    "open_tokens",
    "pack",
]
