"""An object store on loopback. It serves a folder over HTTP and as S3 buckets, as slowly or as badly as it is told."""

import email.utils
import http.server
import multiprocessing
import os
import re
import socket
import struct
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

SENT_AT_ONCE = 256 << 10
STALL_SECONDS = 300


class Store:
    def __init__(self, port, counts):
        self.url, self._counts = f"http://127.0.0.1:{port}", counts

    def traffic(self):
        """The requests and bytes since the last call."""
        with self._counts.get_lock():
            counted, self._counts[:] = tuple(self._counts), [0, 0]
        return counted


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, parts = self.server, urlsplit(self.path)
        self._count(1, 0)
        time.sleep(server.latency)
        fault, path = server.fault(self), server.folder / unquote(parts.path).lstrip("/")
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.close_connection = True
            return self.connection.close()
        if isinstance(fault, int):
            return self._answer(fault, {"Retry-After": server.retry_after} if server.retry_after else {})
        if "list-type" in parts.query:
            return self._list(path, parse_qs(parts.query).get("prefix", [""])[0])
        if not path.is_file():
            return self._answer(200 if path.parent == server.folder and path.is_dir() else 404, {})
        return self._send(path, fault)

    do_HEAD = do_GET

    def _send(self, path, fault):
        status = path.stat()
        headers = {"Accept-Ranges": "bytes", "ETag": f'"{status.st_mtime_ns:x}"'}
        headers["Last-Modified"] = email.utils.formatdate(status.st_mtime, usegmt=True)
        start, stop = 0, status.st_size
        wanted = fault != "no ranges" and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted:
            start, stop = int(wanted[1]), min(stop, int(wanted[2] or stop) + 1)
            if start >= stop:
                return self._answer(416, {})
            if fault == "less":
                stop = start + (stop - start + 1) // 2
            elif fault == "more":
                start, stop = max(0, start - 100), min(status.st_size, stop + 100)
            elif fault == "another range":
                start, stop = (0, stop - start) if start else (min(1, stop - 1), stop)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        if fault == "empty head" and self.command == "HEAD":
            return self._answer(200, headers)
        cut = self.command == "GET" and fault in ("short", "stall", "short and says so")
        end = (start + stop) // 2 if cut else stop
        self._answer(206 if wanted else 200, headers, size=(end if fault == "short and says so" else stop) - start)
        began = time.perf_counter()
        with path.open("rb") as file:
            for at in range(start, end, SENT_AT_ONCE) if self.command == "GET" else ():
                self._count(0, size := min(SENT_AT_ONCE, end - at))
                time.sleep(max(0, began + (at + size - start) / self.server.speed - time.perf_counter()))
                self.connection.sendfile(file, at, size)
        time.sleep(STALL_SECONDS if cut and fault == "stall" else 0)
        self.close_connection = self.close_connection or cut

    def _list(self, bucket, prefix):
        folder, _, start = prefix.rpartition("/")
        entries = []
        for path in sorted((bucket / folder).glob(f"{start}*")):
            key, status = path.relative_to(bucket).as_posix(), path.stat()
            details = f"<Size>{status.st_size}</Size><ETag>{status.st_mtime_ns:x}</ETag>"
            when = time.strftime("<LastModified>%Y-%m-%dT%H:%M:%SZ</LastModified>", time.gmtime(status.st_mtime))
            file = f"<Contents><Key>{key}</Key>{details}{when}</Contents>"
            entries.append(file if path.is_file() else f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>")
        head = f"<IsTruncated>false</IsTruncated><KeyCount>{len(entries)}</KeyCount>"
        body = f"<ListBucketResult>{head}{''.join(entries)}</ListBucketResult>".encode()
        self._answer(200, {}, len(body))
        self.wfile.write(body)

    def _answer(self, status, headers, size=0):
        self.send_response(status)
        for header in {**headers, "Content-Length": size}.items():
            self.send_header(*header)
        self.end_headers()

    def _count(self, requests, size):
        with self.server.counts.get_lock():
            self.server.counts[0] += requests
            self.server.counts[1] += size

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, *_):
        pass  # clients and faults reset connections


@contextmanager
def serving(folder, latency=0.0, speed=float("inf"), fault=lambda request: None, retry_after=None):
    """Runs in a process of its own. `speed` is in bytes a second for each connection.

    `fault` returns None, an HTTP status, "reset", "stall", "short", "short and says so", "no ranges" or "empty head".
    With "less", "more" or "another range", it sends other bytes than were asked for, and says which.
    """
    fork, server = multiprocessing.get_context("fork"), _Server(("127.0.0.1", 0), _Handler)
    vars(server).update(folder=Path(folder), latency=latency, speed=speed, fault=fault, retry_after=retry_after)
    server.counts = fork.Array("q", 2)
    owner = os.getpid()
    server.service_actions = lambda: os.getppid() == owner or os._exit(0)
    process = fork.Process(target=server.serve_forever)
    process.start()
    server.server_close()
    try:
        yield Store(server.server_port, server.counts)
    finally:
        process.kill()
        process.join()
