"""The base of every stream's saved position. Each kind of cursor is defined beside its stream."""

import zlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from resumable.errors import damaged
from resumable.support.records import Record

if TYPE_CHECKING:
    from resumable.state.layout import LaneStop, MixtureLayout
    from resumable.state.metrics import Tally


class Cursor(Record):
    """A stream's position. `None` in its place always means the stream's start.

    The methods here are right for a stream that passes on the rows of one other. They find the inner cursor among
    the fields, so such a stream's cursor only declares those.
    """

    check: Any = None  # a field of those whose stream buffers rows: see `streams.rows.checks`

    @classmethod
    def expect(cls, cursor: Record | None) -> Self | None:
        """Return the cursor, after checking that it is None or of this class."""
        if cursor is None or isinstance(cursor, cls):
            return cursor
        raise damaged(f"a {type(cursor).__name__} stands where a {cls.__name__} belongs")

    @classmethod
    def find(cls, cursor: "Cursor | None") -> Self | None:
        """Return the first cursor of this class, searching inward from `cursor` until the tree branches."""
        while cursor is not None and not isinstance(cursor, cls):
            cursor = cursor.inner
        return cursor

    @property
    def inner(self) -> "Cursor | None":
        """The cursor of the one stream that this one reads from."""
        name = self._inner_field()
        return getattr(self, name) if name else None

    @property
    def has_members(self) -> bool:
        """Whether it is a mixture's, or that of a stream which passes on a mixture's rows."""
        return False

    @property
    def counts_source_rows(self) -> bool:
        """Whether each row of its stream is the next row of one source."""
        return False

    @property
    def rows_before(self) -> int:
        """How many rows the lane has taken, since the last change, from the one source beneath this cursor."""
        inner = self.inner
        return inner.rows_before if inner else 0

    def fraction(self) -> float:
        """Estimate the consumed fraction of the lane's share. It is used for progress, and never affects the order."""
        inner = self.inner
        return inner.fraction() if inner else 0.0

    def repetition(self) -> int:
        """Return the current part of the outermost sequence, or 0 if there is none."""
        inner = self.inner
        return inner.repetition() if inner else 0

    def endless_parts(self) -> tuple[int, ...]:
        """Return the current repetition of each endless sequence, from the outermost inward."""
        inner = self.inner
        return inner.endless_parts() if inner else ()

    def children(self) -> list["Cursor"]:
        inner = self.inner
        return [inner] if inner else []

    def walk(self) -> Iterator["Cursor"]:
        """Yield this cursor, and every one inside it."""
        yield self
        for child in self.children():
            yield from child.walk()

    def rewound(self) -> tuple["Cursor", int]:
        """Return the cursor at the start of everything that is buffered, and the number of rows yielded since then.

        A change goes back there when a file that was open has been removed.
        """
        name = self._inner_field()
        if not name:
            return self, 0
        inner, rows = rewind(getattr(self, name))
        return self.replace(**{name: inner}), rows

    def stops(self, key: str, mixtures: Mapping[str, "MixtureLayout"]) -> dict[str, "LaneStop"]:
        """Return a `LaneStop` for each source and mixture beneath this cursor that has begun, by its key.

        Only the streams above the sources are asked. `mixtures` are the layout's.
        """
        inner = self.inner
        return inner.stops(key, mixtures) if inner else {}

    def without_stages(self, in_pieces: bool) -> tuple["Cursor | None", int | None]:
        """Return the cursor beneath one group of stages, and how many of its next rows those have used.

        The count is None where it is unknown. `in_pieces` says that the stages may run inside each piece.
        """
        return self, 0

    def exhausted_sources(self) -> tuple[str, ...]:
        """Return the keys of the sources that could end the epoch, and whose share this lane has exhausted."""
        inner = self.inner
        return inner.exhausted_sources() if inner else ()

    def saved_buffers(self) -> list["SavedRows | None"]:
        """Return one entry for each shuffle buffer: its rows, if they were saved."""
        return [saved for child in self.children() for saved in child.saved_buffers()]

    def tally(self, tally: "Tally") -> None:
        """Add what this cursor knows to a `state.metrics.Tally`. It is called for each cursor of a lane."""

    def _inner_field(self) -> str | None:
        for name, value in vars(self).items():
            if isinstance(value, Cursor):
                return name
        return None


def rewind(cursor: Cursor | None) -> tuple[Cursor | None, int]:
    return cursor.rewound() if cursor else (None, 0)


class SavedRows:
    """A window's rows as bytes, for `snapshot="rows"`, and a link to the next window's.

    A later stage keeps the cursor from its block's start. The links bring along the windows that the block
    has reached since.
    """

    def __init__(self) -> None:
        self.rows: bytes | None = None
        self.checksum = 0
        self.expected = False  # whether the state that it was read from refers to any rows
        self.later: SavedRows | None = None

    def keep(self, rows: bytes) -> None:
        self.rows = rows
        self.checksum = zlib.crc32(rows)

    def next(self) -> "SavedRows":
        self.later = self.later or SavedRows()
        return self.later
