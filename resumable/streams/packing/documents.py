"""A packer's input: rows as checked arrays of tokens."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from resumable.errors import InvalidRowError, OptionError, require
from resumable.order.rng import Key
from resumable.order.steps import BadRow
from resumable.streams.context import Context
from resumable.streams.holding.pool import Block, PackedType, PoolCursor
from resumable.streams.packing.dropped import DroppedColumns
from resumable.streams.rows.columns import decoded_singly, stored_lists, value_in, values_of
from resumable.streams.rows.origins import LABEL, TRIM, Group, groups_of
from resumable.streams.rows.views import Rows

MASK = "attention_mask"
# The mask would hide the bounds of the documents, and the other two are recomputed.
NOT_CARRIED = (MASK, "position_ids", "input_ids")
ROWS_TO_SHOW_A_COLUMN = 4

Overlong = Literal["split", "truncate", "drop"]


@dataclass(slots=True)
class Document:
    tokens: np.ndarray
    others: dict[str, np.ndarray]  # "labels", and the other columns with a value for each token
    first: int  # the first token that is still to be yielded
    origin: Group
    kept: tuple[Any, ...]  # its values of the columns that are kept
    stays_whole: bool


class DocumentShape(NamedTuple):
    """The arguments of `pack` that apply to a single document."""

    column: str
    length: int
    has_eos: bool
    keep: tuple[str, ...]
    overlong: Overlong


# A row's tokens, its other flat arrays by name, and its values of the columns that are kept.
_Arrays = tuple[np.ndarray, dict[str, np.ndarray], tuple[Any, ...]]


def _as_array(value: Any) -> np.ndarray | None:
    """Convert a flat list or array to an array. Return None for any other value."""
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
        raise InvalidRowError(f"Column {column!r} contains null tokens. Filter such rows out, or fill them in a map.")
    held = f"a {type(value).__name__}" if tokens is None else f"values of type {tokens.dtype}"
    raise InvalidRowError(f"Column {column!r} contains {held}, not a flat list of token ids. Tokenize it in a map.")


def _places_of(arrays: dict[int, _Arrays]) -> np.ndarray:
    return np.array(list(arrays), int)


def _unmasked(arrays: _Arrays) -> _Arrays:
    """Remove the tokens that the attention mask excludes, such as a tokenizer's padding."""
    tokens, others, kept = arrays
    mask = others.pop(MASK, None)
    if mask is None or mask.all():
        return arrays
    if len(mask) != len(tokens):
        raise InvalidRowError(
            f"Column {MASK!r} has {len(mask)} values for {len(tokens)} tokens, so it cannot be told which of those are "
            "padding. Change both together, or remove it."
        )
    real = mask.astype(bool)
    return (
        tokens[real],
        {name: array[real] if len(array) == len(real) else array for name, array in others.items()},
        kept,
    )


def _packed_type(arrays: list[np.ndarray]) -> PackedType:
    kinds = {array.dtype.kind for array in arrays}
    return "float32" if "f" in kinds else "bool" if kinds == {"b"} else "int64"


class DocumentReader:
    """Turns a block of rows into documents.

    The first documents decide which other `columns` are packed, and their `types`.
    """

    def __init__(self, context: Context, shape: DocumentShape, at: PoolCursor) -> None:
        self._policy = context.services.bad_rows
        self._shape = shape
        self._column = shape.column
        self._dropped = DroppedColumns(context, {shape.column, *NOT_CARRIED, *shape.keep}, not at.block)
        self._not_read = {shape.column, *NOT_CARRIED, *shape.keep} - ({MASK} if context.rules.packs_by_mask else set())
        self._with_nulls: set[str] = set()
        self.columns = at.columns
        self.types = at.types
        require(self.types is None or len(self.types) == len(self.columns or ()), "the types of the packed columns")

    def __call__(self, rows: Rows, key: Key, bad_rows: list[BadRow]) -> Block:
        numbered = rows.with_column(LABEL, np.arange(len(rows)))
        found, _ = self._policy.run(self._arrays, numbered, key if rows.uses_rng else None, bad_rows)
        arrays = {place: row_arrays for place, row_arrays in (found or {}).items() if len(row_arrays[0])}
        with_others = [array for array in arrays.values() if array[1]]
        self._choose_columns(with_others, has_documents=bool(arrays))
        if self.columns or any("labels" in others for _, others, _ in with_others):
            checked, _ = self._policy.run(
                lambda some: self._checked(some, arrays), numbered[_places_of(arrays)], None, bad_rows
            )
            arrays = checked or {}
        else:
            for _, others, _ in with_others:
                others.clear()
        self._dropped.check(numbered, self.columns or ())
        return self._block(rows, arrays)

    def _block(self, rows: Rows, arrays: dict[int, _Arrays]) -> Block:
        _, length, has_eos, keep, overlong = self._shape
        documents: list[Document | None] = [None] * len(rows)
        origins = groups_of(rows.origins[:, :3].tolist(), rows.groups)
        trims = rows.origins[:, TRIM].tolist()
        counts = [0] * len(rows)
        never_split = overlong != "split"
        for place, (tokens, others, kept) in arrays.items():
            stays_whole = never_split or (any(value is not None for value in kept) if keep else False)
            counts[place] = len(tokens)
            documents[place] = Document(tokens, others, trims[place], origins[place], kept, stays_whole)
        sizes = np.array(counts)
        whole = np.maximum(0, sizes + has_eos - rows.origins[:, TRIM]) * (sizes > 0)
        lengths = whole
        if never_split:
            lengths = np.where(whole > length, length if overlong == "truncate" else 0, whole)
        return Block(rows, documents, lengths.tolist(), counts, (whole - lengths).tolist())

    def _arrays(self, rows: Rows) -> dict[int, _Arrays]:
        keep = self._shape.keep
        places = rows.origins[:, LABEL].tolist()
        columns = {} if keep else stored_lists(rows)
        if (stored := columns.get(self._column)) and stored[0].dtype.kind in "iu":  # a column needs only one check
            found: list[_Arrays] = [(tokens, {}, ()) for tokens in stored]
            for name in columns.keys() - self._not_read:
                for (_, others, _), array in zip(found, columns[name], strict=True):
                    others[name] = array
            found = list(map(_unmasked, found)) if MASK in columns else found
        else:
            found = list(map(self._arrays_in, decoded_singly(rows) if keep else values_of(rows, self._column)))
        return dict(zip(places, found, strict=True))

    def _arrays_in(self, row: Any) -> _Arrays:
        tokens = _tokens(row, self._column)
        others = {}
        for name in row.keys() - self._not_read if len(row) > 1 else ():
            self._dropped.note(name, row[name])
            if (array := _as_array(row[name])) is not None:
                others[name] = array
        tokens, others, _ = _unmasked((tokens, others, ()))
        return tokens, others, self._kept(row, tokens) if self._shape.keep else ()

    def _kept(self, row: Mapping[str, Any], tokens: np.ndarray) -> tuple[Any, ...]:
        _, length, has_eos, keep, overlong = self._shape
        kept = tuple(row.get(name) for name in keep)
        if len(tokens) + has_eos > length and overlong != "drop" and any(value is not None for value in kept):
            raise InvalidRowError(
                f"A document of {len(tokens) + has_eos} tokens does not fit a row of {length}, and keep= forbids "
                'cutting it. Pass overlong="drop", or a larger length.'
            )
        return kept

    def _choose_columns(self, arrays: list[_Arrays], has_documents: bool) -> None:
        """Choose the columns to pack: those with one value per token in at least half the rows that have them."""
        present = Counter[str]()
        matching = Counter[str]()
        for tokens, others, _ in arrays:
            for name, array in others.items():
                present[name] += 1
                matching[name] += len(array) == len(tokens) and array.dtype.kind in "biuf"
                if array.dtype.kind == "O":  # it has nulls, as `word_ids` does, so no tensor can contain it
                    self._with_nulls.add(name)
        numeric = (name for name in present if name != "labels" and name not in self._with_nulls)
        found = [name for name in numeric if 2 * matching[name] >= present[name]]
        if self.columns is None and has_documents:
            self.columns = tuple(sorted(found))
        if self.types is None and self.columns and has_documents:
            self.types = tuple(
                _packed_type([others[name] for _, others, _ in arrays if name in others]) for name in self.columns
            )
        for name in found:
            if name not in (self.columns or ()) and matching[name] == present[name] >= ROWS_TO_SHOW_A_COLUMN:
                raise OptionError(
                    f"Column {name!r} has a value for each token, but the first documents lacked it, so packed rows "
                    "would differ in their columns. Give it to every source, or remove it."
                )

    def _checked(self, rows: Rows, arrays: dict[int, _Arrays]) -> dict[int, _Arrays]:
        checked = {}
        for place in rows.origins[:, LABEL].tolist():
            tokens, others, kept = arrays[place]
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
                    raise InvalidRowError(
                        f"Column {name!r} contains nulls or no numbers. Fill it in a map, or remove it."
                    )
            for name, dtype in zip(self.columns or (), self.types or (), strict=True):
                if dtype != "float32" and (others[name].astype(dtype) != others[name]).any():
                    raise InvalidRowError(
                        f"Column {name!r} is packed as {dtype}, which its first documents had, and this one's values "
                        "do not fit that. Give the column one type in every row and source."
                    )
            checked[place] = tokens, {name: others[name] for name in names}, kept
        return checked
