"""A real S3 server, SeaweedFS, on loopback."""

import json
import os
import secrets
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress

import httpx
import pytest
from obstore.store import S3Store

from support.programs import find_program
from support.quirky_s3 import QuirkyS3
from support.servers import eventually

KEY, SECRET = "made-up-key", "made-up-secret"


def variables_for(url):
    """With all of these given, a client asks no other host for credentials or a region."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
    }


def point_at(url, monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in (variables_for(url) | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)


class S3Server:
    def __init__(self, folder):
        (folder / "data").mkdir()
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [
            f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")
        ]
        with ExitStack() as held:
            sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
            ports = {name: each.getsockname()[1] for name, each in zip(names, sockets, strict=True)}
        settings = ports | {
            "dir": "data",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.ip.bind": "127.0.0.1",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        flags = [f"-{name}={value}" for name, value in settings.items()]
        command = [find_program("weed", "seaweedfs"), "-logdir=.", "server", *flags]
        with (folder / "weed.log").open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, env={"HOME": str(folder)}, stderr=log)
        self.url = f"http://127.0.0.1:{ports['s3.port']}"
        self._filer = f"http://127.0.0.1:{ports['filer.port']}"
        self.variables = variables_for(self.url)

    def make_bucket(self):
        """-> whether the server is ready"""
        assert self.process.poll() is None, "weed has exited: see weed.log"
        with suppress(httpx.TransportError), httpx.Client(trust_env=False, timeout=60) as http:
            http.get(self.url)
            return http.post(f"{self._filer}/buckets/shop/ready", files={"file": b"ready"}).is_success
        return False

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    try:
        eventually(server.make_bucket, 180)
        yield server
    finally:
        server.process.kill()
        server.process.wait()


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path):
    """An empty prefix, as an obstore client and its URL. This process and its children can reach it."""
    point_at(s3_server.url, monkeypatch, tmp_path)
    prefix = f"team/{secrets.token_hex(4)}"
    yield S3Store("shop", prefix=prefix, client_options={"allow_http": True}), f"s3://shop/{prefix}"
    s3_server.thaw()


@pytest.fixture
def quirky_s3(monkeypatch, tmp_path):
    with QuirkyS3() as server:
        point_at(f"http://127.0.0.1:{server.server_port}", monkeypatch, tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
