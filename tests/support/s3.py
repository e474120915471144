"""moto's S3 server in a process of its own, which logs each download and can be told to fail some."""

import logging
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

CREDENTIALS = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing", "region_name": "us-east-1"}


class S3:
    def __init__(self, folder, port):
        import boto3

        self._folder = folder
        self.options = {"endpoint_url": f"http://127.0.0.1:{port}", **CREDENTIALS}
        self.client = boto3.client("s3", **self.options)
        self.client.create_bucket(Bucket="bucket")

    def upload(self, folder, name):
        for file in folder.iterdir():
            self.client.put_object(Bucket="bucket", Key=f"{name}/{file.name}", Body=file.read_bytes())
        return f"s3://bucket/{name}"

    def contents(self, name):
        listed = self.client.list_objects_v2(Bucket="bucket", Prefix=f"{name}/")["Contents"]
        return {each["Key"]: each["ETag"] for each in listed}

    def fail(self, share):
        (self._folder / "failures.new").write_text(str(share))
        (self._folder / "failures.new").replace(self._folder / "failures")

    def downloads(self):
        """By chunk, since the last call."""
        names = (self._folder / "log").read_text().split()
        (self._folder / "log").write_text("")
        return Counter(names)


@contextmanager
def s3_server(folder):
    (folder / "log").touch()
    (folder / "failures").write_text("0")
    process = subprocess.Popen([sys.executable, __file__, folder])
    try:
        deadline = time.monotonic() + 90
        while not (folder / "port").exists():
            assert process.poll() is None and time.monotonic() < deadline, "the S3 server did not start"
            time.sleep(0.05)
        yield S3(folder, (folder / "port").read_text())
    finally:
        process.kill()
        process.wait()


def serve(folder):
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    moto, chance = create_backend_app("s3"), random.Random(0)

    def app(request, respond):
        name = request["PATH_INFO"].rpartition("/")[2]
        if request["REQUEST_METHOD"] == "GET" and name.startswith(("chunk", "shard")):
            if chance.random() < float((folder / "failures").read_text()):
                respond("502 Bad Gateway", [("Content-Length", "0")])
                return []
            with (folder / "log").open("a") as log:
                print(name, file=log)
        return moto(request, respond)

    server = make_server("127.0.0.1", 0, app, threaded=True)
    (folder / "port.new").write_text(str(server.server_port))
    (folder / "port.new").rename(folder / "port")
    server.serve_forever()


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
