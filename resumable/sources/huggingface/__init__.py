"""Hugging Face `datasets`. All use of that library's private names is in this package."""

from typing import Any

import datasets

from resumable.errors import UnsupportedSourceError
from resumable.sources.base import Options, Source
from resumable.sources.huggingface.map_style import adapt_map_style
from resumable.sources.huggingface.pipeline import adapt_pipeline


def adapt(source: Any, options: Options) -> Source | None:
    if isinstance(source, datasets.Dataset):
        return adapt_map_style(source, options)
    if not isinstance(source, datasets.IterableDataset):
        return None
    if type(source).__iter__ is not datasets.IterableDataset.__iter__:
        raise UnsupportedSourceError(
            f"{type(source).__name__} overrides __iter__, which would never run. Move that code into a map."
        )
    return adapt_pipeline(source, options)
