"""One source of a mixture, within one lane."""

from typing import NamedTuple

from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor, MemberCursor, MixtureCursor, require
from resumable.streams import checks
from resumable.streams.base import Context, Plan, Stream
from resumable.streams.columns import measured
from resumable.streams.rows import NO_ROWS, Rows

MEASURED_AT_ONCE = 64  # part of the state format
MOST_SKIPPED = 4096


class Pass(NamedTuple):
    plan: Plan
    context: Context

    def open(self, cursor: Cursor) -> Stream:
        return self.plan.open(self.context, cursor)


class Member:
    """It is `exhausted` once its first pass has run out, and `empty` once it can give nothing more."""

    def __init__(self, first: Pass, repeats: Pass | None, at: MemberCursor) -> None:
        require(at.skip <= MOST_SKIPPED, "the rows that a mixture has used")
        self._first, self._repeats = first, repeats
        self.picks, self.rows, self.exhausted = at.picks, at.rows, at.exhausted
        self.empty = at.exhausted and not repeats
        self._start, self._skip = at.at, at.skip  # its position, while that is not the stream's own
        self._reopen()

    def take(self, count: int, bad_rows: list[BadRow]) -> tuple[Rows, int | None]:
        """The rows, and after how many of them the first pass ran out, if that happened now."""
        self.picks += count
        self._taken, self._ran_out = 0, False
        if self.empty or not count:
            return NO_ROWS, None
        self._catch_up()
        if not self._repeats:
            self._start = self._stream.cursor()
        rows, ran_out = self._stream.take(count, bad_rows), None
        if len(rows) < count and not self.exhausted:
            ran_out = len(rows)
            if self._run_out():
                rows = Rows.join([rows, self._stream.take(count - len(rows), bad_rows)])
        self.empty = len(rows) < count
        self.rows += len(rows)
        self._taken, self._ran_out = len(rows), ran_out is not None
        return rows, ran_out

    def keep_only(self, rows: int, ran_out: bool) -> None:
        """The mixture ended within the last `take`. An extension or a change must find the other rows again."""
        unused = max(0, self._taken - rows)
        self.rows -= unused
        if self._repeats or ran_out or not (unused or self._ran_out):
            return
        self.exhausted = self.empty = False
        self._skip, self._ahead = min(rows, self._taken), True
        # A change needs the stream to stand there, and cannot divide a count of rows among an inner mixture's sources.
        if self._first.context.services.opened is not None or isinstance(self._start, MixtureCursor):
            self._reopen()
            self._catch_up()

    def cursor(self, by_value: bool) -> MemberCursor:
        at = self._start if self._skip or self._ahead else self._stream.cursor(by_value)
        return MemberCursor(self.picks, self.rows, at, self.exhausted, None, self._skip)

    def _reopen(self) -> None:
        current = self._repeats if self._repeats and self.exhausted else self._first
        self._stream, self._ahead, self._taken, self._ran_out = current.open(self._start), False, 0, False
        if self._skip:
            current.context.services.restores.append(self._catch_up)

    def _catch_up(self) -> None:
        if self._skip:
            self._stream.take(self._skip, [])
            self._skip = 0

    def _run_out(self) -> bool:
        """Returns whether it starts again."""
        self.exhausted = True
        if self._repeats:
            self._stream = self._repeats.open(None)
        return self._repeats is not None


class TokenMember(Member):
    """Reads a block ahead, to know each row's length before it is picked."""

    def __init__(self, first: Pass, repeats: Pass | None, at: MemberCursor, column: str) -> None:
        self.tokens, self._column, self._kept = at.tokens or 0, column, at.kept
        self._block, self._lengths = NO_ROWS, list[int]()
        self._picked: list[Rows] = []
        self._handed = 0  # rows of the block that `picked` has returned
        super().__init__(first, repeats, at)

    def pick(self, bad_rows: list[BadRow]) -> bool:
        """Pick the next row. Returns False if there is none in this pass."""
        self._catch_up()
        if self._skip >= len(self._lengths):
            self._picked.append(self._block[self._handed :])
            self._start, self._skip = self._stream.cursor(), 0
            self._load(bad_rows)
            if not self._lengths:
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

    def cursor(self, by_value: bool) -> MemberCursor:
        if self._skip and self._skip != len(self._lengths):
            return MemberCursor(0, self.rows, self._start, self.exhausted, self.tokens, self._skip, self._kept)
        return MemberCursor(0, self.rows, self._stream.cursor(), self.exhausted, self.tokens)

    def _catch_up(self) -> None:
        if self._skip and not self._lengths:
            kept = self._kept
            self._load([])  # its bad rows were reported when it was first read
            if kept != self._kept:
                checks.warn_of_other_rows()
            self._handed = self._skip = min(self._skip, len(self._lengths))

    def _load(self, bad_rows: list[BadRow]) -> None:
        context = self._first.context
        key = (context.seed, *context.key("measure", self.rows - self._skip))
        self._block, self._lengths = measured(self._stream.take(MEASURED_AT_ONCE, bad_rows), self._column, context, key)
        self._handed, self._kept = 0, checks.check_of(self._block.origins, {}).kept
