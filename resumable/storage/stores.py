"""Asking a store for a file's size and for ranges of it. Each answer names the file's version."""

import asyncio
import concurrent.futures
import os
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import fsspec
import fsspec.asyn

from resumable.storage.retry import Retrier, Stopped

LONGEST_FIRST_WAIT = 15.0  # seconds for one request; it doubles with each stall

_FIRST_PROCESS = os.getpid()
# fsspec drops its instances in a forked child. Collecting one there takes its sockets off the epoll set that the
# child shares with its parent, whose next request on them then stalls.
_file_systems: set[Any] = set()
# What stores call a file's version in their listings, from the most telling.
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "last_modified", "mtime", "created")


class Answer(NamedTuple):
    data: bytes
    version: str | None  # None where the store does not say


@cache
def restart_fsspec(pid: int) -> None:
    """A forked worker lacks the thread of fsspec's event loop, and older versions would wait for it forever."""
    if pid != _FIRST_PROCESS and not (fsspec.asyn.iothread[0] and fsspec.asyn.iothread[0].is_alive()):
        fsspec.asyn.reset_lock()


def file_system(url: str, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    restart_fsspec(os.getpid())
    system, path = fsspec.core.url_to_fs(url, **options or {})
    if system.async_impl:
        _file_systems.add(system)
    return system, path


class StoredFile:
    """A file in any store that fsspec knows. Its answers name no version, so it asks for that after each."""

    def __init__(self, system: Any, path: str, retrier: Retrier) -> None:
        self._system, self._path, self._retrier = system, path, retrier
        self._wait = min(LONGEST_FIRST_WAIT, max(1.0, retrier.timeout / 8))

    def describe(self) -> tuple[int | None, str | None]:
        """Its size and version as they are now."""
        self._system.invalidate_cache(self._path)
        info = self._call("info")
        return info.get("size"), _version_in(info)

    def read(self, start: int, stop: int) -> Answer:
        return Answer(self._call("cat_file", start=start, end=stop), self.describe()[1])

    def _call(self, method: str, **arguments: Any) -> Any:
        if not self._system.async_impl:
            return getattr(self._system, method)(self._path, **arguments)
        return self._run(getattr(self._system, f"_{method}")(self._path, **arguments))

    def _run(self, work: Any) -> Any:
        """On fsspec's event loop, where a stall or a closed lane can end it."""
        future = asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, self._wait), self._system.loop)
        while not concurrent.futures.wait([future], 0.05).done:
            if self._retrier.stopped.is_set():
                future.cancel()
                raise Stopped
        if isinstance(future.exception(), TimeoutError):
            self._wait = min(2 * self._wait, max(self._wait, self._retrier.timeout))
        return future.result()


def _version_in(fields: Mapping[str, Any]) -> str | None:
    return next((str(fields[name]).removeprefix("W/").strip('"') for name in _VERSION_FIELDS if fields.get(name)), None)


def _range_headers(start: int, stop: int) -> dict[str, str]:
    # A server that compresses would count the range in compressed bytes.
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


class _HttpFile(StoredFile):
    def read(self, start: int, stop: int) -> Answer:
        return self._run(self._get(start, stop))

    async def _get(self, start: int, stop: int) -> Answer:
        system = self._system
        options = {**system.kwargs, "headers": {**system.kwargs.get("headers", {}), **_range_headers(start, stop)}}
        async with (await system.set_session()).get(system.encode_url(self._path), **options) as response:
            if response.status == 416:  # it has become shorter
                return Answer(b"", None)
            system._raise_not_found_for_status(response, self._path)
            return Answer(await response.read(), _version_in(response.headers))


class _S3File(StoredFile):
    def describe(self) -> tuple[int | None, str | None]:
        info = self._call("info", refresh=True)
        return info.get("size"), _version_in(info)

    def read(self, start: int, stop: int) -> Answer:
        return self._run(self._get(start, stop))

    async def _get(self, start: int, stop: int) -> Answer:
        bucket, key, version = self._system.split_path(self._path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}", **self._system.req_kw}
        response = await self._system._call_s3("get_object", **request, **({"VersionId": version} if version else {}))
        try:
            return Answer(await response["Body"].read(), _version_in(response))
        finally:
            response["Body"].close()


class _HubFile(StoredFile):
    """The Hub's own files read 5 MiB ahead, and its listings name another version than its downloads do."""

    def describe(self) -> tuple[int | None, str | None]:
        return self._system.info(self._path).get("size"), None

    def read(self, start: int, stop: int) -> Answer:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        headers = {**build_hf_headers(token=self._system.token), **_range_headers(start, stop)}
        url, timeout = self._system.url(self._path), constants.HF_HUB_DOWNLOAD_TIMEOUT
        response = get_session().get(url, headers=headers, timeout=timeout)
        hf_raise_for_status(response)
        return Answer(response.content, _version_in(response.headers))


_BY_CLASS = {"HTTPFileSystem": _HttpFile, "S3FileSystem": _S3File, "HfFileSystem": _HubFile}


def stored_file(url: str, options: Mapping[str, Any] | None, retrier: Retrier) -> StoredFile:
    system, path = file_system(url, options)
    return _BY_CLASS.get(type(system).__name__, StoredFile)(system, path, retrier)
