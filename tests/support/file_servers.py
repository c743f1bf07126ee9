"""Places to download from, all on loopback: a small Hub, a web server, and MinIO."""

import contextlib
import hashlib
import http.client
import http.server
import json
import math
import re
import threading
from collections import Counter
from urllib.parse import parse_qsl, unquote, urlsplit

import httpx
import obstore.store

from tests.support.programs import require_program
from tools.processes import Process, free_port

COMMIT = "c" * 40


class _Server(http.server.ThreadingHTTPServer):
    """Counts the bytes of files that it sends, and can leave later ranges unanswered."""

    request_queue_size = 64

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"
        self.sent = []
        self.stalls_from = None
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        if not self.closing.is_set():
            self.closing.set()
            self.shutdown()
            self.server_close()

    def handle_error(self, *_):
        """Clients are killed on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.span = (int(asked[1]), int(asked[2]) + 1) if asked else None
        if asked and self.server.stalls_from and self.span[0] >= self.server.stalls_from:
            self.server.closing.wait()
            return
        status, headers, body = self.server.answer(self)
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if status == 206:
            self.server.sent.append(len(body))
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Web(_Server):
    def __init__(self, tls=None):
        super().__init__(tls)
        self.files, self.tokens_seen = {}, set()
        self.has_ranges = True
        self.uses_per_signature = math.inf
        self._uses = Counter()

    def answer(self, request):
        self.tokens_seen.add(request.headers.get("Authorization"))
        signed = dict(parse_qsl(urlsplit(request.path).query))
        self._uses[request.path] += 1
        is_expired = self._uses[request.path] > self.uses_per_signature
        if is_expired or signed.get("range") not in (None, request.headers.get("Range")):
            return 403, {}, b""
        data = self.files.get(unquote(urlsplit(request.path).path[1:]))
        if data is None:
            return 404, {}, b""
        if not (request.span and self.has_ranges):
            return 200, {}, data
        start, end = request.span
        span = f"bytes {start}-{end - 1}/{len(data)}"
        return 206, {"Content-Range": span, "ETag": f'"{hash(data)}"'}, data[start:end]


class Hub(_Server):
    """Holds org/model. Like the real one, it lists a gated repository to anyone, and redirects to
    another host for the files, signing the redirect for the range that was asked for."""

    def __init__(self, cdn):
        super().__init__()
        self.cdn, self.listed, self.token = cdn, [], None
        self.redirects = 0
        self.head, self.commits = COMMIT, {}
        """The listing and the files of each."""
        self.signs_whole_files = True
        self.limit = None
        """A part of a path, the headers of its 429, and an iterator with an item for each."""

    def put(self, files, commit=COMMIT):
        """Moves the branches to that commit."""
        self.cdn.files, self.listed = dict(files), []
        self.head, self.commits[commit] = commit, (self.listed, self.cdn.files)
        for path, data in files.items():
            blob = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()
            self.listed.append({"type": "file", "path": path, "size": len(data), "oid": blob})
            if not path.endswith(".json"):
                oid = hashlib.sha256(data).hexdigest()
                self.listed[-1]["lfs"] = {"oid": oid, "size": len(data), "pointerSize": 1}

    def answer(self, request):
        path = urlsplit(request.path).path
        if self.limit and self.limit[0] in path and next(self.limit[2], None) is not None:
            return 429, self.limit[1], b""
        commit = next((each for each in self.commits if each in path), self.head)
        self.listed, self.cdn.files = self.commits.get(commit, ([], {}))
        if re.fullmatch(f"/api/models/org/model(/revision/(main|v2|{commit}))?", path):
            return 200, {}, json.dumps({"id": "org/model", "sha": commit}).encode()
        if path.startswith("/api/models/org/model/revision/"):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if path == f"/api/models/org/model/tree/{commit}":
            return 200, {}, json.dumps(self.listed).encode()
        if not (file := path.partition(f"/org/model/resolve/{commit}/")[2]):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        self.redirects += 1
        span = request.headers.get("Range", "" if self.signs_whole_files else "bytes=0-0")
        location = f"{self.cdn.url}/{file}?signature=secret{self.redirects}&range={span}"
        listed = next(each for each in self.listed if each["path"] == unquote(file))
        linked = {
            "X-Linked-Etag": listed.get("lfs", listed)["oid"],
            "X-Linked-Size": listed["size"],
        }
        return 302, {"Location": location, "X-Repo-Commit": commit, **linked}, b""


class Minio(Process):
    """Has the bucket `weights`."""

    KEY, SECRET = "tester", "a-secret-of-tests"

    def __init__(self, folder):
        self.address = f"127.0.0.1:{free_port()}"
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": self.KEY,
            "AWS_SECRET_ACCESS_KEY": self.SECRET,
            "AWS_REGION": "us-east-1",
        }
        (folder / "data/weights").mkdir(parents=True)
        env = {"MINIO_ROOT_USER": self.KEY, "MINIO_ROOT_PASSWORD": self.SECRET, "HOME": folder}
        super().__init__(
            [require_program("minio"), "server", folder / "data", "--address", self.address],
            folder / "minio.log",
            env=env | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"},
        )

    def start(self):
        super().start()
        url = f"http://{self.address}/minio/health/cluster"
        self.wait_until(
            lambda: httpx.get(url, trust_env=False, verify=False).is_success,
            "MinIO is ready",
            ignore=httpx.HTTPError,
        )

    def put(self, files):
        store = obstore.store.S3Store(
            "weights",
            endpoint=f"http://{self.address}",
            access_key_id=self.KEY,
            secret_access_key=self.SECRET,
            region="us-east-1",
            client_options={"allow_http": True},
        )
        for path, data in files.items():
            store.put(path, data)


class MinioFront(_Server):
    """Passes requests on unchanged, so that their signatures hold."""

    def __init__(self, minio, tls=None):
        super().__init__(tls)
        self._address = minio.address
        self.env = minio.env | {"AWS_ENDPOINT_URL": self.url}

    def answer(self, request):
        with contextlib.closing(http.client.HTTPConnection(self._address)) as minio:
            minio.request(request.command, request.path, headers=dict(request.headers))
            reply = minio.getresponse()
            kept = ("Content-Length", "Content-Range", "ETag", "Last-Modified")
            headers = {name: reply.headers[name] for name in kept if name in reply.headers}
            return reply.status, headers, reply.read()
