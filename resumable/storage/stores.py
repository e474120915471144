"""Asking a store for a file's size and for ranges of it. Each answer names the file's version."""

import asyncio
import concurrent.futures
import os
import threading
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import fsspec
import fsspec.asyn

from resumable.storage.download import Download, Part
from resumable.storage.retry import Retrier, Stopped

LONGEST_FIRST_WAIT = 15.0  # seconds for an answer, or for its next part; it doubles with each stall
_POLL_SECONDS = 0.05  # how soon a wait notices that its lane has closed

_FIRST_PROCESS = os.getpid()
# fsspec drops its instances in a forked child. Collecting one there takes its sockets off the epoll set that the
# child shares with its parent, whose next request on them then stalls.
_file_systems: set[Any] = set()
# What stores call a file's version in their listings, from the most telling.
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "last_modified", "mtime", "created")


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
        info = self._info()
        return info.get("size"), _version_in(info)

    def download(self, start: int, stop: int) -> Download:
        """Ask for a range, and return at once."""
        download = Download(start, stop)
        if self._system.async_impl:
            download.follow(asyncio.run_coroutine_threadsafe(self._get(download, start, stop), self._system.loop))
        else:
            download.follow(_on_a_thread(lambda: download.add_whole(*self._read(start, stop))))
        return download

    def next_part(self, download: Download) -> Part:
        """A stall or a closed lane ends the wait. A store that cannot be interrupted has its own time limits."""
        deadline = time.monotonic() + self._wait
        while (part := download.take(_POLL_SECONDS)) is None:
            if self._retrier.stopped.is_set():
                raise Stopped
            if self._system.async_impl and time.monotonic() > deadline:
                self._note_stall()
                raise TimeoutError
        return part

    def _read(self, start: int, stop: int) -> tuple[bytes, str | None]:
        return self._system.cat_file(self._path, start=start, end=stop), self.describe()[1]

    async def _get(self, download: Download, start: int, stop: int) -> None:
        data = await self._system._cat_file(self._path, start=start, end=stop)
        self._system.invalidate_cache(self._path)
        download.add_whole(data, _version_in(await self._system._info(self._path)))

    def _info(self, **arguments: Any) -> Any:
        if not self._system.async_impl:
            return self._system.info(self._path, **arguments)
        work = asyncio.wait_for(self._system._info(self._path, **arguments), self._wait)
        future = asyncio.run_coroutine_threadsafe(work, self._system.loop)
        while not concurrent.futures.wait([future], _POLL_SECONDS).done:
            if self._retrier.stopped.is_set():
                future.cancel()
                raise Stopped
        if isinstance(future.exception(), TimeoutError):
            self._note_stall()
        return future.result()

    def _note_stall(self) -> None:
        self._wait = min(2 * self._wait, max(self._wait, self._retrier.timeout))


def _on_a_thread(work: Callable[[], None]) -> concurrent.futures.Future[None]:
    """Unlike an executor's thread, this one does not hold up the end of the process."""
    future: concurrent.futures.Future[None] = concurrent.futures.Future()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="resumable-download", daemon=True).start()
    return future


def _version_in(fields: Mapping[str, Any]) -> str | None:
    return next((str(fields[name]).removeprefix("W/").strip('"') for name in _VERSION_FIELDS if fields.get(name)), None)


def _range_headers(start: int, stop: int) -> dict[str, str]:
    # A server that compresses would count the range in compressed bytes.
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


class _HttpFile(StoredFile):
    async def _get(self, download: Download, start: int, stop: int) -> None:
        system = self._system
        options = {**system.kwargs, "headers": {**system.kwargs.get("headers", {}), **_range_headers(start, stop)}}
        async with (await system.set_session()).get(system.encode_url(self._path), **options) as response:
            if response.status == 416:  # it has become shorter
                download.add_whole(b"", None)
                return
            system._raise_not_found_for_status(response, self._path)
            size = None if "Content-Encoding" in response.headers else response.content_length
            await download.add_body(response.content.read, size, _version_in(response.headers))


class _S3File(StoredFile):
    def describe(self) -> tuple[int | None, str | None]:
        info = self._info(refresh=True)
        return info.get("size"), _version_in(info)

    async def _get(self, download: Download, start: int, stop: int) -> None:
        bucket, key, version = self._system.split_path(self._path)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}", **self._system.req_kw}
        response = await self._system._call_s3("get_object", **request, **({"VersionId": version} if version else {}))
        try:
            await download.add_body(response["Body"].read, response.get("ContentLength"), _version_in(response))
        finally:
            response["Body"].close()


class _HubFile(StoredFile):
    """The Hub's own files read 5 MiB ahead, and its listings name another version than its downloads do."""

    def describe(self) -> tuple[int | None, str | None]:
        return self._system.info(self._path).get("size"), None

    def _read(self, start: int, stop: int) -> tuple[bytes, str | None]:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        headers = {**build_hf_headers(token=self._system.token), **_range_headers(start, stop)}
        url, timeout = self._system.url(self._path), constants.HF_HUB_DOWNLOAD_TIMEOUT
        response = get_session().get(url, headers=headers, timeout=timeout)
        hf_raise_for_status(response)
        return response.content, _version_in(response.headers)


_BY_CLASS = {"HTTPFileSystem": _HttpFile, "S3FileSystem": _S3File, "HfFileSystem": _HubFile}


def stored_file(url: str, options: Mapping[str, Any] | None, retrier: Retrier) -> StoredFile:
    system, path = file_system(url, options)
    return _BY_CLASS.get(type(system).__name__, StoredFile)(system, path, retrier)
