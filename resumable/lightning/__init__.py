"""Exact resume through a Trainer checkpoint. This is the only package that imports Lightning."""

from resumable.lightning.callback import ResumeCallback
from resumable.lightning.mixin import ResumableDataModuleMixin

__all__ = ["ResumableDataModuleMixin", "ResumeCallback"]
