"""Servers on loopback that fail when told to."""

import http.server
import re
import socket
import struct
from contextlib import contextmanager

from benchmarks.loopback import serving


@contextmanager
def flaky_http(folder):
    """Serves a folder with ranges. Set `fault` to a function that returns None, 502, "reset" or "short"."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fault, file = server.fault(), folder / self.path.lstrip("/")
            if fault == "reset":
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                return self.connection.close()
            if fault == 502 or not file.is_file():
                return self.send_error(502 if fault else 404)
            body = whole = file.read_bytes()
            wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            self.send_response(206 if wanted else 200)
            if wanted:
                body = whole[int(wanted[1]) : int(wanted[2]) + 1]
                self.send_header("Content-Range", f"bytes {wanted[1]}-{wanted[2]}/{len(whole)}")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Accept-Ranges", "bytes")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2] if fault == "short" else body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with serving(Handler) as server:
        server.fault = lambda: None
        yield server
