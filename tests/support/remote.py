"""Real servers for slides that are not on a disk, and a relay that counts, delays and spoils.

Orthanc listens on every address, so these belong in a network namespace.
"""

import http.client
import json
import os
import shutil
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import boto3
import requests

from pathembed.serving.addresses import free_ports
from pathembed.store.collection import Collection
from pathembed.support.files import cache_folder
from tests.support.namespace import require_isolation
from tests.support.states import CloseVectors

KEY, SECRET = "pathembed-key", "pathembed-secret-7f3a"
USER, PASSWORD = "viewer", "pacs-password-91c2"
MINIO = shutil.which("minio", path=f"{os.environ['PATH']}:{Path(__file__).parents[2]}/.minio/bin")
ORTHANC = shutil.which("Orthanc", path=f"{os.environ['PATH']}:/usr/sbin")
DICOMWEB_PLUGIN = "/usr/share/orthanc/plugins/libOrthancDicomWeb.so"


def contents_of(folder):
    """What must not depend on where the slides were."""
    collection, contents = Collection(folder), {}
    for slide in collection.slides():
        tiles, size = collection.read(slide), (slide.width_px, slide.height_px)
        facts = slide.case_id, slide.metadata, slide.kind, slide.mpp and round(slide.mpp, 6), size
        contents[slide.slide_id] = (*facts, tiles.coords.tolist(), CloseVectors(tiles.features))
    return contents


def staged_slides():
    return list((cache_folder() / "staging").glob(f".*-{os.getpid()}-*"))


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def free_port():
    return free_ports("127.0.0.1", {"server": 0})["server"]


@contextmanager
def _running(command, folder, ready_url, environment=()):
    require_isolation()
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | dict(environment)
        )
    try:
        while True:
            assert server.poll() is None, (folder / "log").read_text()
            with suppress(requests.ConnectionError):
                if requests.get(ready_url).status_code in (200, 401):
                    break
            time.sleep(0.1)
        yield
    finally:
        server.kill()
        server.wait()


class Minio:
    """The bucket `private` needs the key, and anyone may read `public`."""

    def __init__(self, url):
        self.url = url
        self.client = self.client_of(url)
        for bucket in ("private", "public"):
            self.client.create_bucket(Bucket=bucket)
        statement = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:GetObject", "s3:ListBucket"],
            "Resource": ["arn:aws:s3:::public", "arn:aws:s3:::public/*"],
        }
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        self.client.put_bucket_policy(Bucket="public", Policy=policy)

    @staticmethod
    def client_of(url):
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        return boto3.client("s3", endpoint_url=url, region_name="us-east-1", **keys)

    def upload(self, path, address):
        """Copy a file, or all that a folder holds, to an `s3://` address."""
        bucket, _, key = address.removeprefix("s3://").partition("/")
        for file in path.rglob("*") if path.is_dir() else [path]:
            if file.is_file():
                name = f"{key}/{file.relative_to(path)}" if path.is_dir() else key
                self.client.upload_file(str(file), bucket, name)
        return address


@contextmanager
def minio(folder):
    place = f"127.0.0.1:{free_port()}"
    command = [MINIO, "server", folder / "data", "--address", place, "--certs-dir", folder]
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "BROWSER": "off", "UPDATE": "off"}
    environment = {f"MINIO_{name}": value for name, value in settings.items()}
    with _running(command, folder, f"http://{place}/minio/health/cluster", environment):
        yield Minio(f"http://{place}")


class Orthanc:
    """Its DICOMweb service is at `/dicom-web`, and needs the password."""

    def __init__(self, url):
        self.url = url

    def upload(self, files):
        for file in files:
            content, login = file.read_bytes(), (USER, PASSWORD)
            requests.post(f"{self.url}/instances", content, auth=login).raise_for_status()


@contextmanager
def orthanc(folder, **settings):
    port = free_port()
    settings |= {
        "HttpPort": port,
        "DicomServerEnabled": False,
        "AuthenticationEnabled": True,
        "RegisteredUsers": {USER: PASSWORD},
        "StorageDirectory": str(folder),
        "IndexDirectory": str(folder),
        "Plugins": [DICOMWEB_PLUGIN],
        "KeepAlive": True,
        "TcpNoDelay": True,
    }
    (folder / "orthanc.json").write_text(json.dumps(settings))
    with _running([ORTHANC, folder / "orthanc.json"], folder, f"http://127.0.0.1:{port}/system"):
        yield Orthanc(f"http://127.0.0.1:{port}")


class Relay(ThreadingHTTPServer):
    """Hands requests on to a server. `requests` has each one's path and the bytes of its reply.

    `fault` takes a request's path, and gives None, a status, "hang", "cut", "cut quietly" (with no
    length to miss), or "whole" (the range is ignored). `rewrite` changes the path.
    """

    request_queue_size = 256

    def __init__(self, target, delay_s=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.delay_s = urlsplit(target).netloc, delay_s
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault, self.rewrite = lambda path: None, lambda path: path
        self.requests, self.authorizations, self.stopped = [], set(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on a spoiled reply."""

    def ask(self, method, path, headers):
        with closing(http.client.HTTPConnection(self.target)) as server:
            server.request(method, path, headers=headers)
            reply = server.getresponse()
            return reply, reply.read()

    def bytes_sent(self, part_of_path=""):
        return sum(size for path, size in self.requests if part_of_path in path)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        relay = self.server
        relay.authorizations.add(self.headers["Authorization"])
        fault = relay.fault(self.path)
        time.sleep(relay.delay_s)
        if fault == "hang":
            return relay.stopped.wait()
        if isinstance(fault, int):
            return self.send_error(fault, explain=self.path)
        if fault == "whole":
            del self.headers["Range"]
        reply, body = relay.ask(self.command, relay.rewrite(self.path), dict(self.headers))
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        if fault != "cut quietly":
            self.send_header("Content-Length", len(body))
        self.end_headers()
        if fault in ("cut", "cut quietly"):
            body, self.close_connection = body[: len(body) * 9 // 10], True
        relay.requests.append((self.path, len(body)))
        self.wfile.write(body)

    do_HEAD = do_PROPFIND = do_GET

    def log_message(self, *_):
        pass
