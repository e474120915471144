"""Prove that a loader resumes exactly, on your own pipeline."""

from resumable.testing.resuming import assert_resumes_exactly

__all__ = ["assert_resumes_exactly"]
