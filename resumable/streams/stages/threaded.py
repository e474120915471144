"""A `map` whose function blocks, run on threads. It keeps the inner cursor of each row, so it replays nothing."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from resumable.errors import ResumableError
from resumable.order.steps import BadRow
from resumable.state.cursors import Cursor
from resumable.streams.base import PassingOn, Stream, Traits
from resumable.streams.context import Context
from resumable.streams.profile import name_of_function
from resumable.streams.rows.columns import decoded_rows
from resumable.streams.rows.views import NO_ROWS, Rows, detached
from resumable.streams.stages.rowwise import RowCursor, each_decoded, require_row

ROWS_A_THREAD = 2  # rows in progress at once


@dataclass
class Threaded(PassingOn, is_stateless=True):
    function: Callable[[Any], Any]
    threads: int
    number: int  # as in `RowByRow`

    @property
    def traits(self) -> Traits:
        return super().traits._replace(loads_late=True)

    def outline(self) -> list[Any]:
        return ["map"]

    def open(self, context: Context, cursor: Cursor | None) -> Stream:
        return _ThreadedStream(self, context, RowCursor.expect(cursor) or RowCursor())


class _Call(NamedTuple):
    """One input row whose call is under way. No `row` means the input's end, and no `result` a row that was skipped."""

    row: Rows
    result: Future[Any] | None
    after: RowCursor
    bad_rows: list[BadRow]
    error: Exception | None = None  # of the inner stream, which is raised when this row is due


class _ThreadedStream(Stream):
    def __init__(self, plan: Threaded, context: Context, at: RowCursor) -> None:
        self._plan = plan
        self._context = context
        self._name = name_of_function(plan.function)
        self._at = at
        self._seen = at.seen
        self._calls: deque[_Call] = deque()
        self.inner = plan.inner.open(context, at.at)

    def take(self, count: int, bad_rows: list[BadRow]) -> Rows:
        services = self._context.services
        taken: list[Rows] = []
        while len(taken) < count:
            self._start_calls()
            call = self._calls.popleft()
            bad_rows += call.bad_rows
            if call.error:
                raise call.error
            self._at = call.after
            if not len(call.row):
                break
            try:
                with services.profile.of(self._name):
                    taken += [decoded_rows([self._result(call.result, call.row)], call.row)] if call.result else []
            except Exception as error:
                services.bad_rows.skip(call.row, error, bad_rows)
        return Rows.join(taken)

    def cursor(self, by_value: bool = False) -> Cursor:
        return self._at if self._calls else RowCursor(self._seen, self.inner.cursor(by_value))

    def _result(self, result: Future[Any], row: Rows) -> Any:
        services = self._context.services
        if not result.done() and wait([result], services.timeout).not_done:
            raise ResumableError(
                f"Waited {services.timeout:g} s for {self._name} on {row.place(services.names)}. The call is stuck, or "
                "is slow enough to need a larger timeout= on the loader."
            )
        return result.result()

    def _start_calls(self) -> None:
        calls = self._calls
        while len(calls) < ROWS_A_THREAD * self._plan.threads and not (calls and not len(calls[-1].row)):
            bad_rows: list[BadRow] = []
            try:
                calls.append(self._start_call(bad_rows))
            except Exception as error:
                calls.append(_Call(NO_ROWS, None, self._at, bad_rows, error))

    def _start_call(self, bad_rows: list[BadRow]) -> _Call:
        context = self._context
        row = self.inner.take(1, bad_rows)
        key = (context.seed, *context.key("row", self._plan.number, "decode", self._seen))
        results = [
            self._threads().submit(partial(self._call, value))
            for _, value in each_decoded(row, context, lambda _: key, bad_rows)
        ]
        self._seen += len(row)
        return _Call(row, results[0] if results else None, RowCursor(self._seen, self.inner.cursor()), bad_rows)

    def _call(self, row: Any) -> Any:
        return detached(require_row(self._context.services.retrier.call(partial(self._plan.function, row)), self._name))

    def _threads(self) -> "_Threads":
        make = partial(_Threads, self._plan.threads)
        return self._context.services.resources.shared(id(self._plan), make, _Threads.stop)


class _Threads:
    """Daemon threads. Python joins those of a `ThreadPoolExecutor` at exit, so a stuck call would keep a job alive."""

    def __init__(self, count: int) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._stopped = False
        for _ in range(count):
            threading.Thread(target=self._run, name="resumable-map", daemon=True).start()

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        result: Future[Any] = Future()
        self._calls.put((call, result))
        return result

    def stop(self) -> None:
        self._stopped = True
        self._calls.put(None)

    def _run(self) -> None:
        while (work := self._calls.get()) and not self._stopped:
            call, result = work
            try:
                result.set_result(call())
            except BaseException as error:
                result.set_exception(error)
        self._calls.put(None)  # for the next thread
