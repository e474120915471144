"""Applies TRL's preprocessing to sources other than `datasets`. TRL prepares a sample, and its stages are recorded."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trl.data_utils import is_conversational

from resumable import sources
from resumable.errors import InvalidRowError, OptionError
from resumable.interface import (
    ResumableDataset,
    arguments_of,
    rebuilt,
)
from resumable.sources.base import Options, Source, SourceSpec, with_leaves
from resumable.sources.huggingface.samples import NotedStage, PreparedSample
from resumable.transformers.trl_options import first_rows
from resumable.transforms.packing import pack
from resumable.transforms.pipeline import Pipeline

Row = Mapping[str, Any]
Stages = tuple[NotedStage, ...]
Packing = Callable[[Pipeline, bool], Pipeline]  # its flag says whether "wrapped" yields plain joined text

_PACKING = {
    "bfd": {"method": "fit", "overlong": "truncate"},
    "bfd_split": {"method": "fit"},
    "wrapped": {"method": "split"},
}
# The columns from which TRL infers what kind of data it has.
_TELLING_COLUMNS = {
    *("prompt", "completion", "messages", "conversations", "chosen"),
    *("input_ids", "labels", "completion_mask", "assistant_masks"),
}


def prepared(
    sample: PreparedSample, prepare: Callable[[PreparedSample], Any], packing: Packing | None = None
) -> ResumableDataset:
    """Return the dataset behind `sample`, with the stages that `prepare` adds to a sample of each of its sources."""
    dataset = sample.stands_for
    first = _with_lists(next(iter(sample)))
    source = arguments_of(dataset).source
    rows = {_kind_of(row): row for row in map(_with_lists, first_rows(dataset, source))} or {_kind_of(first): first}
    by_kind = {kind: _stages(row, prepare) for kind, row in rows.items()}
    first_stages = by_kind.get(_kind_of(first)) or next(iter(by_kind.values()))
    return rebuilt(dataset, source=_Prepared(source, _Preparation(by_kind), first_stages, packing))


def packing(args: Any, pad: int) -> Packing:
    if args.max_length is None or args.packing_strategy not in _PACKING:
        raise OptionError(f"packing=True needs a max_length, and a packing_strategy among {', '.join(_PACKING)}.")
    options: dict[str, Any] = {"length": args.max_length, "pad": pad, **_PACKING[args.packing_strategy]}
    return partial(_packed, options, args.packing_strategy == "wrapped")


@dataclass(frozen=True)
class _Prepared(SourceSpec):
    source: Any
    preparation: "_Preparation"
    first_stages: Stages  # those for the dataset's first row
    packing: Packing | None

    def adapt(self, options: Options) -> Source:
        pipeline = Pipeline(self.source)
        is_by_source = options.rules.prepares_each_source
        if is_by_source:
            pipeline = pipeline.map(self.preparation).filter(_is_kept)
        else:
            pipeline = pipeline.map(_with_lists)
            for function, filters in self.first_stages:
                pipeline = pipeline.filter(function) if filters else pipeline.map(function)
        return sources.adapt(self.packing(pipeline, is_by_source) if self.packing else pipeline, options)

    def describe(self) -> tuple[str, Mapping[str, Any]]:
        return "TRL's preparation", {"": self.source}

    def with_leaves(self, change: Callable[[Any], Any]) -> "_Prepared":
        return replace(self, source=with_leaves(self.source, change))


class _Preparation:
    """Runs the stages for a row's kind. It returns an empty row for one that a filter drops."""

    __name__ = "TRL's preparation"

    def __init__(self, by_kind: Mapping[Hashable, Stages]) -> None:
        self._by_kind = by_kind

    def __call__(self, row: Row) -> Row:
        row = _with_lists(row)
        stages = self._by_kind.get(_kind_of(row))
        if stages is None and len(self._by_kind) > 1:
            raise InvalidRowError(
                f"A row with the columns {sorted(row)} is of another kind than the first row of any source, so it is "
                "not known how TRL would prepare it. Give each kind of rows a source of its own."
            )
        for function, filters in next(iter(self._by_kind.values())) if stages is None else stages:
            if filters and not function(row):
                return {}
            row = row if filters else function(row)
        return row


def _is_kept(row: Row) -> bool:
    return bool(row)


def _kind_of(row: Row) -> Hashable:
    return frozenset(_TELLING_COLUMNS.intersection(row)), is_conversational(dict(row))


def _stages(row: Row, prepare: Callable[[PreparedSample], Any]) -> Stages:
    result = prepare(PreparedSample([row]))
    if not isinstance(result, PreparedSample):
        raise OptionError(
            "This release of TRL prepares rows in a way that cannot be added to a ResumableDataset. Pass the Trainer "
            "a stream of datasets that is not wrapped."
        )
    return result.stages


def _packed(options: dict[str, Any], is_wrapped: bool, source: Pipeline, joins_wrapped: bool) -> Pipeline:
    return pack(source.map(_tokens_and_labels), separate=not (is_wrapped and joins_wrapped), **options)


def _with_lists(row: Row) -> dict[str, Any]:
    """Convert the row's tokens to lists, which TRL's functions expect."""
    return {name: value.tolist() if getattr(value, "ndim", 0) == 1 else value for name, value in row.items()}


def _tokens_and_labels(row: Row) -> dict[str, Any]:
    return {name: row[name] for name in ("input_ids", "labels") if name in row}
