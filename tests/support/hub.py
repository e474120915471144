"""As much of the Hugging Face Hub's API as streaming one dataset needs, on loopback."""

import hashlib
import http.server
import json
import re
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.servers import serving

COMMIT = "c" * 40


@contextmanager
def hub(name, folder, sent=None):
    """Serves the files of a flat folder as the dataset `name`, and gives the endpoint. `sent` gets each size."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    tree = [
        {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for path, data in files.items()
    ]
    info = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            if re.fullmatch(rf"/api/datasets/{name}(/revision/\w+)?", path):
                return self.reply(200, json.dumps(info).encode())
            if re.fullmatch(rf"/api/datasets/{name}/tree/\w+/?", path):
                return self.reply(200, json.dumps(tree).encode())
            whole = files.get(path.rpartition("/")[2]) if path.startswith(f"/datasets/{name}/resolve/") else None
            if whole is None:
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
            headers = {"ETag": hashlib.sha1(whole).hexdigest()}
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                return self.reply(206, whole[int(wanted[1]) : int(wanted[2] or len(whole)) + 1], headers)
            return self.reply(200, whole, headers)

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            paths = (json.loads if body.startswith("{") else parse_qs)(body)["paths"]
            self.reply(200, json.dumps([entry for entry in tree if entry["path"] in paths]).encode())

        def reply(self, status, body, headers=None):
            self.send_response(status)
            for header in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
                self.send_header(*header)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)
                ([] if sent is None else sent).append(len(body))

        do_HEAD = do_GET
        protocol_version = "HTTP/1.1"  # connections stay open, so a forked worker inherits some

        def log_message(self, *_):
            pass

    with serving(Handler) as server:
        yield server.url
