"""One source of a mixture, within one lane."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from resumable.errors import require
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor, rewind
from resumable.streams.base import Plan, Reach, Stream, restored
from resumable.streams.context import Context
from resumable.streams.holding.reader import BlockReader
from resumable.streams.rows import checks
from resumable.streams.rows.checks import Check
from resumable.streams.rows.costs import LEAST_COST, Cost, measured
from resumable.streams.rows.origins import COST, COST_STEPS, LABEL, TRIM, row_mark
from resumable.streams.rows.views import NO_ROWS, Rows

MEASURED_AT_ONCE = 64  # part of the state format
MOST_SKIPPED = 4096


class Pass(NamedTuple):
    """The position in a member's first pass, or in all of its repeats."""

    plan: Plan
    context: Context


@dataclass
class MemberCursor(Cursor, tag="member", writes_tag=False):
    picks: int = 0
    rows: int = 0
    at: Cursor | None = None
    exhausted: bool = False  # if the member repeats, `at` is then the cursor of its repeats
    tokens: int | None = None  # the whole part of its cost so far; None unless the mixture counts costs
    skip: int = 0  # rows yielded past `at`
    kept: int = 0  # if a block of rows past `at` has been measured: a digest of which they are
    through: int = 0  # with `skip`, the number of its source's next row
    first_pass_rows: int = 0  # the source's rows in its first pass, once that is over
    has_left: bool = False  # whether its repeats have run out too
    short: int = 0  # the rows in the block, if they do not fill it; an inner mixture may yield more of them later
    idle_since: int | None = None  # the repetition since which all its rows have been empty
    token_parts: int = 0  # the rest of its cost, in `COST_STEPS`
    last: int = 0  # with `skip`, the `row_mark` of the last row yielded
    check: Check | None = None  # with `kept`, if filters have verdicts on the block

    @property
    def cost(self) -> float:
        return (self.tokens or 0) + self.token_parts / COST_STEPS if self.token_parts else self.tokens or 0

    def rewound(self) -> tuple[Cursor, int]:
        at, rows = rewind(self.at)
        return self.replace(at=at, skip=0, kept=0, through=0, last=0, check=None), rows + self.skip


class _Draw(NamedTuple):
    rows: Rows = NO_ROWS
    ran_out: int | None = None  # after how many of these rows the first pass ended
    repeats_start: Cursor | None = None
    fell_short: bool = False


class Member(Stream):
    """One source of a mixture that counts rows.

    A member is `exhausted` once its first pass has ended, and `empty` once it can yield nothing more. `may_be_cut` says
    that the mixture may end while this member has buffered rows that must not be lost.
    """

    def __init__(self, first: Pass, repeats: Pass | None, at: MemberCursor, may_be_cut: bool = False) -> None:
        self._may_be_cut = may_be_cut
        require(at.skip <= MOST_SKIPPED, "the rows that a mixture has used")
        self._first = first
        self._repeats = repeats
        self.picks = at.picks
        self.rows = at.rows
        self.exhausted = at.exhausted
        self.empty = at.exhausted and (at.has_left or not repeats)
        # The member's position, while that differs from the stream's.
        self._start = at.at
        self._skip = at.skip
        self._through = at.through
        self._first_pass_rows = at.first_pass_rows
        self._finished: list[Stream] = []
        self._is_overdrawn = False  # whether the stream is past that position
        self._drawn = _Draw()
        self.inner = self._open(at.at)

    @property
    def given(self) -> float:
        """The number of rows, or the total cost, that this member has yielded."""
        return self.rows

    @property
    def turns(self) -> float:
        """The amount that this member has yielded, plus the turns that it got after it was exhausted."""
        return self.picks

    def children(self) -> list[Stream]:
        return [*self._finished, self.inner]

    def restore(self) -> None:
        if self._skip:
            self.inner.take(self._skip, [])
            self._skip = 0

    def draw(self, count: int, bad_rows: list[BadRow]) -> tuple[Rows, int | None]:
        """Take the next rows. If the first pass ended among them, also return after how many."""
        self.picks += count
        self._drawn = _Draw()
        if self.empty:
            return NO_ROWS, None
        if self._may_be_cut:
            self._start = self.inner.cursor()
        rows = self.inner.take(count, bad_rows)
        ran_out = None
        repeats_start = None
        if len(rows) < count and not self.exhausted:
            ran_out = len(rows)
            if self._run_out():
                repeats_start = self.inner.cursor()
                rows = Rows.join([rows, self.inner.take(count - len(rows), bad_rows)])
        self.empty = len(rows) < count
        self.rows += len(rows)
        self._drawn = _Draw(rows, ran_out, repeats_start, self.empty)
        return rows, ran_out

    def keep_only(self, picks: int, ends_mixture: bool) -> None:
        """Put back the rows of the last `draw` after its first `picks`, because the mixture ended there."""
        rows, ran_out, repeats_start, fell_short = self._drawn
        kept = min(picks, len(rows))
        self.rows -= len(rows) - kept
        if not self._may_be_cut or ends_mixture or (kept == len(rows) and not fell_short):
            return
        self.empty = False
        self._skip = kept
        self._is_overdrawn = True
        if ran_out is not None and self._repeats and picks > ran_out:
            self._start = repeats_start
            self._skip = kept - ran_out
        elif ran_out is not None:
            self.exhausted = False
            self._first_pass_rows = 0
        self._through = int(rows.origins[kept - 1, LABEL]) + 1 if self._skip else 0
        if self._start and self._start.has_members:  # a count of rows cannot be divided among those
            self._go_back()

    def cursor(self, by_value: bool = False) -> MemberCursor:
        if self._skip or self._is_overdrawn:
            return self._cursor(self._start, skip=self._skip, through=self._through)
        return self._cursor(self.inner.cursor(by_value))

    def report(self, reach: Reach) -> None:
        if self._is_overdrawn:
            self._go_back()
        super().report(reach)
        if self.exhausted:
            reach.exhausted.add(self._first.context.reading.address)

    def _cursor(self, at: Cursor | None, **more: Any) -> MemberCursor:
        has_left = self.empty and self._repeats is not None
        rows = self._first_pass_rows if self._repeats else 0
        return MemberCursor(self.picks, self.rows, at, self.exhausted, first_pass_rows=rows, has_left=has_left, **more)

    def _open(self, cursor: Cursor | None) -> Stream:
        plan, context = self._repeats if self._repeats and self.exhausted else self._first
        return plan.open(self._inner_context(context), cursor)

    def _inner_context(self, context: Context) -> Context:
        return context

    def _reopen(self, cursor: Cursor | None) -> None:
        if self._first.context.services.purpose == "survey":
            self._finished.append(self.inner)
        self.inner = restored(self._open(cursor))

    def _go_back(self) -> None:
        """Move the stream to just after the last row that was kept."""
        self._reopen(self._start)
        self._is_overdrawn = False
        self.restore()

    def _run_out(self) -> bool:
        """Handle the end of the stream. Return whether the member starts again."""
        self.exhausted = True
        if self._repeats:
            last = self.inner.cursor()
            self._first_pass_rows = last.rows_before if last else 0
            self._reopen(None)
        return self._repeats is not None


class MeasuredMember(Member):
    """One source of a mixture that counts costs. It reads a block ahead, to know each row's cost."""

    def __init__(self, first: Pass, repeats: Pass | None, at: MemberCursor, cost: Cost, frees_rests: bool) -> None:
        self._reader = BlockReader(first.context)
        self._check: Check | None = None
        super().__init__(first, repeats, at)
        self._cost = cost
        self._frees_rests = frees_rests
        self._saved = at
        self._given = at.cost
        self._idle_since = at.idle_since
        self._kept = 0
        self._block = NO_ROWS
        self._costs = list[float]()
        self._picked: list[Rows] = []
        self._handed = 0  # rows of the block that `picked` has returned

    @property
    def given(self) -> float:
        return self._given

    turns = given

    @property
    def next_cost(self) -> float | None:
        """The cost of the next row, or None until `look_ahead` has found that row."""
        return self._costs[self._skip] if self._skip < len(self._costs) else None

    def restore(self) -> None:
        if self._saved.kept:
            self._load([])  # its bad rows were reported when it was first read
            if self._saved.kept != _digest(self._block[: self._saved.short or None]):
                checks.found_other_rows(self._first.context)
            self._handed = self._skip = min(self._skip, len(self._costs))

    def look_ahead(self, bad_rows: list[BadRow]) -> bool:
        """Read the next block. Returns whether the first pass has run out just now."""
        self._picked.append(self._block[self._handed :])
        self._start = self.inner.cursor()
        self._skip = 0
        self._load(bad_rows)
        if self._costs and not self._has_only_empty_rows():
            return False
        self._block = NO_ROWS
        self._costs = []
        ran_out = not self.exhausted
        self.empty = not (ran_out and self._run_out())
        return ran_out

    def pick(self) -> float:
        """Pick the next row. Returns its cost."""
        cost = self._costs[self._skip]
        self._given += cost
        self._skip += 1
        self.rows += 1
        return cost

    def picked(self) -> Rows:
        """Return the rows that were picked since the last call."""
        picked = [*self._picked, self._block[self._handed : self._skip]]
        self._picked = []
        self._handed = self._skip
        return Rows.join(picked)

    def cursor(self, by_value: bool = False) -> MemberCursor:
        tokens, parts = divmod(int(self._given * COST_STEPS), COST_STEPS)
        counts = {"tokens": tokens, "token_parts": parts, "idle_since": self._idle_since}
        if self.next_cost is None:
            return self._cursor(self.inner.cursor(), **counts)
        if self._skip:
            origin = self._block.origins[self._skip - 1]
            counts |= {"through": int(origin[LABEL]) + 1, "last": int(row_mark(origin))}
        short = len(self._costs) % MEASURED_AT_ONCE
        return self._cursor(self._start, skip=self._skip, kept=self._kept, short=short, check=self._check, **counts)

    def _inner_context(self, context: Context) -> Context:
        return self._reader.inner_context(context)

    def _load(self, bad_rows: list[BadRow]) -> None:
        context = self._first.context
        key = (context.seed, *context.key("measure", self.rows - self._skip))
        block = self._reader.block_of(self._start, self.inner.take(MEASURED_AT_ONCE, bad_rows))
        rows, self._costs = measured(block.rows, self._cost, context, key)
        # The rest of a document that a packer had begun before a change was counted then, and comes first now.
        for row in np.flatnonzero(rows.origins[:, TRIM]).tolist() if self._frees_rests else ():
            self._costs[row] = 0
        self._block = rows.with_column(COST, np.array(self._costs) * COST_STEPS)
        check = checks.check_of(rows.origins, {}, None, block.verdicts)
        self._handed = 0
        self._kept = check.kept
        self._check = check if check.verdicts else None

    def _has_only_empty_rows(self) -> bool:
        """Whether the member has repeated so often at no cost that the mixture would wait forever."""
        if not self.exhausted or max(self._costs) > LEAST_COST:
            self._idle_since = None
            return False
        repetition = self._start.repetition() if self._start else 0
        self._idle_since = repetition if self._idle_since is None else self._idle_since
        return repetition - self._idle_since > 2 * self._first.context.lanes


def _digest(rows: Rows) -> int:
    return checks.check_of(rows.origins, {}).kept
