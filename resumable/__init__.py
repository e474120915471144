"""A resumable PyTorch dataloader with exact mid-epoch checkpoints under DDP."""

from resumable.dataset import ResumableDataset
from resumable.errors import ResumableError, ResumableWarning, StateMismatchError
from resumable.loader import ResumableDataLoader
from resumable.streams.rows.origins import Origin
from resumable.transforms.mix import Schedule, mix
from resumable.transforms.opening import from_shards, open_documents, open_mds, open_tokens
from resumable.transforms.packing import batch_by_length, bucket, pack
from resumable.transforms.pipeline import Pipeline

__all__ = [
    "Origin",
    "Pipeline",
    "ResumableDataLoader",
    "ResumableDataset",
    "ResumableError",
    "ResumableWarning",
    "Schedule",
    "StateMismatchError",
    "batch_by_length",
    "bucket",
    "from_shards",
    "mix",
    "open_documents",
    "open_mds",
    "open_tokens",
    "pack",
]
