"""Requests a file's size and byte ranges from a store. Each response includes the file's version."""

import asyncio
import concurrent.futures
import os
import re
import time
from collections.abc import Coroutine, Mapping
from functools import cache
from typing import Any, cast

import fsspec
import fsspec.asyn

from resumable.storage.download import Answer, BodyPart, Download
from resumable.storage.retry import QUICK_TIMEOUT, Retrier, Stopped, has_answered
from resumable.support.threads import on_daemon_thread

LONGEST_FIRST_WAIT = 15.0  # seconds for an answer, or for its next part; it doubles with each stall
_POLL_SECONDS = 0.05  # how soon a wait notices that its lane has closed

_AT_A_COMMIT = re.compile("@[0-9a-f]{40}/")
_FIRST_PROCESS = os.getpid()
# fsspec drops its instances in a forked child. Collecting one there takes its sockets off the epoll set that the
# child shares with its parent, whose next request on them then stalls.
_file_systems: set[Any] = set()
# What stores call a file's version in their listings, from the most telling.
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "Last-Modified", "last_modified", "mtime", "created")


@cache
def restart_fsspec(pid: int) -> None:
    """Create a new event loop in a forked worker.

    The worker lacks the parent's I/O thread, and some fsspec releases would wait for that forever.
    """
    if pid != _FIRST_PROCESS and not (fsspec.asyn.iothread[0] and fsspec.asyn.iothread[0].is_alive()):
        fsspec.asyn.reset_lock()


def file_system(url: str, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    restart_fsspec(os.getpid())
    system, path = fsspec.core.url_to_fs(url, **options or {})
    if system.async_impl:
        _file_systems.add(system)
    return system, path


class StoredFile:
    """A file in any store that fsspec supports. Its responses have no version, so that is requested after each one."""

    def __init__(self, system: Any, path: str, url: str, retrier: Retrier) -> None:
        self._system = system
        self._path = path
        self._url = url
        self._retrier = retrier
        self._longest_wait = min(LONGEST_FIRST_WAIT, max(1.0, retrier.timeout / 8))

    @property
    def _wait(self) -> float:
        return self._longest_wait if has_answered(self._url) else min(self._longest_wait, QUICK_TIMEOUT)

    def describe(self) -> tuple[int | None, str | None]:
        """Return the file's current size and version."""
        self._forget_listings()
        info = (
            self._awaited(self._system._info(self._path)) if self._system.async_impl else self._system.info(self._path)
        )
        return info.get("size"), _version_in(info)

    def download(self, start: int, stop: int) -> Download:
        """Ask for a range, and return at once."""
        download = Download(start, stop)
        if self._system.async_impl:
            download.follow(asyncio.run_coroutine_threadsafe(self._get(download, start, stop), self._system.loop))
        else:
            fetch = on_daemon_thread(lambda: download.add_whole(*self._read(start, stop)), "resumable-download")
            download.follow(fetch)
        return download

    def next_part(self, download: Download) -> BodyPart:
        """Wait for the next part, until the download stalls or the lane closes."""
        deadline = time.monotonic() + self._wait
        while (part := download.take(_POLL_SECONDS)) is None:
            if self._retrier.stopped.is_set():
                raise Stopped
            if self._system.async_impl and time.monotonic() > deadline:
                self._note_stall()
                raise TimeoutError
        return part

    def _read(self, start: int, stop: int) -> tuple[bytes, Answer]:
        data = self._system.cat_file(self._path, start=start, end=stop)
        (size, version) = self.describe()
        return data, Answer(version, file_size=size)

    async def _get(self, download: Download, start: int, stop: int) -> None:
        data = await self._system._cat_file(self._path, start=start, end=stop)
        self._forget_listings()
        info = await self._system._info(self._path)
        download.add_whole(data, Answer(_version_in(info), file_size=info.get("size")))

    def _forget_listings(self) -> None:
        """Drop the cached listing of the folder, from which a client would answer for the file."""
        self._system.invalidate_cache(self._path)
        self._system.invalidate_cache(self._system._parent(self._path))

    def _awaited(self, work: Coroutine[Any, Any, Any]) -> Any:
        future = asyncio.run_coroutine_threadsafe(asyncio.wait_for(work, self._wait), self._system.loop)
        while not concurrent.futures.wait([future], _POLL_SECONDS).done:
            if self._retrier.stopped.is_set():
                future.cancel()
                raise Stopped
        if isinstance(future.exception(), TimeoutError):
            self._note_stall()
        return future.result()

    def _note_stall(self) -> None:
        self._longest_wait = min(2 * self._longest_wait, max(self._longest_wait, self._retrier.timeout))


def _version_in(fields: Mapping[str, Any]) -> str | None:
    return next((str(fields[name]).removeprefix("W/").strip('"') for name in _VERSION_FIELDS if fields.get(name)), None)


def _range_headers(start: int, stop: int) -> dict[str, str]:
    # A server that compresses would count the range in compressed bytes.
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


def _size_in(status: int, headers: Mapping[str, str]) -> int | None:
    """Return the file's size from the response to a request for its first byte."""
    size = Answer.of(None, headers.get("Content-Range")).file_size
    if status == 416:
        return size or 0
    if status == 200 and size is None and "Content-Encoding" not in headers:  # the server ignores `Range`
        length = int(headers.get("Content-Length", 1))
        return None if length == 1 else length
    return size


def _answer_in(headers: Mapping[str, str]) -> Answer:
    return Answer.of(_version_in(headers), headers.get("Content-Range"))


class _HttpFile(StoredFile):
    def describe(self) -> tuple[int | None, str | None]:
        return cast(tuple[int | None, str | None], self._awaited(self._describe()))

    async def _describe(self) -> tuple[int | None, str | None]:
        """Use a GET, since some servers answer HEAD with a length of 0 or with another version."""
        async with await self._request(0, 1) as response:
            if response.status != 416:
                self._system._raise_not_found_for_status(response, self._path)
            size = _size_in(response.status, response.headers)
            version = _version_in(response.headers)
            if response.content_length == 1:
                await response.read()  # so that the connection is kept
        if size is None:
            size = (await self._system._info(self._path)).get("size") or None
        return size, version if size else None

    async def _get(self, download: Download, start: int, stop: int) -> None:
        async with await self._request(start, stop) as response:
            if response.status == 416:  # it has become shorter
                download.add_whole(b"", Answer())
                return
            self._system._raise_not_found_for_status(response, self._path)
            size = None if "Content-Encoding" in response.headers else response.content_length
            await download.add_body(response.content.read, size, _answer_in(response.headers))

    async def _request(self, start: int, stop: int) -> Any:
        system = self._system
        options = {**system.kwargs, "headers": {**system.kwargs.get("headers", {}), **_range_headers(start, stop)}}
        return await (await system.set_session()).get(system.encode_url(self._path), **options)


class _S3File(StoredFile):
    def describe(self) -> tuple[int | None, str | None]:
        info = self._awaited(self._system._info(self._path, refresh=True))
        if info.get("size") == 0 and info.get("type") == "file":  # as some proxies say of every file
            return cast(tuple[int | None, str | None], self._awaited(self._describe_by_get()))
        return info.get("size"), _version_in(info)

    async def _describe_by_get(self) -> tuple[int | None, str | None]:
        response = await self._request()
        response["Body"].close()
        return response.get("ContentLength"), _version_in(response)

    async def _get(self, download: Download, start: int, stop: int) -> None:
        response = await self._request(Range=f"bytes={start}-{stop - 1}")
        answer = Answer.of(_version_in(response), response.get("ContentRange"))
        try:
            await download.add_body(response["Body"].read, response.get("ContentLength"), answer)
        finally:
            response["Body"].close()

    async def _request(self, **more: str) -> Any:
        bucket, key, version = self._system.split_path(self._path)
        more |= {"VersionId": version} if version else {}
        return await self._system._call_s3("get_object", Bucket=bucket, Key=key, **self._system.req_kw, **more)


class _HubFile(StoredFile):
    """A file on the Hub, read with plain range requests.

    The client's own file objects read 5 MiB ahead, and its listings name other versions than its downloads.
    """

    def describe(self) -> tuple[int | None, str | None]:
        _, answer = self._read(0, 1)
        size = self._system.info(self._path).get("size") if answer.file_size is None else answer.file_size
        return size, answer.version

    def _read(self, start: int, stop: int) -> tuple[bytes, Answer]:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        headers = {**build_hf_headers(token=self._system.token), **_range_headers(start, stop)}
        url = self._system.url(self._path)
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        response = get_session().get(url, headers=headers, timeout=timeout)
        if response.status_code == 416:
            return b"", Answer(file_size=None if start else 0)
        hf_raise_for_status(response)
        answer = _answer_in(response.headers)
        # A commit's file cannot change, and two CDNs may have different ETags for it.
        return response.content, answer._replace(version=None) if _AT_A_COMMIT.search(self._path) else answer


_BY_CLASS = {"HTTPFileSystem": _HttpFile, "S3FileSystem": _S3File, "HfFileSystem": _HubFile}


def stored_file(url: str, options: Mapping[str, Any] | None, retrier: Retrier) -> StoredFile:
    system, path = file_system(url, options)
    return _BY_CLASS.get(type(system).__name__, StoredFile)(system, path, url, retrier)
