"""The rendered containers, run as real processes. Only their addresses and folders are swapped."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from penchant import Model
from penchant_train.data.loading import Sources
from penchant_train.training.pipeline import train
from support.chart import MODEL_CLAIM, SQLITE, render
from support.impression_logs import pages, shuffled, write_log
from support.kubernetes import running
from support.programs import find_program
from support.redis_servers import free_port
from support.servers import PENCHANT, Server, environment, eventually

PROBES = ("startupProbe", "livenessProbe", "readinessProbe")
LOAD_TEST = {"loadTest": {"enabled": True, "args": ["--seconds=2", "--rate=10", "--population=5"]}}


def localised(text, swaps):
    for theirs, ours in swaps.items():
        text = text.replace(theirs, str(ours))
    return text


@contextmanager
def trial_redis(resources, folder):
    container, port = resources.container("penchant-redis"), free_port()
    program = Path(find_program(*container["command"], "redis-server"))
    variables = environment(**resources.variables(container), PATH=f"{program.parent}:{os.environ['PATH']}")
    arguments = [localised(each, {"/data": folder}) for each in resources.arguments(container)]
    probe = [localised(each, {"6379": port}) for each in container["readinessProbe"]["exec"]["command"]]
    with running([program, *arguments, "--bind", "127.0.0.1", "--port", str(port)], folder / "redis.log"):
        eventually(lambda: subprocess.run(probe, env=variables).returncode == 0)
        assert subprocess.run(probe, env=variables | {"REDISCLI_AUTH": "wrong"}).returncode != 0
        yield f"127.0.0.1:{port}"


def start_server(resources, folder, swaps):
    container = resources.container("penchant")
    variables = {name: localised(value, swaps) for name, value in resources.variables(container).items()}
    (port,) = container["ports"]
    assert (variables["PENCHANT_HOST"], variables["PENCHANT_PORT"]) == ("0.0.0.0", str(port["containerPort"]))
    variables |= {"PENCHANT_HOST": "127.0.0.1", "PENCHANT_PORT": "0"}
    command = [*PENCHANT, *resources.arguments(container)]
    return Server(None, folder, env=variables, command=command, port=None, shutdown_delay=None)


def probe_statuses(resources, server):
    container = resources.container("penchant")
    assert {container[probe]["httpGet"]["port"] for probe in PROBES} == {container["ports"][0]["name"]}
    kubelet = {"Host": "10.1.2.3:8000", "Connection": "close"}
    return [
        server.http.get(container[each]["httpGet"]["path"], headers=kubelet).status_code for each in PROBES
    ]


def run_test_hook(resources, name, server, **variables):
    container = resources.container(name)
    program = [sys.executable, *container["command"][1:]] if "command" in container else PENCHANT
    arguments = [localised(each, {"http://penchant:8000": server.url}) for each in container["args"]]
    variables = environment(**resources.variables(container) | variables)
    return subprocess.run([*program, *arguments], env=variables, capture_output=True, text=True, timeout=120)


def test_the_default_release_passes_its_probes_and_its_test_then_drains(tmp_path):
    resources = render()
    with (
        trial_redis(resources, tmp_path) as redis,
        start_server(resources, tmp_path, {"penchant-redis:6379": redis}) as server,
    ):
        assert probe_statuses(resources, server) == [200, 200, 200]
        passed = run_test_hook(resources, "penchant-test", server)
        assert passed.returncode == 0, passed.stderr
        assert [line.split()[0] for line in passed.stdout.splitlines()] == ["dien", "rtcn"]
        refused = run_test_hook(resources, "penchant-test", server, PENCHANT_API_KEYS="wrong")
        assert refused.returncode == 1 and "got 401" in refused.stderr

        scoring = {"Authorization": f"Bearer {resources.secret('penchant-keys')['scoring-keys']}"}
        assert server.http.get("/v1/models", headers=scoring).status_code == 200
        assert server.http.delete("/v1/users/u", headers=scoring).status_code == 403

        server.process.terminate()
        eventually(lambda: probe_statuses(resources, server) == [200, 200, 503])
        server.kill()


def test_own_models_on_sqlite(tmp_path, models):
    resources = render(SQLITE | {"models": MODEL_CLAIM, "auth": {"allowAnonymous": True}})
    mounts = {each["name"]: each["mountPath"] for each in resources.container("penchant")["volumeMounts"]}
    claim = tmp_path / "claim"
    claim.mkdir()
    with start_server(resources, tmp_path, {mounts["store"]: claim, mounts["models"]: models}) as server:
        assert probe_statuses(resources, server) == [200, 200, 200]
        server.post("/v1/events", events=[{"user_id": "u", "item_id": "a"}])
        assert run_test_hook(resources, "penchant-test", server).returncode == 0
        server.kill()
    assert (claim / "penchant.db").exists()


@pytest.mark.slow
def test_the_load_job(tmp_path):
    resources = render(SQLITE | LOAD_TEST)
    with start_server(resources, tmp_path, {"/data": tmp_path}) as server:
        result = run_test_hook(resources, "penchant-load", server)
        assert result.returncode == 0, result.stdout + result.stderr
        assert server.metric("penchant_requests_total", route="/v1/score", status="200") > 0
        server.kill()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_nightly_job_publishes_to_the_servers_bucket_or_fails_on_a_hold(tmp_path, bucket):
    _, url = bucket
    resources = render(
        {
            "models": {"url": url},
            "retraining": {"enabled": True, "model": "lr"},
            "auth": {"allowAnonymous": True},
        }
    )
    job, log = resources.container("penchant-train"), write_log(tmp_path / "log.csv", pages(0, 1000))
    train(Sources(log, context=["device"]), "lr", Path(url), epochs=2)
    with (
        trial_redis(resources, tmp_path) as redis,
        start_server(resources, tmp_path, swaps := {"penchant-redis:6379": redis}) as server,
    ):
        variables = {name: localised(value, swaps) for name, value in resources.variables(job).items()}
        variables = environment(**variables, PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")

        def night(rows):
            ingest = [*PENCHANT, "ingest", write_log(log, rows), "--context", "device"]
            subprocess.run(ingest, env=variables, check=True, capture_output=True)
            command = [*job["command"], *resources.arguments(job)]
            return subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)

        done = night(pages(0, 1000) + pages(1000, 1400))
        assert done.returncode == 0 and "2,000 new rows" in done.stderr, done.stderr
        eventually(lambda: server.post("/v1/score", user_id="u1", candidates=["i1"])["version"] == 2)

        server.post("/v1/items", items=[{"item_id": "i1", "title": "Renamed"}])
        done = night(shuffled(pages(1400, 1800)))
        assert done.returncode == 3 and done.stderr.endswith(f"penchant promote {url}/lr/3\n"), done.stderr
        assert Model.load(f"{url}/lr/3").catalogue.attributes("i1") == {"title": "Renamed"}
        server.kill()
