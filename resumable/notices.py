"""The path by which released programs name `ResumableWarning` in their warning filters."""

from resumable.errors import ResumableWarning

__all__ = ["ResumableWarning"]
