"""Helpers for libraries such as TRL that only accept the types of `datasets`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from datasets import Dataset, IterableDataset
from datasets.iterable_dataset import ExamplesIterable


class NotedStage(NamedTuple):
    function: Callable[[Any], Any]  # of one row
    filters: bool


class PreparedSample(IterableDataset):
    """A few rows as a dataset. It records the stages that are added, so that they can run on another source."""

    stands_for: Any = None

    def __init__(self, rows: list[Any], stages: tuple[NotedStage, ...] = ()) -> None:
        super().__init__(ExamplesIterable(lambda: enumerate(rows), {}))
        self._rows = rows
        self.stages = stages

    def __len__(self) -> int:
        return 1

    def map(  # type: ignore[override]
        self, function: Callable[..., Any], *, fn_kwargs: Any = None, remove_columns: Any = None, batched: bool = False
    ) -> Any:
        if batched:
            return None
        removed = [remove_columns] if isinstance(remove_columns, str) else remove_columns or []
        stage = NotedStage(_Updating(partial(function, **fn_kwargs or {}), removed), False)
        return PreparedSample(list(map(stage.function, self._rows)), (*self.stages, stage))

    def filter(self, function: Callable[..., Any], *, fn_kwargs: Any = None) -> "PreparedSample":  # type: ignore[override]
        return PreparedSample(self._rows, (*self.stages, NotedStage(partial(function, **fn_kwargs or {}), True)))


class _Updating:
    """Applies a function as `datasets.map` does: the returned columns are added to the row."""

    def __init__(self, function: "partial[Any]", removed: Iterable[str]) -> None:
        self._function = function
        self._removed = set(removed)
        self.__name__ = getattr(function.func, "__name__", "map")

    def __call__(self, row: Mapping[str, Any]) -> dict[str, Any]:
        row = dict(row)
        added = self._function(row) or {}
        kept = {name: value for name, value in row.items() if name not in self._removed}
        return kept if added is row else kept | dict(added)


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset)


def is_table(dataset: Any) -> bool:
    return isinstance(dataset, Dataset)


def table_of(rows: Iterable[Any]) -> Any:
    return Dataset.from_list(list(rows))
