"""A store that fails, and a server that is killed or stopped."""

import re
import resource
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import psutil
import pytest
from redis.crc import key_slot

from penchant.serving.read_limiter import READS_AT_ONCE
from support.redis_groups import cluster, sentinel_group, wait_for_replica
from support.redis_servers import RedisServer
from support.rigged_server import RIGGED
from support.servers import PENCHANT, Server, eventually
from support.traffic import connect, items, post_bytes, read_reply, traffic

ASK = {"user_id": "u1", "candidates": items(3)}
QUICK = {"engine": "onnx", "poll_interval": 0.1, "queue_timeout": 30}


def event(number, user_id="u1"):
    return {"user_id": user_id, "item_id": f"i{number}", "timestamp": 1_700_000_000 + number}


def stored(server, user_id="u1"):
    return [event["item_id"] for event in server.http.get(f"/v1/users/{user_id}/history").json()["events"]]


def score(client, _=None):
    return client.post("/v1/score", json=ASK)


def test_redis_frozen_then_killed_gives_503s_and_never_a_wrong_score(models, tmp_path):
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(tmp_path / "redis", password="hunter2"))
        url = f"redis://:hunter2@{redis.address}"
        server = stack.enter_context(Server(models, tmp_path, store=url, **QUICK))
        server.post("/v1/events", events=[event(1), event(2)])
        right = server.post("/v1/score", **ASK)["scores"]
        with traffic(server, score, pause=0.02) as replies:
            for fault in (redis.freeze, redis.kill):
                fault()
                assert score(server.http).headers["retry-after"] == "1"
                assert server.http.post("/v1/events", json={"events": [event(2)]}).status_code == 503
                eventually(lambda: server.metric("penchant_store_up") == 0)
                assert server.http.get("/readyz").json() == {"status": "ready", "store": "down"}
                assert server.post("/v1/score", **ASK, history=["i1", "i2"])["scores"] == right
            redis.restart()
            eventually(lambda: replies[-1].is_success and server.metric("penchant_store_up"))
        assert {reply.status_code for reply in replies} == {200, 503}
        assert all(reply.json()["scores"] == right for reply in replies if reply.is_success)
        assert "hunter2" not in server.log + "".join(reply.text for reply in replies)


def test_a_server_that_starts_without_its_store_is_ready_once_it_answers(models, tmp_path, redis_server):
    redis_server.kill()
    with Server(models, tmp_path, store=redis_server.url, **QUICK) as server:
        assert [server.http.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
        assert score(server.http).status_code == 503
        redis_server.restart()
        eventually(lambda: server.http.get("/readyz").is_success and score(server.http).is_success)


def test_degraded_replies_are_marked(models, tmp_path, redis_server):
    with Server(models, tmp_path, store=redis_server.url, when_store_down="degrade", **QUICK) as server:
        server.post("/v1/events", events=[event(1)])
        redis_server.kill()
        for path in ("/v1/score", "/v1/rank"):
            reply = server.post(path, **ASK)
            assert (reply["degraded"], reply["history_length"]) == (True, 0)
        assert server.http.post("/v1/events", json={"events": [event(2)]}).status_code == 503
        assert (server.metric("penchant_degraded_total"), server.metric("penchant_cold_users_total")) == (
            2,
            0,
        )
        redis_server.restart()
        eventually(lambda: "degraded" not in server.post("/v1/score", **ASK))
        assert server.post("/v1/score", **ASK)["history_length"] == 1

        redis_server.freeze()
        with ExitStack() as stack:  # more than may read at once
            crowd = [stack.enter_context(connect(server, post_bytes("/v1/score", **ASK))) for _ in range(200)]
            assert all(read_reply(connection)[1]["degraded"] for connection in crowd)


@pytest.mark.slow
@pytest.mark.parametrize("group", [sentinel_group, cluster])
def test_a_failover_needs_no_help_and_stores_no_event_twice(models, tmp_path, group):
    users = [f"u{number}" for number in range(12)]  # on every shard

    def send(*numbers):
        events = [event(number, user) for user in users for number in numbers]
        return server.http.post("/v1/events", json={"events": events}).status_code

    with group(tmp_path) as redis, Server(models, tmp_path, store=redis.url, **QUICK) as server:
        eventually(lambda: send(1) == 200)
        wait_for_replica(redis.primary)
        redis.primary.kill()
        assert send(1, 2) == 503
        eventually(lambda: send(1, 2) == 200)
        for user in users:
            assert stored(server, user) == ["i1", "i2"]
            assert server.post("/v1/score", user_id=user, candidates=["i1"])["history_length"] == 2


@pytest.mark.slow
def test_a_frozen_shard_holds_up_only_its_own_users(models, tmp_path):
    def shard(user):
        return key_slot(f"penchant:v1:default:user:{user}".encode()) // 5462

    lucky, unlucky = (next(f"u{n}" for n in range(99) if shard(f"u{n}") == wanted) for wanted in (0, 2))
    with ExitStack() as stack:
        redis = stack.enter_context(cluster(tmp_path))
        for node in (*redis.primaries, redis.replica):  # or the cluster would soon declare itself down
            node.client.config_set("cluster-node-timeout", 600_000)
        server = stack.enter_context(Server(models, tmp_path, store=redis.url, store_timeout=120, **QUICK))
        server.post("/v1/events", events=[event(1, lucky)])
        redis.primaries[2].freeze()
        stack.callback(redis.primaries[2].thaw)
        for _ in range(2 * READS_AT_ONCE):
            stack.enter_context(connect(server, post_bytes("/v1/score", user_id=unlucky, candidates=[])))
        with connect(server, post_bytes("/v1/score", **ASK, history=[])) as behind_them:
            assert read_reply(behind_them)[0] == 200
        assert server.post("/v1/score", user_id=lucky, candidates=["i1"])["history_length"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["server on sqlite", "server on redis", "redis"])
def test_kill_9_during_writes_loses_no_acknowledged_event(models, tmp_path, redis_server, victim):
    def write(client, number):
        try:
            return client.post("/v1/events", json={"events": [event(number)]}).is_success and f"i{number}"
        except httpx.TransportError:
            return False

    store = None if victim == "server on sqlite" else redis_server.url
    with Server(models, tmp_path, store=store, **QUICK) as server, traffic(server, write, 4) as written:
        eventually(lambda: sum(map(bool, written)) > 200)
        (redis_server if victim == "redis" else server).kill()
        eventually(lambda: not written[-1])
    redis_server.restart()
    with Server(models, tmp_path, store=store, **QUICK) as server:
        assert set(filter(None, written)) <= set(stored(server))


def test_a_full_disk_refuses_writes_and_keeps_reads_and_the_file_sound(models, tmp_path):
    def write(batch):
        return server.http.post("/v1/events", json={"events": [event(100 * batch + n) for n in range(100)]})

    with Server(models, tmp_path, **QUICK) as server:
        room = (tmp_path / "penchant.db-wal").stat().st_size + 200_000
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
        batch, refusal = next((n, reply) for n in range(90) if not (reply := write(n)).is_success)
        assert refusal.status_code == 503
        assert "disk" in refusal.json()["error"]
        assert stored(server) == items(100 * batch) != []
        assert server.post("/v1/score", **ASK)["history_length"] > 0
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert write(batch).is_success
    with closing(sqlite3.connect(tmp_path / "penchant.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_under_traffic_fails_readiness_and_loses_no_request(models, tmp_path, workers):
    def send(client, number):
        try:
            return (client.get("/readyz") if number % 5 == 0 else score(client)).status_code, number % 5 == 0
        except httpx.ConnectError:  # any other error is a request that was taken and lost
            return None

    with Server(models, tmp_path, workers=workers, shutdown_delay=1, **QUICK) as server:
        with traffic(server, send, 4) as outcomes:
            eventually(lambda: len(outcomes) > 50)
            assert server.stop() == 0
            eventually(lambda: None in outcomes)
        assert set(outcomes) == {(200, False), (200, True), (503, True), None}
        assert (200, False) in outcomes[outcomes.index((503, True)) + 4 :]
        assert "traceback" not in server.log.lower()


@pytest.mark.parametrize("finishes", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_sigterm_waits_for_work_in_flight_but_only_so_long(models, tmp_path, finishes):
    limit = 30 if finishes else 1
    with Server(models, tmp_path, command=RIGGED, shutdown_timeout=limit, threads=1, **QUICK) as server:
        (tmp_path / "hold").touch()
        request = post_bytes("/v1/score", user_id="u1", candidates=items(9000), history=items(20))
        with connect(server, request) as slow:
            eventually(lambda: "9000" in (tmp_path / "calls").read_text())
            server.process.terminate()
            eventually(lambda: not listening(server))
            if finishes:
                (tmp_path / "hold").unlink()
            assert read_reply(slow)[0] == (200 if finishes else 503)
        assert server.process.wait(30) == (0 if finishes else -signal.SIGALRM)


def listening(server):
    try:
        connect(server).close()
    except ConnectionError:
        return False
    return True


@pytest.mark.slow
def test_a_dead_worker_is_replaced_and_none_outlives_the_supervisor(models, tmp_path):
    with Server(models, tmp_path, workers=2, **QUICK) as server:
        supervisor = psutil.Process(server.process.pid)
        server.post("/v1/score", **ASK)
        server.http.close()
        next(child for child in supervisor.children() if "spawn_main" in str(child.cmdline())).kill()
        eventually(lambda: server.log.count("using the store") == 3)
        server.http = server.client()
        assert server.metric("penchant_requests_total", route="/v1/score") == 1
        supervisor.kill()
        eventually(lambda: not listening(server))


def workers_of(server):
    children = psutil.Process(server.process.pid).children()
    return [child for child in children if "spawn_main" in str(child.cmdline())]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["models moved away", "missing pin"])
def test_a_worker_serves_on_while_the_others_replacement_cannot_start(models, tmp_path, fault):
    folder = shutil.copytree(models, tmp_path / "models")
    with Server(folder, tmp_path, workers=2, **QUICK) as server:
        if fault == "missing pin":
            (folder / "dien" / "pin").write_text("7")
        else:
            folder.rename(tmp_path / "away")
        workers_of(server)[0].kill()
        eventually(lambda: server.process.poll() is not None or "could not start" in server.log)
        assert score(server.http).is_success
        if fault == "missing pin":
            (folder / "dien" / "pin").unlink()
        else:
            (tmp_path / "away").rename(folder)
        eventually(lambda: server.log.count("using the store") == 3)
        assert len(workers_of(server)) == 2


@pytest.mark.slow
def test_workers_and_their_counts_outlive_the_metrics_folder(models, tmp_path):
    with Server(models, tmp_path, env={"TMPDIR": str(tmp_path)}, workers=2, **QUICK) as server:
        [folder] = tmp_path.glob("penchant-metrics-*")
        folder.rename(tmp_path / "gone")  # at one stroke, as the workers soon write new files
        assert server.http.get("/metrics").is_success
        server.http.close()
        workers_of(server)[0].kill()
        eventually(lambda: server.log.count("using the store") == 3)
        server.http = server.client(headers={"connection": "close"})  # so that both workers answer
        assert all(score(server.http).is_success for _ in range(20))
        assert server.metric("penchant_requests_total", route="/v1/score") == 20


def test_pipelined_requests_meet_back_pressure_and_are_answered_in_order(models, tmp_path):
    probe = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with Server(models, tmp_path, **QUICK) as server:
        process = psutil.Process(server.process.pid)
        before = process.memory_info().rss
        with connect(server) as unread, pytest.raises(TimeoutError):
            unread.settimeout(1)
            for _ in range(500):  # 21 MB, far more than the sockets hold
                unread.sendall(probe * 1000)
                assert process.memory_info().rss < before + 30e6
        posts = [post_bytes("/v1/score", user_id="u1", candidates=[f"new{n}"]) + probe for n in range(400)]
        last = probe.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n")
        with connect(server, b"".join([*posts, last])) as patient, patient.makefile("rb") as replies:
            text = replies.read().decode()
        assert re.findall(r'"new(\d+)"', text) == [str(n) for n in range(400)]
        assert text.count("HTTP/1.1 200") == 801
        assert "traceback" not in server.log


def test_idle_connections_do_not_use_up_a_low_soft_limit_on_files(models, tmp_path):
    limited = ("sh", "-c", 'ulimit -Sn 100 && exec "$@"', "sh", *PENCHANT, "serve")
    with Server(models, tmp_path, command=limited, read_timeout=120, **QUICK) as server, ExitStack() as stack:
        for _ in range(150):
            stack.enter_context(connect(server))
        assert server.http.post("/v1/score", json=ASK, timeout=20).is_success


@pytest.mark.parametrize("on_redis", [False, True])
def test_events_without_timestamps_sent_to_two_servers_are_all_kept_in_order(
    models, tmp_path, request, on_redis
):
    def send(server, behavior):
        server.post("/v1/events", events=[{"user_id": "u1", "item_id": "a", "behavior": behavior}] * 1000)

    def behaviors():
        return [event["behavior"] for event in one.http.get("/v1/users/u1/history").json()["events"]]

    store = request.getfixturevalue("redis_server").url if on_redis else None
    with (
        Server(models, tmp_path, store=store, **QUICK) as one,
        Server(models, tmp_path, store=store, **QUICK) as two,
    ):
        send(one, "view")
        send(two, "buy")
        assert behaviors() == ["view"] * 1000 + ["buy"] * 1000
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(send, [one, two] * 2, ["cart"] * 4))
        assert behaviors()[2000:] == ["cart"] * 4000
