"""A real S3 server on loopback (SeaweedFS), and a proxy that makes it slow or unreliable.

def test_something(s3, s3_url): ...         # fixtures, registered in conftest.py

with Server() as server, Proxy(server, delay=0.02) as proxy:     # without pytest
    os.environ.update(proxy.environ)
    st.save(tree, server.url("ckpt"))
"""

import atexit
import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

TOOLS = Path(__file__).resolve().parents[1] / ".tools"
BUCKET, KEY, SECRET, REGION = "bucket", "test", "test", "us-east-1"
# The bucket "127" under this domain has the host 127.0.0.2, so no name is ever looked up.
DOMAIN = "0.0.2"


class Unavailable(Exception):
    """A program that a test needs cannot be installed here."""


def unavailable(reason):
    """Skip the running test, or fail it where every test must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))


def install(package="seaweedfs", program="weed"):
    """The path of a program, installed from conda-forge on first use."""
    path = TOOLS / package / "bin" / program
    TOOLS.mkdir(exist_ok=True)
    with open(TOOLS / f"{package}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():
            return path
        conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
        if conda is None:
            raise Unavailable(f"Installing {package} needs micromamba, mamba or conda")
        command = [conda, "create", "-y", "-q", "-p", path.parents[1]]
        command += ["--override-channels", "-c", "conda-forge", package]
        done = subprocess.run(command, capture_output=True, text=True)
        if not path.exists():
            raise Unavailable(f"{package} could not be installed: {done.stderr[-500:]}")
        return path


def _free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def _certify(folder):
    """A certificate for 127.0.0.1 that no machine trusts, or None without openssl."""
    if not shutil.which("openssl"):
        return None
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=s3"
    command += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    done = subprocess.run(command.split(), cwd=folder, capture_output=True)
    return None if done.returncode else folder / "cert.pem"


class _Endpoint:
    port: int

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def environ(self):
        """The variables that lead a client here, and nowhere else."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Server(_Endpoint):
    """SeaweedFS with one bucket. It checks signatures, and its data goes when it is closed."""

    def __init__(self, folder=None):
        weed = install()
        self.folder = Path(tempfile.mkdtemp(prefix="s3-", dir=folder))
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        user["actions"] = ["Admin", "Read", "Write", "List"]
        (self.folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        names = [f"{part}.port" for part in ("s3", "master", "volume", "filer")]
        self.tls_port, *ports = _free_ports(9)
        flags = dict(zip(names + [f"{n}.grpc" for n in names], ports, strict=True))
        self.port, self.certificate = flags["s3.port"], _certify(self.folder)
        if self.certificate:
            flags |= {"s3.port.https": self.tls_port, "s3.cert.file": self.certificate}
            flags |= {"s3.key.file": self.folder / "key.pem"}
        self._sockets = [  # no flag moves these into the folder
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{flags[f'{name}.grpc']}.sock")
            for name in names
        ]
        flags |= {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 4096,
            "volume.max": 64,
            "volume.minFreeSpace": "100MiB",
            "volume.preStopSeconds": 0,
            "filer": "true",
            "filer.localSocket": self.folder / "filer.sock",
            "s3": "true",
            "s3.config": self.folder / "s3.json",
            "s3.domainName": DOMAIN,
            "s3.iam": "false",
            "s3.port.iceberg": 0,
            "s3.localSocket": self.folder / "s3.sock",
        }
        command = [weed, f"-logdir={self.folder}", "server"]
        command += [f"-{flag}={value}" for flag, value in flags.items()]
        if setpriv := shutil.which("setpriv"):  # so that it ends even if this process is killed
            command = [setpriv, "--pdeathsig", "KILL", *command]
        env = {"HOME": str(self.folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=env, stdout=log, stderr=log
            )
        try:
            self._wait()
        except BaseException:
            self.close()
            raise

    def _wait(self):
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        self.client = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name=REGION,
            config=Config(retries={"total_max_attempts": 1}, proxies={}),
        )
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(BotoCoreError, ClientError):
                self.client.create_bucket(Bucket=BUCKET)
            with suppress(BotoCoreError, ClientError):
                for _ in range(2):  # the second waits for the server's 15 seconds of warming up
                    self.client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 4096)
                self.client.delete_object(Bucket=BUCKET, Key="ready")
                return
            time.sleep(0.1)
        raise RuntimeError(f"SeaweedFS did not start:\n{(self.folder / 'log').read_text()[-3000:]}")

    def url(self, name=None):
        """The URL of `name` in the bucket, or of a new place."""
        return f"s3://{BUCKET}/{name or secrets.token_hex(6)}"

    def keys(self, url):
        """The objects under `url`, relative to it, as boto3 lists them."""
        prefix = url.removeprefix(f"s3://{BUCKET}/").rstrip("/") + "/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return sorted(o["Key"][len(prefix) :] for page in pages for o in page.get("Contents", ()))

    def get(self, url):
        key = url.removeprefix(f"s3://{BUCKET}/")
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def put(self, url, data):
        """Write the object at `url`, or delete it if `data` is None."""
        key = url.removeprefix(f"s3://{BUCKET}/")
        if data is None:
            self.client.delete_object(Bucket=BUCKET, Key=key)
        else:
            self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def close(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
        for file in self._sockets:
            file.unlink(missing_ok=True)


class Request(NamedTuple):
    method: str
    target: str
    headers: dict
    time: float


class Proxy(_Endpoint):
    """Passes requests on to `server`, each after `delay` seconds. Both attributes may be changed.

    `fault(request)` says what becomes of a request: None lets it pass, a status such as 503 is
    answered in the server's place, "drop" hangs up before the server sees it, "lose" hangs up
    after the server has carried it out, and "cut" hangs up in the middle of the answer.
    `requests` lists all that came, and `downloaded` counts the bytes of the answers.
    """

    def __init__(self, server, delay=0.0, fault=lambda request: None, host="127.0.0.1"):
        self.delay, self.fault, self.requests, self.downloaded = delay, fault, [], 0
        self._server, self._lock, self._sockets = server.port, threading.Lock(), set()
        self._listener = socket.create_server((host, 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with (
            suppress(OSError),
            client,
            client.makefile("rb") as stream,
            socket.create_connection(("127.0.0.1", self._server)) as server,
        ):
            for side in (client, server):
                side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.add(client)
            fate = [None]
            threading.Thread(target=self._answer, args=(server, client, fate), daemon=True).start()
            try:
                while self._forward(stream, client, server, fate):
                    pass
            finally:
                self._sockets.discard(client)
                _hang_up(client, server)

    def _forward(self, stream, client, server, fate):
        lines = []
        while (line := stream.readline()).strip():
            lines.append(line)
        if not line:
            return False
        method, target, _ = lines[0].decode().split(" ")
        pairs = (line.decode().partition(":") for line in lines[1:])
        request = Request(
            method, target, {k.lower(): v.strip() for k, _, v in pairs}, time.monotonic()
        )
        with self._lock:
            self.requests.append(request)
            fate[0] = self.fault(request)
        if fate[0] == "drop":
            return False
        time.sleep(self.delay)
        passes = not isinstance(fate[0], int)
        if passes:
            server.sendall(b"".join(lines) + b"\r\n")
        elif "expect" in request.headers:
            client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        left = int(request.headers.get("content-length", 0))
        while left:
            if not (data := stream.read(min(left, 1 << 20))):
                return False
            left -= len(data)
            if passes:
                server.sendall(data)
        if not passes:
            client.sendall(b"HTTP/1.1 %d Fault\r\nContent-Length: 0\r\n\r\n" % fate[0])
        return True

    def _answer(self, server, client, fate):
        buffer = memoryview(bytearray(1 << 20))
        with suppress(OSError):
            while size := server.recv_into(buffer):
                if fate[0] and buffer[:12] != b"HTTP/1.1 100":
                    client.sendall(buffer[: size - 1 if fate[0] == "cut" else 0])
                    break
                with self._lock:
                    self.downloaded += size
                client.sendall(buffer[:size])
        _hang_up(client, server)

    def close(self):
        _hang_up(self._listener, *list(self._sockets))
        self._listener.close()


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


_shared = []


def shared_server():
    """One server for all the tests of this process, however many modules import the fixtures."""
    if not _shared:
        try:
            _shared.append(Server())
        except Unavailable as reason:
            unavailable(reason)
        atexit.register(_shared[0].close)
    return _shared[0]


@pytest.fixture
def s3(monkeypatch):
    """The server, with the environment pointing at it."""
    server = shared_server()
    for name, value in server.environ.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def s3_url(s3):
    """Where a test's checkpoint goes in the bucket. Nothing is there yet."""
    return s3.url()


@pytest.fixture
def proxy(s3, monkeypatch):
    """A proxy in front of the server, with the environment pointing at it."""
    with Proxy(s3) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint)
        yield running
