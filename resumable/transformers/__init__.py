"""Exact resume with the `Trainer` of transformers. All use of that library's private names is in this package."""

from resumable.transformers.trainer import ResumableTrainer, ResumableTrainerMixin

__all__ = ["ResumableTrainer", "ResumableTrainerMixin"]
