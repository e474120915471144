"""TRL's preparation of rows, for a source that is not of `datasets`: it prepares a sample, and we do the same."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from resumable.dataset import ResumableDataset, rebuilt
from resumable.errors import OptionError
from resumable.sources.huggingface.samples import NotedStage, Sample
from resumable.transforms.packing import pack
from resumable.transforms.pipeline import Pipeline

Then = Callable[[Pipeline], Pipeline]

_PACKING = {
    "bfd": {"method": "fit", "overlong": "truncate"},
    "bfd_split": {"method": "fit"},
    "wrapped": {"method": "split"},
}


def prepared(sample: Sample, prepare: Callable[[Sample], Any], then: Then | None = None) -> ResumableDataset:
    """The dataset that `sample` stands for, with the stages that `prepare` adds to the sample."""
    result = prepare(Sample([_with_lists(row) for row in sample]))
    if not isinstance(result, Sample):
        raise OptionError(
            "This release of TRL prepares rows in a way that cannot be added to a ResumableDataset. Pass the Trainer "
            "a stream of datasets that is not wrapped."
        )
    return rebuilt(sample.stands_for, partial(_with_stages, result.stages, then))


def packing(args: Any, pad: int) -> Then:
    if args.max_length is None or args.packing_strategy not in _PACKING:
        raise OptionError(f"packing=True needs a max_length, and a packing_strategy among {', '.join(_PACKING)}.")
    options: dict[str, Any] = _PACKING[args.packing_strategy]
    return lambda source: pack(source.map(_tokens_and_labels), args.max_length, pad=pad, **options)


def _with_stages(stages: tuple[NotedStage, ...], then: Then | None, source: Any) -> Pipeline:
    pipeline = Pipeline(source).map(_with_lists)
    for function, filters in stages:
        pipeline = pipeline.filter(function) if filters else pipeline.map(function)
    return then(pipeline) if then else pipeline


def _with_lists(row: Mapping[str, Any]) -> dict[str, Any]:
    """TRL's functions expect tokens as lists."""
    return {name: value.tolist() if getattr(value, "ndim", 0) == 1 else value for name, value in row.items()}


def _tokens_and_labels(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in ("input_ids", "labels") if name in row}
