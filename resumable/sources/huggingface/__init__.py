"""Hugging Face `datasets`. All use of that library's private names is in this package."""

from dataclasses import replace
from functools import partial
from typing import Any

import datasets

from resumable.sources import upstream_options
from resumable.sources.base import Options, OwnEpoch, Source
from resumable.sources.huggingface.compiler import adapt_pipeline
from resumable.sources.huggingface.map_style import adapt_map_style

ITERABLE_ARGUMENTS = {"ex_iterable", "info", "split", "formatting", "shuffling", "distributed", "token_per_repo_id"}
MAP_STYLE_ARGUMENTS = {"arrow_table", "info", "split", "indices_table", "fingerprint"}


def adapt(source: Any, options: Options) -> Source | None:
    if isinstance(source, datasets.Dataset):
        upstream_options.refuse_unknown_options(source, datasets.Dataset, MAP_STYLE_ARGUMENTS)
        return adapt_map_style(source, options)
    if not isinstance(source, datasets.IterableDataset):
        return None
    if type(source).__iter__ is not datasets.IterableDataset.__iter__:
        return None  # it is read as the user's own class
    _watch(source)
    upstream_options.refuse_unknown_options(source, datasets.IterableDataset, ITERABLE_ARGUMENTS)
    epoch = OwnEpoch(source._epoch)  # a tensor in shared memory, so persistent workers see it move
    return replace(adapt_pipeline(source, options), epochs=(epoch,), watches=(partial(_watch, source),))


def _watch(source: Any) -> None:
    if source._starting_state_dict:
        upstream_options.refuse_loaded_position(source)
