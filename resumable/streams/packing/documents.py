"""A packer's input: rows as checked arrays of tokens."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from resumable.errors import InvalidRowError, OptionError, require
from resumable.order.rng import Key
from resumable.order.steps import BadRow
from resumable.streams.context import Context
from resumable.streams.packing.pool import Block, PackedType, PoolCursor
from resumable.streams.rows.columns import value_in, values_of
from resumable.streams.rows.origins import LABEL, TRIM, Group, groups_of
from resumable.streams.rows.views import Rows

# `attention_mask` would hide the bounds of the documents, and the other two are made anew.
NOT_CARRIED = ("attention_mask", "position_ids", "input_ids")
ROWS_TO_SHOW_A_COLUMN = 4


class Document(NamedTuple):
    tokens: np.ndarray
    others: dict[str, np.ndarray]  # "labels", and the other columns with a value for each token
    first: int  # the first token that is still to be given
    origin: Group


def _as_array(value: Any) -> np.ndarray | None:
    """None unless it is a flat list or array."""
    if isinstance(value, np.ndarray):
        return value if value.ndim == 1 else None
    if isinstance(value, list | tuple | range):
        flat = not len(value) or not isinstance(value[0], str | bytes | list | tuple | Mapping)
        return np.asarray(value, None if len(value) else np.int64) if flat else None
    return np.asarray(value) if getattr(value, "ndim", 0) == 1 else None


def _tokens(row: Any, column: str) -> np.ndarray:
    value = value_in(row, column)
    tokens = _as_array(value)
    if tokens is not None and (tokens.dtype.kind in "iu" or not len(tokens)):
        return tokens
    if tokens is not None and any(token is None or token != token for token in tokens.tolist()):
        raise InvalidRowError(f"Column {column!r} holds null tokens. Filter such rows out, or fill them in a map.")
    held = f"a {type(value).__name__}" if tokens is None else f"values of type {tokens.dtype}"
    raise InvalidRowError(f"Column {column!r} holds {held}, not a flat list of token ids. Tokenize it in a map.")


def _packed_type(arrays: list[np.ndarray]) -> PackedType:
    kinds = {array.dtype.kind for array in arrays}
    return "float32" if "f" in kinds else "bool" if kinds == {"b"} else "int64"


class DocumentReader:
    """`columns` are the others that are packed, and `types` are theirs. The first documents decide both."""

    def __init__(self, context: Context, column: str, has_eos: bool, at: PoolCursor) -> None:
        self._policy, self._column, self._has_eos = context.services.bad_rows, column, has_eos
        self.columns, self.types = at.columns, at.types
        require(self.types is None or len(self.types) == len(self.columns or ()), "the types of the packed columns")

    def __call__(self, rows: Rows, key: Key, bad_rows: list[BadRow]) -> Block:
        numbered = rows.with_column(LABEL, np.arange(len(rows)))
        found, _ = self._policy.run(self._arrays, numbered, key if rows.uses_rng else None, bad_rows)
        arrays = {place: each for place, each in (found or {}).items() if len(each[0])}
        self._choose_columns(list(arrays.values()))
        if self.columns or any("labels" in others for _, others in arrays.values()):
            checked, _ = self._policy.run(
                lambda some: self._checked(some, arrays), numbered[np.array(list(arrays), int)], None, bad_rows
            )
            arrays = checked or {}
        else:
            arrays = {place: (tokens, {}) for place, (tokens, _) in arrays.items()}
        documents: list[Document | None] = [None] * len(rows)
        lengths = [0] * len(rows)
        origins, trims = groups_of(rows.origins[:, :3].tolist(), rows.groups), rows.origins[:, TRIM].tolist()
        for place, (tokens, others) in arrays.items():
            documents[place] = Document(tokens, others, trims[place], origins[place])
            lengths[place] = max(0, len(tokens) + self._has_eos - trims[place])
        return Block(rows, documents, lengths)

    def _arrays(self, rows: Rows) -> dict[int, tuple[np.ndarray, dict[str, np.ndarray]]]:
        arrays = {}
        for place, row in zip(rows.origins[:, LABEL].tolist(), values_of(rows, self._column), strict=True):
            tokens, others = _tokens(row, self._column), {}
            for name in row if len(row) > 1 else ():
                if name != self._column and name not in NOT_CARRIED and (array := _as_array(row[name])) is not None:
                    others[name] = array
            arrays[place] = tokens, others
        return arrays

    def _choose_columns(self, arrays: list[tuple[np.ndarray, dict[str, np.ndarray]]]) -> None:
        """A column counts as one with a value for each token if it is that in at least half the rows that have it."""
        present, matching = Counter[str](), Counter[str]()
        for tokens, others in arrays:
            for name, array in others.items():
                present[name] += 1
                matching[name] += len(array) == len(tokens) and array.dtype.kind in "biufO"
        found = [name for name in present if name != "labels" and 2 * matching[name] >= present[name]]
        if self.columns is None and arrays:
            self.columns = tuple(sorted(found))
        if self.types is None and self.columns and arrays:
            self.types = tuple(
                _packed_type([others[name] for _, others in arrays if name in others]) for name in self.columns
            )
        for name in found:
            if name not in (self.columns or ()) and matching[name] == present[name] >= ROWS_TO_SHOW_A_COLUMN:
                raise OptionError(
                    f"Column {name!r} has a value for each token, but the first documents lacked it, so packed rows "
                    "would differ in their columns. Give it to every source, or remove it."
                )

    def _checked(self, rows: Rows, arrays: dict[int, Any]) -> dict[int, Any]:
        checked = {}
        for place in rows.origins[:, LABEL].tolist():
            tokens, others = arrays[place]
            names = [*(self.columns or ()), *(["labels"] if "labels" in others else [])]
            for name in names:
                if name not in others:
                    raise InvalidRowError(f"Column {name!r} is missing or null. Give it to every row, or remove it.")
                if len(others[name]) != len(tokens):
                    raise InvalidRowError(
                        f"Columns of unequal lengths: {name!r} has {len(others[name])} values and {self._column!r} "
                        f"has {len(tokens)}. Give it one for each token, or remove it."
                    )
                if others[name].dtype.kind not in "biuf":
                    raise InvalidRowError(f"Column {name!r} holds nulls or no numbers. Fill it in a map, or remove it.")
            for name, dtype in zip(self.columns or (), self.types or (), strict=True):
                if dtype != "float32" and (others[name].astype(dtype) != others[name]).any():
                    raise InvalidRowError(
                        f"Column {name!r} is packed as {dtype}, which its first documents held, and this one's values "
                        "do not fit that. Give the column one type in every row and source."
                    )
            checked[place] = tokens, {name: others[name] for name in names}
        return checked
