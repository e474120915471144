"""TRL's trainers with exact resume. All use of that library's private names is in this package."""

from resumable.trl.grpo import ResumableGRPOTrainer
from resumable.trl.trainers import ResumableDPOTrainer, ResumableSFTTrainer

__all__ = ["ResumableDPOTrainer", "ResumableGRPOTrainer", "ResumableSFTTrainer"]
