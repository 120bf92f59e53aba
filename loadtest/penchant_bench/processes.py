"""The programs that benchmarks start: pinned, on free loopback ports, watched, and always ended."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, NamedTuple, Self

import psutil
from redis import Redis

from penchant.errors import Unavailable, UserError
from penchant.reports.report import Row
from penchant.reports.timing import pinned

PENCHANT = (sys.executable, "-m", "penchant")
MEGABYTE = 1e6
START_SECONDS = 300
STOP_SECONDS = 10

Command = Sequence[object]


def penchant(*arguments: object, program: Any = PENCHANT, **flags: object) -> Command:
    """A flag that is None is left out, and one that is a list is repeated."""
    values = {name: value if isinstance(value, list | tuple) else [value] for name, value in flags.items()}
    named = (
        f"--{name.replace('_', '-')}={each}" for name in values for each in values[name] if each is not None
    )
    return [*program, *arguments, *named]


class Process:
    """A running program. It gets none of the user's own Penchant settings, so it never opens their store."""

    def __init__(
        self, command: Command, cores: Collection[int], variables: Mapping[str, str] | None = None
    ) -> None:
        self._command = [str(part) for part in command]
        self._folder = tempfile.TemporaryDirectory(prefix="penchant-process-")
        self._log = Path(self._folder.name, "log")
        foreign = ("PENCHANT_", "PROMETHEUS_")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
        with self._log.open("wb") as log, pinned(cores):
            self.started = perf_counter()
            self.popen = psutil.Popen(
                self._command,
                cwd=self._folder.name,
                env={**inherited, **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def await_output(self, pattern: str) -> re.Match[str]:
        while not (found := re.search(pattern, self._log.read_text(errors="replace"))):
            if self.popen.poll() is not None or perf_counter() > self.started + START_SECONDS:
                raise self._failure("did not start")
            sleep(0.01)
        return found

    def await_success(self) -> None:
        if self.popen.wait():
            raise self._failure(f"exited with {self.popen.returncode}")

    def _failure(self, what: str) -> Unavailable:
        output = self._log.read_text(errors="replace")[-2000:]
        return Unavailable(f"`{' '.join(self._command)}` {what}:\n{output}")

    def family(self) -> list[psutil.Process]:
        return [self.popen, *self.popen.children(recursive=True)]

    def resident_megabytes(self) -> float:
        return sum(member.memory_info().rss for member in self.family()) / MEGABYTE

    def proportional_megabytes(self) -> float | None:
        """A page that processes share is divided among them. Only Linux tells."""
        return (
            sum(member.memory_full_info().pss for member in self.family()) / MEGABYTE
            if psutil.LINUX
            else None
        )

    def cpu_seconds(self) -> float:
        return sum(sum(member.cpu_times()[:2]) for member in self.family())

    @contextmanager
    def watching_memory(self, interval: float) -> Iterator[list[float]]:
        """A list that gains the resident megabytes every `interval` seconds."""
        samples, done = list[float](), threading.Event()

        def watch() -> None:
            while not done.is_set():
                with suppress(psutil.NoSuchProcess):
                    samples.append(self.resident_megabytes())
                done.wait(interval)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield samples
        finally:
            done.set()
            watcher.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.popen.poll() is None:
            self.popen.terminate()
            try:
                self.popen.wait(STOP_SECONDS)
            except psutil.TimeoutExpired:
                os.killpg(self.popen.pid, signal.SIGKILL)
                self.popen.wait()
        self._folder.cleanup()


def run_to_end(command: Command, cores: Collection[int]) -> Row:
    spent = childrens_cpu_seconds()
    with Process(command, cores) as process, process.watching_memory(0.1) as megabytes:
        process.await_success()
        seconds = perf_counter() - process.started
    spent = childrens_cpu_seconds() - spent
    return {"seconds": seconds, "CPU seconds": spent, "peak MB": max(megabytes, default=None)}


def childrens_cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


class Server(NamedTuple):
    process: Process
    port: int
    ready_seconds: float

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@contextmanager
def http_server(
    command: Command, cores: Collection[int], variables: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """`command` must choose a free port, and log its URL when it is ready."""
    with Process(command, cores, variables) as process:
        port = int(process.await_output(r"on http://127\.0\.0\.1:(\d+)\D")[1])
        yield Server(process, port, perf_counter() - process.started)


def link_models(folder: Path, *bundles: Path) -> Path:
    """Make `folder` one for `--models`. Each bundle is MODELS/name or MODELS/name/version."""
    for bundle in map(Path.absolute, bundles):
        is_version = (bundle / "manifest.json").exists()
        link = folder / bundle.parent.name / bundle.name if is_version else folder / bundle.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(bundle)
    return folder


def serve(
    models: Path, cores: Collection[int], variables: Mapping[str, str] | None = None, **settings: object
) -> AbstractContextManager[Server]:
    usual: Row = {"models": models, "port": 0, "shutdown_delay": 0, "device": "cpu"}
    return http_server(penchant("serve", **usual | settings), cores, variables)


@contextmanager
def redis_server(cores: Collection[int]) -> Iterator[str]:
    """The URL of an empty Redis that saves nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with Process(
        [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""], cores
    ) as redis:
        redis.await_output("Ready to accept connections")
        yield f"redis://127.0.0.1:{port}"


def redis_bytes(url: str) -> int:
    """What it holds, without its clients' buffers."""
    with Redis.from_url(url) as redis:
        memory: Any = redis.info("memory")
    return memory["used_memory"] - memory["mem_clients_normal"]


def bytes_of_users(url: str) -> int:
    """Without the streams, which hold the items' counters. Those grow with the catalogue, not the log."""
    with Redis.from_url(url) as redis:
        keys = set(redis.scan_iter(count=1000)).difference(redis.scan_iter(count=1000, _type="stream"))
        sizes: list[Any] = [redis.memory_usage(key, 0) or 0 for key in keys]
    return sum(sizes)


def program(name: str) -> str:
    if found := shutil.which(name):
        return found
    raise UserError(f"this benchmark needs {name} on the PATH. Install Redis, or choose other suites")
