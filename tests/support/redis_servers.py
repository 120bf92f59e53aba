"""Real Redis servers on free loopback ports, and the `redis_server`, `redis_url` and `store_url` fixtures."""

import signal
import socket
import subprocess
import time
from contextlib import suppress

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from support.programs import find_program

DURABLE = ("appendonly yes", "appendfsync always")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=30):
    """The first true value of `condition()`. Errors from Redis count as not yet."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(redis.RedisError):
            if value := condition():
                return value
        time.sleep(0.02)
    raise TimeoutError(f"still not true after {seconds} s")


class RedisServer:
    """A running server that keeps its data in `folder`. `settings` are lines of redis.conf."""

    def __init__(self, folder, settings=DURABLE, *, password=None, sentinel=False):
        folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"redis://{self.address}"
        self.client = redis.Redis(
            "127.0.0.1", self.port, password=password, decode_responses=True, retry=Retry(NoBackoff(), 1)
        )
        lines = ["bind 127.0.0.1", f"port {self.port}", f'dir "{folder}"', "logfile redis.log", *settings]
        lines += [] if sentinel else ['save ""']
        lines += [f'requirepass "{password}"'] if password else []
        config = folder / "redis.conf"
        config.write_text("\n".join(lines) + "\n")
        self._command = [find_program("redis-server", "redis-server"), config, *["--sentinel"] * sentinel]
        self._start()

    def _start(self):
        self.process = subprocess.Popen(self._command)
        try:
            wait_until(self.client.ping)
        except BaseException:
            self.kill()
            raise

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.close()

    def restart(self):
        """Kill it if it runs, and start it again on the same port with its data."""
        self.kill()
        self._start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


@pytest.fixture
def redis_server(tmp_path_factory):
    """A server of the test's own, which it may freeze or kill. It loses no acknowledged write."""
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), settings=()) as server:
        yield server


@pytest.fixture
def redis_url(shared_redis):
    shared_redis.client.flushall()
    return shared_redis.url


@pytest.fixture(params=["sqlite", "redis"])
def store_url(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "redis":
        return request.getfixturevalue("redis_url")
    return f"sqlite:///{tmp_path / 'penchant.db'}"
