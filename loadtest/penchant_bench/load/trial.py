"""One headless run of locust, in a process of its own, so that gevent's patches stay there."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from penchant.errors import Unavailable, UserError
from penchant_bench.load import LOCUSTFILE
from penchant_bench.load.api import Api
from penchant_bench.load.outcome import OUTCOME_FILE, PLAN_FILE, REPLY_SECONDS, Outcome
from penchant_bench.load.population import Plan, uninterrupted
from penchant_bench.load.profile import Profile
from penchant_bench.load.stages import Reading, mean_milliseconds, read_stages

CLOSED_CONNECTIONS, OPEN_CONNECTIONS = 8, 64  # for each process
KEEP_ALIVE_SECONDS = 20


@dataclass(frozen=True)
class TrialSettings:
    seconds: int
    connections: int | None
    processes: int


@dataclass
class LoadTrial:
    rate: float  # 0 for a closed loop
    outcome: Outcome
    stage_ms: dict[tuple[str, str], float]  # by model and stage


def run_trial(api: Api, plan: Plan, profile: Profile, settings: TrialSettings) -> LoadTrial:
    pace = f"{profile.rate:,.4g} requests a second" if profile.rate else "as fast as replies come"
    print(f"sending for {settings.seconds} s, {pace}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(prefix="penchant-load-") as name:
        folder = Path(name)
        (folder / PLAN_FILE).write_bytes(orjson.dumps(plan))
        before = _reading(api)
        _run_locust(api, folder, _flags(profile, settings))
        found = folder / OUTCOME_FILE
        outcome = Outcome.from_plain(orjson.loads(found.read_bytes())) if found.exists() else None
        if not outcome or not outcome.usages:
            raise Unavailable(f"locust failed:\n{(folder / 'log').read_text(errors='replace')[-2000:]}")
    after = _reading(api)
    return LoadTrial(profile.rate, outcome, {} if before is None else mean_milliseconds(before, after or {}))


def _reading(api: Api) -> Reading | None:
    """A gateway may hide /metrics, and the load may have ended the server. The results stand either way."""
    with suppress(UserError, Unavailable):
        return read_stages(api)
    return None


def _flags(profile: Profile, settings: TrialSettings) -> list[str]:
    usual = settings.processes * (OPEN_CONNECTIONS if profile.rate else CLOSED_CONNECTIONS)
    connections = max(settings.connections or usual, settings.processes)
    flags = [*profile.flags(), f"--users={connections}", f"--spawn-rate={connections}"]
    flags += [f"--run-time={settings.seconds}", f"--stop-timeout={REPLY_SECONDS}"]
    if settings.processes > 1:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        flags += [f"--processes={settings.processes}", "--master-bind-host=127.0.0.1"]
        flags += [f"--master-bind-port={port}", f"--master-port={port}"]
    return flags


def _run_locust(api: Api, folder: Path, flags: list[str]) -> None:
    command = [sys.executable, "-m", "locust", "-f", str(LOCUSTFILE), "--headless", "--only-summary"]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("LOCUST_")}
    with (folder / "log").open("wb") as log:
        locust = subprocess.Popen(
            [*command, f"--host={api.url}", f"--exchange={folder}", *flags],
            cwd=folder,
            env=inherited,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # Ctrl-C reaches this process alone, which then stops things in order
        )
    try:
        while not _ends_within(locust, KEEP_ALIVE_SECONDS):
            _reading(api)  # keeps the connection open, and so the replica the same
    finally:
        with uninterrupted():
            locust.terminate()
            if not _ends_within(locust, 3 * REPLY_SECONDS):
                os.killpg(locust.pid, signal.SIGKILL)
                locust.wait()


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None
