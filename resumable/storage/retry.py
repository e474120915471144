"""Decides which failures are transient, and how long they are retried."""

import email.utils
import random
import socket
import ssl
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import urlsplit

import tenacity

from resumable.support import diagnostics
from resumable.support.failures import scrubbed

Result = TypeVar("Result")

RETRY_TIMEOUT = 600.0
QUICK_TIMEOUT = 8.0  # for a host that has never answered, whose name is more likely wrong than its service down
REFUSAL_TIMEOUT = 10.0  # for a 401 or 403 from a host that has answered before, as a CDN may send briefly
FIRST_PAUSE = 0.1  # seconds; it doubles
LONGEST_PAUSE = 30.0

# By name, so that no client library has to be imported. A base class covers its subclasses.
_CANNOT_CONNECT = {
    *("ClientConnectorError", "ConnectionTimeoutError"),  # aiohttp
    *("ConnectError", "ConnectTimeout"),  # httpx, httpcore and requests
    *("NewConnectionError", "ConnectTimeoutError", "EndpointConnectionError"),  # urllib3 and botocore
}
_CONNECTION_LOST = {
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("NetworkError", "TimeoutException", "RemoteProtocolError"),  # httpx and httpcore
    *("ConnectionError", "Timeout", "ChunkedEncodingError"),  # built in, and requests
    *("TimeoutError", "ProtocolError", "IncompleteRead"),  # built in, urllib3 and http.client
    *("HTTPClientError", "IncompleteReadError"),  # botocore
}
_TIMED_OUT = {"TimeoutError", "Timeout", "TimeoutException", "ReadTimeoutError"}
_NETWORK_MODULES = tuple(
    f"{name}."
    for name in (
        *("socket", "ssl", "http", "urllib", "urllib3", "requests", "httpx", "httpcore", "aiohttp", "asyncio.streams"),
        *("fsspec", "botocore", "huggingface_hub", "resumable.storage.stores", "resumable.sources.chunked"),
    )
)
_GAVE_UP = "resumable gave up"
_answered: set[str] = set()  # hosts; a forked worker inherits them
_served: set[str] = set()  # the hosts that have also granted access


class Stopped(BaseException):
    """Ends a thread whose lane has closed."""


def _causes(error: Any) -> Iterator[Any]:
    """Yield the error and its causes.

    Libraries keep a cause in `__cause__`, in `reason`, or in an attribute of their own.
    """
    seen = set()
    while isinstance(error, BaseException) and id(error) not in seen:
        seen.add(id(error))
        yield error
        first = error.args[0] if error.args else None
        error = error.__cause__ or getattr(error, "reason", None) or getattr(error, "last_exception", None) or first


def _response(error: Any) -> tuple[int, Any] | None:
    """Return the status and headers of an HTTP error."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        metadata = response.get("ResponseMetadata", {})
        status = metadata.get("HTTPStatusCode")
        headers = metadata.get("HTTPHeaders")
    elif type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs
        status = 403
        headers = None
    elif hasattr(response, "status_code"):
        status = response.status_code  # type: ignore[union-attr]
        headers = response.headers  # type: ignore[union-attr]
    else:
        code = getattr(error, "code", None) if "http" in type(error).__name__.lower() else None  # gcsfs
        status = getattr(error, "status", code)
        headers = getattr(error, "headers", None)
    return (status, headers or {}) if isinstance(status, int) and 300 <= status < 600 else None


def status_of(error: BaseException) -> int | None:
    return next((response[0] for response in map(_response, _causes(error)) if response), None)


def is_refusal(error: BaseException) -> bool:
    return status_of(error) in (401, 403)


def host_of(url: str) -> str:
    return url and urlsplit(url.rpartition("::")[2]).netloc.rpartition("@")[2]


def has_answered(url: str) -> bool:
    return host_of(url) in _answered


def _is_a(error: BaseException, names: set[str]) -> bool:
    return any(kind.__name__ in names for cause in _causes(error) for kind in type(cause).__mro__)


def _cannot_connect(error: BaseException) -> bool:
    refused = any(isinstance(cause, ConnectionRefusedError | socket.gaierror) for cause in _causes(error))
    return refused or _is_a(error, _CANNOT_CONNECT)


def is_transient(error: BaseException) -> bool:
    """Whether the network or an overloaded store is behind an error, and not the data or the request."""
    if status := status_of(error):
        return status in (408, 429) or (status >= 500 and status != 501)
    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in _causes(error)):
        return False
    if _is_a(error, {"OfflineModeIsEnabled"}) or _is_own_timeout(error):
        return False
    return _cannot_connect(error) or _is_a(error, _CONNECTION_LOST)


def _is_own_timeout(error: BaseException) -> bool:
    """Whether it is a plain TimeoutError that passed through no network code, as from a user's own time limit."""
    causes = list(_causes(error))
    if not error.__traceback__ or not any(type(cause) is TimeoutError for cause in causes):
        return False
    frames = (frame for cause in causes for frame, _ in traceback.walk_tb(cause.__traceback__))
    modules = {frame.f_globals.get("__name__", "") for frame in frames}
    return not any(f"{module}.".startswith(_NETWORK_MODULES) for module in modules)


def _retry_after(error: BaseException) -> float:
    headers: Any = next((response[1] for response in map(_response, _causes(error)) if response), {})
    text = str(headers.get("Retry-After") or headers.get("retry-after") or "0")
    with suppress(ValueError):
        return float(text) if text[0].isdigit() else email.utils.parsedate_to_datetime(text).timestamp() - time.time()
    return 0.0


class AccessRefusedError(PermissionError):
    status = 403


def _of_store(error: Exception, url: str) -> Exception:
    """Return the error to show for a store's failure. The client may have reported denied access as a missing file."""
    notes = getattr(error, "__notes__", [])
    status = status_of(error)
    if is_refusal(error) and not isinstance(error, AccessRefusedError):
        error = AccessRefusedError(
            f"The store answered {status} for {url}. Check the credentials, and whether a signed URL has expired."
        )
        error.__notes__ = notes
        error.__suppress_context__ = True
    elif status == 404 and not isinstance(error, FileNotFoundError):
        error = FileNotFoundError(f"The store has no {url}.")
        error.__suppress_context__ = True
    was_transient = is_transient(error)
    shown = scrubbed(error)
    if was_transient and not is_transient(shown):  # it must not pass for a bad row
        shown = ConnectionError(*shown.args)
        shown.__notes__ = notes
        shown.__suppress_context__ = True
    return shown


class Retrier:
    """One lane's retries. Any thread may use it, and `stop` ends their waits.

    Args:
        timeout: Seconds for which a transient failure is retried.
        logs: Whether to log an outage as it begins. Its warning has to wait for the lane's next batch.
    """

    def __init__(self, timeout: float = RETRY_TIMEOUT, logs: bool = False) -> None:
        self.timeout = timeout
        self._logs = logs
        self.refusal_timeout = min(timeout, REFUSAL_TIMEOUT)
        self.stopped = threading.Event()
        self._awaited: set[str] = set()
        self._pending_warnings: list[str] = []
        self._jitter = random.Random()  # not the global one, and different on each rank

    def __reduce__(self) -> tuple[Any, ...]:
        return Retrier, (self.timeout, self._logs)

    def another(self) -> "Retrier":
        """Return a retrier with the same settings that can be stopped separately."""
        return Retrier(self.timeout, self._logs)

    def stop(self) -> None:
        self.stopped.set()

    def warn(self) -> None:
        """Emit the pending warnings about outages. Call it on the lane's thread, where warnings are collected."""
        while self._pending_warnings:
            diagnostics.warn(self._pending_warnings.pop())

    def call(
        self, work: Callable[[], Result], url: str = "", attempts: Callable[[BaseException], int] | None = None
    ) -> Result:
        """Run `work`, and retry it after transient failures.

        `url` is what it reads, if that is known. `attempts` says how often to try after any other failure.
        """
        host = host_of(url)
        began = time.monotonic()
        try:
            result = work()
        except Exception as first:
            try:
                result = self._call_again(work, first, host, attempts, began)
            except Exception as error:
                raise _of_store(error, url) if url else error  # noqa: B904 (the first failure would show its URL)
        if host:
            _answered.add(host)
            _served.add(host)
        return result

    def _call_again(
        self,
        work: Callable[[], Result],
        first: Exception,
        host: str,
        attempts: Callable[[BaseException], int] | None,
        began: float,
    ) -> Result:
        failed = [first]

        def attempt() -> Result:
            if failed:
                raise failed.pop()
            return work()

        def limit(error: BaseException) -> float:
            if not _cannot_connect(error) and not _is_a(error, _TIMED_OUT):
                _answered.add(host)
            if is_refusal(error):
                return self.refusal_timeout
            known = host in _answered if host else not _cannot_connect(error)
            return self.timeout if known else min(self.timeout, QUICK_TIMEOUT)

        def goes_on(state: Any) -> bool:
            error = state.outcome.exception()
            if not isinstance(error, Exception) or any(_GAVE_UP in note for note in getattr(error, "__notes__", ())):
                return False
            if not is_transient(error) and not (is_refusal(error) and host in _served and self.refusal_timeout):
                return attempts is not None and state.attempt_number < attempts(error)
            is_unknown = bool(host) and limit(error) < self.timeout and not is_refusal(error)
            seconds = time.monotonic() - began if is_unknown else state.seconds_since_start
            if seconds < limit(error):
                self._note_outage(host, error)
                return True
            why = "retry_timeout" if limit(error) == self.timeout else "the host has never answered"
            why = "it went on refusing" if is_refusal(error) else why
            error.add_note(f"{_GAVE_UP} after {seconds:.0f} s ({why}). Check the store, and resume.")
            return False

        def pause(state: Any) -> float:
            error = state.outcome.exception()
            longest = min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(state.attempt_number - 1, 20), limit(error) / 8)
            seconds = max(0.0, _retry_after(error)) + longest * self._jitter.uniform(0.5, 1)
            return max(0.0, min(seconds, limit(error) - state.seconds_since_start))

        return tenacity.Retrying(retry=goes_on, wait=pause, sleep=self._sleep)(attempt)

    def _note_outage(self, host: str, error: Exception) -> None:
        if host not in self._awaited:
            self._awaited.add(host)
            what = f"the store at {host}" if host else "a network call of the source"
            self._pending_warnings.append(
                f"Waiting for {what}, which is failing. It is retried for up to {self.timeout:g} s each time "
                "(retry_timeout), and no row is lost."
            )
            if self._logs:
                diagnostics.log(f"Retrying {what} after {status_of(error) or type(error).__name__}.")

    def _sleep(self, seconds: float) -> None:
        if self.stopped.wait(seconds):
            raise Stopped


class SingleAttempt(Retrier):
    """Never retries. It is for work that its caller retries as a whole."""

    def call(
        self, work: Callable[[], Result], url: str = "", attempts: Callable[[BaseException], int] | None = None
    ) -> Result:
        return work()
