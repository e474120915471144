"""The last thing that iterating a dataset does: cast, decode and format."""

from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Features, IterableDataset
from datasets.features.features import require_decoding
from torch.utils.data import default_collate

from resumable.sources.huggingface import columns
from resumable.sources.huggingface.columns import Column, Values
from resumable.sources.huggingface.nodes import Feed, Traits, is_python_format
from resumable.streams.rows import Data, Finisher


class _Shell:
    """Runs IterableDataset's own iteration. Not being a torch dataset, it does not shard itself in a worker."""

    __iter__ = IterableDataset.__iter__
    epoch = 0
    _distributed = _shuffling = _starting_state_dict = None

    def __init__(self, feed: Feed, features: Features | None, formatting: Any, tokens: Any, rows: int) -> None:
        self._ex_iterable, self.features = feed, features
        self._formatting, self._token_per_repo_id = formatting, tokens
        # Tensor formats choose a dtype by the batch, so those must see one row at a time, as in the source.
        self._rows_at_once = 1 if formatting else rows

    def _prepare_ex_iterable_for_iteration(self) -> Any:
        return IterableDataset._prepare_ex_iterable_for_iteration(self, batch_size=self._rows_at_once)


class Formatting(Finisher):
    """Converts plain columns whole, and leaves every other one to `datasets`."""

    def __init__(self, traits: Traits, features: Features | None, formatting: Any, tokens: Any) -> None:
        self._traits, self._features, self._formatting, self._tokens = traits, features, formatting, tokens
        self._format = "python" if is_python_format(formatting) else formatting.format_type
        self._schema = features.arrow_schema if features else None
        self._decoded = {name for name, feature in (features or {}).items() if require_decoding(feature)}

    def rows(self, data: Data) -> list[Any]:
        if converted := self._columns(data):
            values = zip(*(column.rows() for column in converted.values()), strict=True)
            return [dict(zip(converted, row, strict=True)) for row in values]
        if isinstance(data, list) and not self._features:
            if not self._formatting:
                return data
            if self._format == "torch":
                data = [_with_arrays(row) for row in data]
        return self._by_datasets(data, self._traits, self._features)

    def batch(self, data: Data) -> Any:
        if converted := self._columns(data):
            return {name: column.batch() for name, column in converted.items()}
        return default_collate(self.rows(data))

    def _columns(self, table: Data) -> dict[str, Column] | None:
        if isinstance(table, list) or not self._traits.arrow or self._format not in columns.FORMATS:
            return None
        if self._schema is not None and table.schema != self._schema:
            return None
        converted = {
            name: None if name in self._decoded else columns.convert(column, self._format)
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
        others = [name for name, column in converted.items() if column is None]
        rows = self._some_columns(table, others) if others else []
        return {name: column or Values([row[name] for row in rows]) for name, column in converted.items()}

    def _some_columns(self, table: pa.Table, names: list[str]) -> list[Any]:
        def narrowed(features: Features | None) -> Features | None:
            return features and Features({name: features[name] for name in names if name in features})

        traits = self._traits._replace(features=narrowed(self._traits.features))
        return self._by_datasets(table.select(names), traits, narrowed(self._features))

    def _by_datasets(self, data: Data, traits: Traits, features: Features | None) -> list[Any]:
        return list(_Shell(Feed([data], traits), features, self._formatting, self._tokens, len(data)))


def _with_arrays(row: dict[str, Any]) -> dict[str, Any]:
    """`datasets` makes a tensor of each integer in a list and stacks them. An array gives the same, faster."""
    return {
        name: np.array(value, np.int64) if type(value) is list and set(map(type, value)) == {int} else value
        for name, value in row.items()
    }
