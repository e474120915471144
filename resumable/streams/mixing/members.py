"""One source of a mixture, within one lane."""

from dataclasses import dataclass
from typing import NamedTuple

from resumable.cursors import Cursor, rewind
from resumable.errors import require
from resumable.order.steps import BadRow
from resumable.streams.base import Plan, Reach, Stream, restored
from resumable.streams.context import Context
from resumable.streams.mixing.sequence import repetition_at
from resumable.streams.rows import checks
from resumable.streams.rows.columns import measured
from resumable.streams.rows.views import NO_ROWS, Rows

MEASURED_AT_ONCE = 64  # part of the state format
MOST_SKIPPED = 4096


class Pass(NamedTuple):
    """A member's first pass, or all its repeats."""

    plan: Plan
    context: Context


@dataclass
class MemberCursor(Cursor, tag="member", writes_tag=False):
    picks: int = 0
    rows: int = 0
    at: Cursor | None = None
    exhausted: bool = False  # if the member repeats, `at` is then the cursor of its repeats
    tokens: int | None = None  # None unless the mixture counts them
    skip: int = 0  # rows given past `at`
    kept: int = 0  # a digest of which rows follow `at`, where the mixture counts tokens
    short: int = 0  # how many those are, if they do not fill a block; an inner mixture may give more of them later
    idle_since: int | None = None  # the repetition from which on all its rows have been empty

    def rewound(self) -> tuple[Cursor, int]:
        at, rows = rewind(self.at)
        return self.replace(at=at, skip=0), rows + self.skip


class Member(Stream):
    """It is `exhausted` once its first pass has run out, and `empty` once it can give nothing more."""

    def __init__(self, first: Pass, repeats: Pass | None, at: MemberCursor) -> None:
        require(at.skip <= MOST_SKIPPED, "the rows that a mixture has used")
        self._first, self._repeats = first, repeats
        self.picks, self.rows, self.exhausted = at.picks, at.rows, at.exhausted
        self.empty = at.exhausted and not repeats
        self._start, self._skip = at.at, at.skip  # its position, while that is not the stream's own
        self._finished: list[Stream] = []
        self._is_overdrawn = False  # whether the stream stands past that position
        self._taken, self._ran_out = 0, False  # in the last `draw`
        self.inner = self._open(at.at)

    def children(self) -> list[Stream]:
        return [*self._finished, self.inner]

    def restore(self) -> None:
        if self._skip:
            self.inner.take(self._skip, [])
            self._skip = 0

    def draw(self, count: int, bad_rows: list[BadRow]) -> tuple[Rows, int | None]:
        """The rows, and after how many of them the first pass ran out, if that happened now."""
        self.picks += count
        self._taken, self._ran_out = 0, False
        if self.empty or not count:
            return NO_ROWS, None
        if not self._repeats:
            self._start = self.inner.cursor()
        rows, ran_out = self.inner.take(count, bad_rows), None
        if len(rows) < count and not self.exhausted:
            ran_out = len(rows)
            if self._run_out():
                rows = Rows.join([rows, self.inner.take(count - len(rows), bad_rows)])
        self.empty = len(rows) < count
        self.rows += len(rows)
        self._taken, self._ran_out = len(rows), ran_out is not None
        return rows, ran_out

    def keep_only(self, rows: int, ran_out: bool) -> None:
        """The mixture ended within the last `draw`. Whoever reads on from here must find the other rows again."""
        unused = max(0, self._taken - rows)
        self.rows -= unused
        if self._repeats or ran_out or not (unused or self._ran_out):
            return
        self.exhausted = self.empty = False
        self._skip, self._is_overdrawn = min(rows, self._taken), True
        if self._start and self._start.has_members:  # a count of rows cannot be divided among those
            self._go_back()

    def cursor(self, by_value: bool = False) -> MemberCursor:
        at = self._start if self._skip or self._is_overdrawn else self.inner.cursor(by_value)
        return MemberCursor(self.picks, self.rows, at, self.exhausted, None, self._skip)

    def report(self, reach: Reach) -> None:
        if self._is_overdrawn:
            self._go_back()
        super().report(reach)
        if self.exhausted:
            reach.exhausted.add(self._first.context.reading.address)

    def _open(self, cursor: Cursor | None) -> Stream:
        plan, context = self._repeats if self._repeats and self.exhausted else self._first
        return plan.open(context, cursor)

    def _reopen(self, cursor: Cursor | None) -> None:
        if self._first.context.services.purpose == "survey":
            self._finished.append(self.inner)
        self.inner = restored(self._open(cursor))

    def _go_back(self) -> None:
        """Make the stream stand after the last row that was kept."""
        self._reopen(self._start)
        self._is_overdrawn = False
        self.restore()

    def _run_out(self) -> bool:
        """Returns whether it starts again."""
        self.exhausted = True
        if self._repeats:
            self._reopen(None)
        return self._repeats is not None


class TokenMember(Member):
    """Reads a block ahead, to know each row's length before it is picked."""

    def __init__(self, first: Pass, repeats: Pass | None, at: MemberCursor, column: str) -> None:
        super().__init__(first, repeats, at)
        self.tokens, self._column, self._kept = at.tokens or 0, column, 0
        self._saved, self._idle_since = at, at.idle_since
        self._block, self._lengths = NO_ROWS, list[int]()
        self._picked: list[Rows] = []
        self._handed = 0  # rows of the block that `picked` has returned

    def restore(self) -> None:
        if self._skip:
            self._load([])  # its bad rows were reported when it was first read
            if self._saved.kept != _digest(self._block[: self._saved.short or None]):
                checks.warn_of_other_rows()
            self._handed = self._skip = min(self._skip, len(self._lengths))

    def pick(self, bad_rows: list[BadRow]) -> bool:
        """Pick the next row. Returns False if there is none in this pass."""
        if self._skip >= len(self._lengths):
            self._picked.append(self._block[self._handed :])
            self._start, self._skip = self.inner.cursor(), 0
            self._load(bad_rows)
            if not self._lengths or self._has_only_empty_rows():
                self._block, self._lengths = NO_ROWS, []
                self._ran_out = not self.exhausted
                self.empty = not (self._ran_out and self._run_out())
                return False
        self.tokens += self._lengths[self._skip]
        self._skip += 1
        self.rows += 1
        return True

    def just_ran_out(self) -> bool:
        ran_out, self._ran_out = self._ran_out, False
        return ran_out

    def picked(self) -> Rows:
        """The rows picked since the last call."""
        picked, self._picked = [*self._picked, self._block[self._handed : self._skip]], []
        self._handed = self._skip
        return Rows.join(picked)

    def cursor(self, by_value: bool = False) -> MemberCursor:
        cursor = MemberCursor(0, self.rows, None, self.exhausted, self.tokens, idle_since=self._idle_since)
        if self._skip and self._skip != len(self._lengths):
            cursor.at, cursor.skip, cursor.kept = self._start, self._skip, self._kept
            cursor.short = len(self._lengths) % MEASURED_AT_ONCE
        else:
            cursor.at = self.inner.cursor()
        return cursor

    def _load(self, bad_rows: list[BadRow]) -> None:
        context = self._first.context
        key = (context.seed, *context.key("measure", self.rows - self._skip))
        self._block, self._lengths = measured(self.inner.take(MEASURED_AT_ONCE, bad_rows), self._column, context, key)
        self._handed, self._kept = 0, _digest(self._block)

    def _has_only_empty_rows(self) -> bool:
        """Whether it has been repeated so often without one token that the mixture would wait for it for ever."""
        if not self.exhausted or any(self._lengths):
            self._idle_since = None
            return False
        repetition = repetition_at(self._start)
        self._idle_since = repetition if self._idle_since is None else self._idle_since
        return repetition - self._idle_since > 2 * self._first.context.lanes


def _digest(rows: Rows) -> int:
    return checks.check_of(rows.origins, {}).kept
