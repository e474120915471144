"""Converts the user's source to a plan. A library's adapter is imported only when one of its datasets is wrapped."""

from dataclasses import replace
from importlib import import_module
from typing import Any, cast

from torch.utils.data import IterableDataset

from resumable.errors import UnsupportedSourceError
from resumable.sources import map_style
from resumable.sources.base import Options, Source, SourceSpec
from resumable.sources.iterable.plan import adapt_class

# By the package that defines the source's class, or one of its bases. Each has `adapt(source, options)`.
_ADAPTERS = {
    "datasets": "resumable.sources.huggingface",
    "litdata": "resumable.sources.litdata.datasets",
    "streaming": "resumable.sources.mosaic.datasets",
    "webdataset": "resumable.sources.webdataset.pipelines",
}


def require_unwrapped(source: Any) -> None:
    if any(kind.__module__ == "resumable.dataset" for kind in type(source).__mro__):
        raise UnsupportedSourceError(
            "A ResumableDataset is no source: it goes on the outside, once. Swap the two, as in "
            "ResumableDataset(pack(source, length))."
        )


def adapt(source: Any, options: Options) -> Source:
    adapted = _adapted(source, options)
    return adapted if options.seed is None else replace(adapted, names_seed=True)


def described(source: Any) -> Any:
    """Return an object whose `describe` lists the stages of a `datasets` stream.

    Other sources are returned unchanged.
    """
    is_pipeline = is_stream(source) and type(source).__module__.startswith("datasets.")
    return import_module("resumable.sources.huggingface.outline").Outline.of(source) if is_pipeline else source


def is_stream(source: Any) -> bool:
    """Whether a dataset has to be iterated, and cannot be indexed by a sampler."""
    return isinstance(source, IterableDataset | SourceSpec) or any(
        kind.__module__.startswith("datasets.") and kind.__name__ == "IterableDataset" for kind in type(source).__mro__
    )


def _adapted(source: Any, options: Options) -> Source:
    if isinstance(source, SourceSpec):
        return source.adapt(options)
    for kind in type(source).__mro__:
        adapter = _ADAPTERS.get(kind.__module__.partition(".")[0])
        if adapter and (adapted := import_module(adapter).adapt(source, options)):
            return cast(Source, adapted)
    require_unwrapped(source)
    if map_style.is_map_style(source):
        return map_style.adapt(source, options)
    if isinstance(source, IterableDataset):
        return adapt_class(source, options)
    raise UnsupportedSourceError(
        f"A {type(source).__name__} is not a supported source. Wrap a torch Dataset or IterableDataset, a "
        "datasets.IterableDataset or Dataset (one split of a DatasetDict), a litdata or Mosaic StreamingDataset, a "
        "WebDataset, or a Pipeline. Other rows can come through from_shards."
    )
