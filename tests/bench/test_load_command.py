"""`penchant load` and plain `locust`, against a real server and Redis. They assert on counts, not times."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

from penchant_bench.load import LOCUSTFILE
from support.redis_servers import RedisServer, free_port
from support.servers import PENCHANT, Server, environment, eventually

KEY = "full-key"
SMALL = ("--population=20", "--history=5", "--candidates=3,30")
LOCUST = (sys.executable, "-m", "locust", "-f", LOCUSTFILE, *SMALL)
REAL_USER = "penchant:v1:default:user:loadtest"


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis"), settings=()) as redis:
        yield redis


@pytest.fixture(scope="module")
def running(models, redis, tmp_path_factory):
    keys = {"PENCHANT_API_KEYS": KEY, "PENCHANT_SCORING_KEYS": "weak-key"}
    settings = {"store": redis.url, "store_timeout": 30, "queue_timeout": 30}
    with Server(models, tmp_path_factory.mktemp("server"), env=keys, **settings) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        server.post("/v1/events", events=[{"user_id": "loadtest", "item_id": "i1"}])
        yield server


@pytest.fixture
def server(running, redis):
    """Every test must leave the store as it found it."""
    yield running
    assert redis.client.keys("*:user:*") == [REAL_USER]
    assert redis.client.zcard(REAL_USER) == 1


@contextmanager
def started(*command, key=KEY):
    variables = environment(PENCHANT_API_KEY=key)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=variables, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def finished(*command, **options):
    with started(*command, **options) as process:
        stdout, stderr = process.communicate(timeout=180)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def load(server, folder, *flags):
    """The exit code, and each table's rows by the first two words of its title."""
    result = finished(*PENCHANT, "load", server.url, *SMALL, f"--out={folder / 'load.json'}", *flags)
    sections = json.loads((folder / "load.json").read_text())["sections"]
    assert sections, result.stderr
    assert all(table["title"] in result.stdout for table in sections[0]["parts"])
    return result.returncode, {
        table["title"].partition(",")[0]: table["rows"] for table in sections[0]["parts"]
    }


def served(server, route="/v1/score", **labels):
    return server.metric("penchant_requests_total", route=route, status="200", **labels)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_counts_are_the_servers_own(server, tmp_path, processes):
    before = {model: served(server, model=model) for model in ("dien", "rtcn")}
    events = server.metric("penchant_events_total")
    mix = "--mix=score=4,rank=2,catalogue=1,events=2"
    code, tables = load(server, tmp_path, "--seconds=2", mix, f"--processes={processes}", "--rate=150")

    assert code == 0, tables
    requests = {row["request"]: row["requests"] for row in tables["By request"]}
    assert len(requests) == 3 * 2 + 2
    assert requests["all"] < 2 * 150 * 1.5  # the processes share the rate
    assert server.metric("penchant_events_total") - events == 20 * 5 + requests["events"]
    for row in tables["By model"]:
        model = row["model"]
        assert served(server, model=model) - before.pop(model) == requests[f"score {model}"]
        assert row["requests"] == sum(requests[f"{kind} {model}"] for kind in ("score", "rank", "catalogue"))
        assert row["failed"] == 0
        assert row["encode ms"] > 0 and 0 < row["p50 ms"] <= row["p95 ms"] <= row["p99 ms"]
    assert not before
    assert server.metric("penchant_unknown_items_total") == 0


def test_latency_counts_from_when_a_request_was_due(server, tmp_path):
    """One connection cannot keep up with this rate, so the last requests are most of the run late."""
    code, tables = load(server, tmp_path, "--seconds=1", "--rate=1000000", "--connections=1", "--p99=300")
    assert code == 1
    assert tables["By request"][-1]["p99 ms"] > 500
    findings = {row["finding"]: row["detail"] for row in tables["Verdict"]}
    assert "add --connections" in findings["the generator was a limit"]
    assert "over 300" in findings["missed"]


@pytest.mark.slow
def test_a_search_reports_the_highest_rate_that_passed(server, tmp_path):
    code, tables = load(server, tmp_path, "--seconds=1", "--find-rate", "--steps=1", "--p99=60000")
    assert code == 0, tables
    closed, half = tables["The search"]
    assert half["met"]
    assert tables["Verdict"][0] == {
        "finding": "highest rate",
        "detail": f"{closed['served/s'] / 2:,.1f} requests a second",
    }


@pytest.mark.parametrize("stop", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)])
def test_an_interrupted_run_removes_its_users(server, redis, stop):
    before = served(server)
    with started(
        *PENCHANT, "load", server.url, *SMALL, "--seconds=120", "--rate=200", "--mix=score=1,events=9"
    ) as run:
        eventually(lambda: served(server) > before)
        assert len(redis.client.keys("*:user:*")) == 21
        run.send_signal(stop)
        _, stderr = run.communicate(timeout=120)
    assert run.returncode == 130
    assert "Traceback" not in stderr


def test_the_users_of_a_killed_run_can_be_removed(server):
    run = "loadtest-0123456789ab-2"
    server.post("/v1/events", events=[{"user_id": f"{run}-{user}", "item_id": "i1"} for user in range(2)])
    assert finished(*PENCHANT, "load", server.url, "--remove=loadtest").returncode == 2
    assert finished(*PENCHANT, "load", server.url, f"--remove={run}").returncode == 0


def test_a_key_that_may_only_score_is_explained(server):
    result = finished(*PENCHANT, "load", server.url, key="weak-key")
    assert result.returncode == 2
    assert "PENCHANT_API_KEY" in result.stderr
    assert "weak-key" not in result.stderr


def test_the_command_needs_neither_torch_nor_gevent():
    code = "import sys, penchant.cli, penchant_bench.load.run; penchant.cli.build_app(); print(*sys.modules)"
    modules = set(finished(sys.executable, "-c", code).stdout.split())
    assert "penchant_bench.cli" in modules
    assert not modules & {"torch", "matplotlib", "gevent", "locust"}


@pytest.mark.slow
def test_plain_locust_seeds_and_cleans_up_with_workers(server):
    port, before = free_port(), served(server)
    workers = (
        "--processes=2",
        "--master-bind-host=127.0.0.1",
        f"--master-bind-port={port}",
        f"--master-port={port}",
    )
    result = finished(*LOCUST, *workers, "--headless", "--json", "-H", server.url, "-u4", "-r4", "-t3")
    assert result.returncode == 0, result.stderr
    counts = {entry["name"]: entry["num_requests"] for entry in json.loads(result.stdout)}
    assert counts["score dien"] + counts["score rtcn"] == served(server) - before
    assert counts["events"]


@pytest.mark.slow
def test_plain_locust_runs_from_its_web_page(server, redis):
    port, before = free_port(), served(server)
    page = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
    with page, started(*LOCUST, "--web-host=127.0.0.1", f"--web-port={port}") as locust:
        assert any("web interface" in line for line in locust.stderr)
        eventually(lambda: answers(page))
        assert KEY not in page.get("/").text
        page.post("/swarm", data={"user_count": 2, "spawn_rate": 2, "host": server.url, "population": 7})
        eventually(lambda: served(server) > before)
        assert len(redis.client.keys("*:user:*")) == 8
        page.post("/stop")
        assert len(redis.client.keys("*:user:*")) == 1
        assert page.get("/stats/requests").json()["errors"] == []


def answers(page):
    try:
        return page.get("/").is_success
    except httpx.ConnectError:
        return False
