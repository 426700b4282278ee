"""Fixtures for servers on loopback: MinIO, nginx, a hub, and one whose faults a test scripts."""

import contextlib
import hashlib
import http.client
import itertools
import json
import os
import signal
import socket
import struct
import subprocess
import threading
import types
import urllib.parse

import pytest
import safetensors.torch
from files import write

import headrace
from benchmarks.servers import ranges
from benchmarks.servers.minio import run_minio
from benchmarks.servers.nginx import run_nginx
from benchmarks.servers.process import find_program, free_port

MiB = 1 << 20
SPECS = {
    "bias": ("F32", [33]),
    "large": ("F16", [3000, 2048]),
    "odd": ("U8", [100_001]),
    "rows": ("F32", [1000, 1500]),
    "empty": ("I64", [0]),
}


def engine(**options):
    return headrace.Engine(headrace.Options(**options))


def xml_error(code, message="It failed."):
    return f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


class Scripted(ranges.Handler):
    """The server's `script` gets each request first, and returns True if it has dealt with it."""

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.number = next(self.server.numbers)
        self.server.seen.append(
            types.SimpleNamespace(
                method=self.command,
                path=self.path,
                headers=self.headers,
                body=self.body,
                port=self.client_address[1],
            )
        )
        if not self.server.script(self):
            self.forward() if self.server.upstream else self.serve()

    do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = do_GET

    def forward(self, answers=True):
        """With its Host, so that its signature holds."""
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            path = "/" + self.path.split("/", 3)[3] if "://" in self.path else self.path
            upstream.request(self.command, path, self.body, headers)
            reply = upstream.getresponse()
            body = reply.read()
        own = ("content-length", "transfer-encoding", "date", "server", "connection")
        if answers:
            kept = {name: value for name, value in reply.getheaders() if name.lower() not in own}
            self.answer(reply.status, body, **kept)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def stall(self):
        self.server.is_over.wait()
        self.close_connection = True


def when(condition, action):
    """A script."""
    return lambda request: condition(request) and (action(request) or True)


def hold_data(release, in_wait):
    """A script that holds all but a file's start until `release` is set. It has a signal's handler
    call `in_wait` once, which Python can do only when the caller waits for that data."""

    def handle(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        in_wait()

    def script(request):
        if not request.headers["Range"].startswith("bytes=0-"):
            os.kill(os.getpid(), signal.SIGUSR1)
            release.wait(20)

    signal.signal(signal.SIGUSR1, handle)
    return script


@pytest.fixture
def own_network(monkeypatch, tmp_path):
    """No credentials, proxy or setting of this machine's reaches the test."""
    for name in list(os.environ):
        if name.startswith(
            ("AWS_", "HF_", "HUGGING", "TRANSFORMERS_OFFLINE")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home/hub"))


@pytest.fixture
def start_server(own_network, tmp_path):
    with contextlib.ExitStack() as stack:

        def start(upstream=None):
            (tmp_path / "www").mkdir(exist_ok=True)
            server = stack.enter_context(ranges.Server(tmp_path / "www", handler=Scripted))
            server.script = lambda request: False
            server.seen, server.numbers = [], itertools.count()
            server.upstream = upstream and upstream.removeprefix("http://")
            server.is_over = threading.Event()
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(server.shutdown)
            stack.callback(server.is_over.set)
            return server

        yield start


@pytest.fixture
def web(start_server):
    return start_server()


@pytest.fixture
def model(web):
    """One of 18 MB, on the scripted server."""
    path = write(web.folder / "model.safetensors", SPECS, {"made": "here"})
    tensors = safetensors.torch.load(path.read_bytes())
    url = f"{web.url}/{path.name}"
    return types.SimpleNamespace(path=path, url=url, tensors=tensors, size=path.stat().st_size)


FIRST, SECOND = "a" * 40, "b" * 40


def hub_hash(path):
    """The hub keeps JSON in git, and weights in LFS."""
    data = path.read_bytes()
    if path.suffix == ".json":
        as_git = b"blob %d\0" % len(data) + data
        return f'"{hashlib.sha1(as_git).hexdigest()}"'
    return f'"{hashlib.sha256(data).hexdigest()}"'


class HubScript:
    """The hub's API and its resolves, for the commits that are folders of the server `files`."""

    def __init__(self, hub, files):
        self.hub, self.files = hub, files

    def __call__(self, request):
        url = urllib.parse.urlsplit(request.path)
        parts = [urllib.parse.unquote(part) for part in url.path.split("/")[1:]]
        start = parts.index("repo") + 1
        call, commit = parts[start], self.hub.revisions.get(parts[start + 1])
        login = request.headers.get("Authorization")
        has = {"resolve": True, "revision": self.hub.has_api}
        if (login and login.removeprefix("Bearer ")) not in self.hub.tokens:
            request.answer(401, X_Error_Message=f"No: {login}")
        elif commit is None or not has.get(call, self.hub.has_api and self.hub.has_tree):
            request.answer(404, X_Error_Code="RevisionNotFound")
        else:
            path = self.files.folder.joinpath(commit, *parts[start + 2 :])
            if path.exists():
                getattr(self, call)(request, commit, path, dict(urllib.parse.parse_qsl(url.query)))
            else:
                request.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if self.hub.main_moves and (self.hub.has_api or call == "resolve"):
            self.hub.revisions["main"] = SECOND
        return True

    def entries(self, commit, paths):
        return [
            {
                "type": "file" if path.is_file() else "directory",
                "path": str(path.relative_to(self.files.folder / commit)),
                "size": path.stat().st_size,
                "oid": hashlib.sha1(bytes(path)).hexdigest(),
            }
            for path in sorted(paths)
        ]

    def revision(self, request, commit, path, _):
        entries = self.entries(commit, filter(os.path.isfile, path.rglob("*")))
        siblings = [{"rfilename": each["path"]} for each in entries[: self.hub.most_siblings]]
        body = {"id": "org/repo", "sha": commit, "siblings": siblings}
        request.answer(200, json.dumps(body).encode())

    def tree(self, request, commit, path, query):
        entries = self.entries(commit, path.glob("**/*" if query["recursive"] == "true" else "*"))
        start = int(query.get("cursor", 0))
        following = urllib.parse.urlencode(query | {"cursor": start + 2})
        link = f'<{self.hub.links_to}{request.path.partition("?")[0]}?{following}>; rel="next"'
        page = json.dumps(entries[start : start + 2]).encode()
        request.answer(200, page, Link=link if entries[start + 2 :] else "")

    def resolve(self, request, commit, path, _):
        if not path.is_file():
            return request.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        place = urllib.parse.quote(str(path.relative_to(self.files.folder)))
        return request.answer(
            302,
            Location=f"{self.files.url}/{place}?range={request.headers.get('Range', '')}",
            X_Repo_Commit=commit,
            X_Linked_Etag=self.hub.hash_of(path),
            X_Linked_Size=str(path.stat().st_size),
        )


@pytest.fixture
def hub(web, model, start_server, monkeypatch):
    """A hub that sends files on to `web`, as the real one does. A Range that the hub was asked for
    is signed into the redirect, and `web` then refuses any other."""

    def is_other_range(request):
        return request.path.partition("?range=")[2] not in ("", request.headers["Range"])

    hub = start_server()
    hub.revisions = {"main": FIRST, "refs/pr/1": SECOND, FIRST: FIRST, SECOND: SECOND}
    hub.has_api, hub.has_tree, hub.main_moves, hub.most_siblings = True, True, False, None
    hub.tokens, hub.links_to, hub.hash_of = {"hush-hush"}, web.url, hub_hash
    hub.script = HubScript(hub, web)
    web.script = when(is_other_range, lambda request: request.answer(403))
    headrace.save(model.tensors, web.folder / FIRST, max_shard_size="1MB")
    write(web.folder / SECOND / "below/x.safetensors", {"x": ("U8", [3])})
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_TOKEN", "hush-hush")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    return hub


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    program = find_program("minio") or pytest.skip("needs minio")
    with run_minio(program, tmp_path_factory.mktemp("minio")) as server:
        yield server


class Bucket:
    numbers = itertools.count()

    def __init__(self, minio):
        self.client = minio.client()
        self.name = f"bucket-{next(self.numbers)}"
        self.url = f"s3://{self.name}"
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def listed(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [each["Key"] for page in pages for each in page.get("Contents", [])]

    def uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])


@pytest.fixture
def bucket(minio, own_network, monkeypatch):
    for name, value in minio.variables.items():
        monkeypatch.setenv(name, value)
    bucket = Bucket(minio)
    yield bucket
    for key in bucket.listed()[:50]:
        bucket.client.delete_object(Bucket=bucket.name, Key=key)


@pytest.fixture
def gateway(minio, bucket, start_server, monkeypatch):
    """A scripted server in front of MinIO."""
    server = start_server(minio.endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    return server


NGINX = """
gzip on; gzip_types *; listen 127.0.0.1:{secure} ssl;
ssl_certificate {keys}/public.crt; ssl_certificate_key {keys}/private.key;
location /closing/ {{ alias {root}/; keepalive_timeout 0; }}
location /insecure {{ return 302 http://127.0.0.1:{plain}/model.safetensors; }}
"""


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """A folder with public.crt and private.key, for 127.0.0.1."""
    folder = tmp_path_factory.mktemp("certificate")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=tests "
    make += "-addext subjectAltName=IP:127.0.0.1 -keyout private.key -out public.crt"
    subprocess.run(make.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def nginx(web, certificate, tmp_path):
    """It serves the scripted server's folder, also over TLS with a certificate of its own."""
    program = find_program("nginx") or pytest.skip("needs nginx")
    plain, secure = free_port(), free_port()
    directives = NGINX.format(plain=plain, secure=secure, root=web.folder, keys=certificate)
    with run_nginx(program, plain, tmp_path / "nginx", web.folder, directives) as url:
        yield types.SimpleNamespace(
            url=url,
            secure_url=f"https://127.0.0.1:{secure}",
            certificate=str(certificate / "public.crt"),
        )
