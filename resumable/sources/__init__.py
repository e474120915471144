"""From what the user wraps to a plan. A library's adapter is imported only when its dataset is met."""

from importlib import import_module
from typing import Any

from resumable.errors import UnsupportedSourceError
from resumable.sources.base import Options, Source

# By the package that defines the source's class, or one of its bases. Each has `adapt(source, options)`.
_ADAPTERS = {
    "datasets": "resumable.sources.huggingface",
    "litdata": "resumable.sources.litdata",
    "streaming": "resumable.sources.mosaic",
    "resumable.sources.mix": "resumable.sources.mix",
    "resumable.sources.mosaic": "resumable.sources.mosaic",
}


def adapt(source: Any, options: Options) -> Source:
    for kind in type(source).__mro__:
        adapter = _ADAPTERS.get(kind.__module__) or _ADAPTERS.get(kind.__module__.partition(".")[0])
        if adapter and (adapted := import_module(adapter).adapt(source, options)):
            return adapted
    raise UnsupportedSourceError(
        f"A {type(source).__name__} is not a supported source. Wrap a datasets.IterableDataset or Dataset (one "
        "split of a DatasetDict), a litdata or Mosaic StreamingDataset, open_mds(...) or mix(...). "
        "Other rows can come through datasets.IterableDataset.from_generator."
    )
