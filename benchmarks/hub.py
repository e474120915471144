"""As much of the Hugging Face Hub's API as streaming one dataset needs, on loopback."""

import hashlib
import http.server
import json
import re
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

from benchmarks.loopback import serving


@contextmanager
def hub(name, folder, sent=None, asked=None):
    """Serves the files of a flat folder as the dataset `name`, and yields the endpoint.

    `sent` collects the size of each answer, and `asked` the path of each request.

    A change in the folder is a new commit on each branch. The earlier commits stay.
    """
    commits = {}

    def at(revision):
        files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())} if revision not in commits else {}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest() if files else revision
        files = commits.setdefault(commit, files)
        oids = {path: hashlib.sha1(data).hexdigest() for path, data in files.items()}
        return (
            commit,
            files,
            [{"type": "file", "path": path, "size": len(files[path]), "oid": oids[path]} for path in oids],
        )

    def revision_in(path):
        found = re.search(r"/(?:revision|tree|resolve|paths-info)/(\w+)", path)
        return found[1] if found else "main"

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path)
            self.commit, files, tree = at(revision_in(path))
            info = {"id": name, "sha": self.commit, "siblings": [{"rfilename": each} for each in files]}
            if re.fullmatch(rf"/api/datasets/{name}(/revision/\w+)?", path):
                return self.reply(200, json.dumps(info).encode())
            if re.fullmatch(rf"/api/datasets/{name}/tree/\w+/?", path):
                return self.reply(200, json.dumps(tree).encode())
            whole = files.get(path.rpartition("/")[2]) if path.startswith(f"/datasets/{name}/resolve/") else None
            if whole is None:
                return self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
            headers = {"ETag": hashlib.sha1(whole).hexdigest()}
            if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
                start, stop = int(wanted[1]), min(len(whole), int(wanted[2] or len(whole)) + 1)
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(whole)}"
                return self.reply(206, whole[start:stop], headers)
            return self.reply(200, whole, headers)

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            self.commit, _, tree = at(revision_in(self.path))
            paths = (json.loads if body.startswith("{") else parse_qs)(body)["paths"]
            self.reply(200, json.dumps([entry for entry in tree if entry["path"] in paths]).encode())

        def reply(self, status, body, headers=None):
            ([] if asked is None else asked).append(self.path)
            self.send_response(status)
            for header in {"Content-Length": len(body), "X-Repo-Commit": self.commit, **(headers or {})}.items():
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
