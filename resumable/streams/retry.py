"""Which failures pass, and how long we keep trying."""

from collections.abc import Callable
from typing import TypeVar

import tenacity

Result = TypeVar("Result")

ATTEMPTS = 8
FIRST_PAUSE = 0.1  # seconds; it doubles, so the pauses add up to about 13 s

_NETWORK_LIBRARIES = ("aiohttp", "botocore", "http", "httpcore", "httpx", "requests", "urllib", "urllib3")


def is_transient(error: BaseException | None) -> bool:
    """Whether the network, and not the data, is behind an error or its causes."""
    while error is not None:
        response = getattr(error, "response", None)
        statuses = (getattr(error, "status", None), getattr(response, "status_code", None))
        if status := next((each for each in statuses if isinstance(each, int)), None):
            return status >= 500 or status in (408, 429)
        library = type(error).__module__.partition(".")[0].removesuffix("2")
        if isinstance(error, ConnectionError | TimeoutError) or library in _NETWORK_LIBRARIES:
            return True
        error = error.__cause__
    return False


def retrying(work: Callable[[], Result], worth_it: Callable[[BaseException], bool] = is_transient) -> Result:
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(worth_it),
        wait=tenacity.wait_exponential(FIRST_PAUSE),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        reraise=True,
    )(work)
