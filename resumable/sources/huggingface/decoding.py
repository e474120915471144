"""The last steps of iterating a `datasets` stream: casting, decoding and formatting."""

from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Features, IterableDataset
from datasets.features.features import require_decoding

from resumable.sources.huggingface import columns
from resumable.sources.huggingface.columns import Column
from resumable.sources.huggingface.nodes import Feed, NodeTraits, is_python_format
from resumable.streams.rows.collation import collate
from resumable.streams.rows.views import Data, RowDecoder, select


class _Shell:
    """Runs IterableDataset's own iteration. Not being a torch dataset, it does not shard itself in a worker."""

    __iter__ = IterableDataset.__iter__
    epoch = 0
    _distributed = _shuffling = _starting_state_dict = None

    def __init__(self, feed: Feed, features: Features | None, formatting: Any, tokens: Any, rows: int) -> None:
        self._ex_iterable = feed
        self.features = features
        self._formatting = formatting
        self._token_per_repo_id = tokens
        # Tensor formats choose a dtype by the batch, so those must see one row at a time, as in the source.
        self._rows_at_once = 1 if formatting else rows

    def _prepare_ex_iterable_for_iteration(self) -> Any:
        return IterableDataset._prepare_ex_iterable_for_iteration(self, batch_size=self._rows_at_once)  # type: ignore[arg-type]


class Formatting(RowDecoder):
    """Converts plain columns whole, and leaves every other one to `datasets`."""

    keeps_values = True

    def __init__(self, traits: NodeTraits, features: Features | None, formatting: Any, tokens: Any) -> None:
        self._traits = traits
        self._features = features
        self._formatting = formatting
        self._tokens = tokens
        self._format = "python" if is_python_format(formatting) else formatting.format_type
        self._schema = features.arrow_schema if features else None
        self._decoded = {name for name, feature in (features or {}).items() if require_decoding(feature)}
        self._table: Data = None
        self._views: dict[str, Column | None] = {}

    def rows(self, data: Data, index: np.ndarray) -> list[Any]:
        if views := self._views_of(data):
            others = self._other_columns(data, index, views)
            values = [column.rows(index) if column else others[name] for name, column in views.items()]
            return [dict(zip(views, row, strict=True)) for row in zip(*values, strict=True)]
        data = select(data, index)
        if isinstance(data, list) and not self._features:
            if not self._formatting:
                return data
            if self._format == "torch":
                data = [_with_arrays(row) for row in data]
        return self._by_datasets(data, self._traits, self._features)

    def batch(self, data: Data, index: np.ndarray) -> Any:
        if views := self._views_of(data):
            others = self._other_columns(data, index, views)
            return {name: column.batch(index) if column else collate(others[name]) for name, column in views.items()}
        return super().batch(data, index)

    def loose_columns(self, table: pa.Table) -> list[str]:
        names = table.column_names if self._is_viewed(table) else []
        plain = (name for name in names if name not in self._decoded)
        return [name for name in plain if columns.is_viewed_in_pieces(table[name], self._format)]

    def _is_viewed(self, table: Data) -> bool:
        fits = not isinstance(table, list) and self._traits.arrow and self._format in columns.FORMATS
        return fits and (self._schema is None or table.schema == self._schema)

    def _views_of(self, table: Data) -> dict[str, Column | None]:
        """Return a view of each column.

        They are cached while rows come from the same table, which is a whole window.
        """
        if table is not self._table:
            self._table = table
            self._views = {
                name: None if name in self._decoded else columns.view(table[name], self._format)
                for name in (table.column_names if self._is_viewed(table) else ())
            }
        return self._views

    def _other_columns(self, table: pa.Table, index: np.ndarray, views: dict[str, Any]) -> dict[str, list[Any]]:
        if all(views.values()):
            return {}
        names = [name for name, column in views.items() if not column]

        def narrowed(features: Features | None) -> Features | None:
            return features and Features({name: features[name] for name in names if name in features})  # type: ignore[arg-type]

        traits = self._traits._replace(features=narrowed(self._traits.features))
        rows = self._by_datasets(select(table.select(names), index), traits, narrowed(self._features))
        return {name: [row[name] for row in rows] for name in names}

    def _by_datasets(self, data: Data, traits: NodeTraits, features: Features | None) -> list[Any]:
        shell: Any = _Shell(Feed([data], traits), features, self._formatting, self._tokens, len(data))
        return list(shell)


def _with_arrays(row: dict[str, Any]) -> dict[str, Any]:
    """Convert lists of integers to arrays. `datasets` would make a tensor of each integer, which is slower."""
    return {
        name: np.array(value, np.int64) if type(value) is list and set(map(type, value)) == {int} else value
        for name, value in row.items()
    }
