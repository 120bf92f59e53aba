"""Real `penchant serve` processes on free loopback ports."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families

PENCHANT = (sys.executable, "-m", "penchant")


def eventually(condition, seconds=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.03)
    return value


def environment(**variables):
    """This process's environment, less any setting of the developer's own."""
    foreign = ("PENCHANT_", "KUBERNETES_", "PROMETHEUS_")
    return {name: value for name, value in os.environ.items() if not name.startswith(foreign)} | variables


def flags(**settings):
    """`allow_anonymous=True, port=0` as `--allow-anonymous --port=0`."""
    named = {"--" + name.replace("_", "-"): value for name, value in settings.items() if value is not None}
    return [flag if value is True else f"{flag}={value}" for flag, value in named.items()]


class Service:
    """Shorthands over an HTTP client of the service."""

    http: httpx.Client

    def post(self, path, **body):
        """The reply to a request that must succeed."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum over the series that have these labels."""
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())


class Server(Service):
    """`with Server(models, tmp_path, store=url, workers=2) as server: server.http.get("/v1/models")`

    Keywords are flags of `penchant serve`. It runs in `folder`, which gets its log and its default store.
    """

    def __init__(self, models, folder, *, env=None, command=(*PENCHANT, "serve"), **settings):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._log = folder / f"server-{time.monotonic_ns()}.log"
        arguments = flags(**{"models": models, "port": 0, "shutdown_delay": 0} | settings)
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *arguments],
                cwd=folder,
                env=environment(**env or {}),
                stderr=log,
                start_new_session=True,
            )
        try:
            self.port = int(eventually(self._announced_port, 180))
        except BaseException:
            self.kill()
            raise
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = self.client()

    def _announced_port(self):
        assert self.process.poll() is None, f"the server exited with {self.process.returncode}:\n{self.log}"
        found = re.search(r"listening on http://\S+:(\d+)", self.log)
        return found and found[1]

    @property
    def log(self):
        return self._log.read_text()

    def client(self, **options):
        return httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False, **options)

    def stop(self):
        """SIGTERM, and the exit code."""
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        """`kill -9`, for its workers too."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        try:
            self.stop()
        finally:
            self.kill()
