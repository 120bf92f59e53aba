"""Admission by work, and a device that fails."""

import asyncio
import time
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest

from penchant.errors import StoreUnavailable
from penchant.serving.read_limiter import READS_AT_ONCE, ReadLimiter
from penchant.serving.refusals import Refusal
from support.bundles import publish_reference
from support.rigged_server import RIGGED
from support.servers import Server, eventually
from support.traffic import connect, items, post_bytes, read_reply, traffic

HISTORY = items(100)


def ask(count):
    return {"user_id": "u1", "candidates": items(count), "history": HISTORY}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return publish_reference(tmp_path_factory.mktemp("models")).parents[1]


@pytest.fixture(scope="module")
def one_core(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with Server(reference, folder, command=RIGGED, engine="onnx", threads=1, queue_timeout=2) as server:
        yield server


@pytest.fixture
def held(one_core):
    """Its engine holds every call of 500 candidates or more, until `release`."""
    (one_core.folder / "calls").write_text("")
    (one_core.folder / "hold").touch()
    yield one_core
    release(one_core)


def release(server):
    (server.folder / "hold").unlink(missing_ok=True)


def calls(server):
    return [line.split() for line in (server.folder / "calls").read_text().splitlines()]


def refused(server, reason):
    return server.metric("penchant_refusals_total", reason=reason)


def test_a_huge_request_holds_up_neither_smaller_ones_nor_probes(held):
    with connect(held, post_bytes("/v1/score", **ask(3000))) as huge:
        eventually(lambda: calls(held))
        assert [len(held.post("/v1/score", **ask(count))["scores"]) for count in (2, 400)] == [2, 400]
        assert all(held.http.get(path).is_success for path in ("/healthz", "/readyz", "/metrics"))
        assert [thread for _, thread in calls(held)] == ["penchant-long_0", "MainThread", "penchant-short_0"]
        release(held)
        assert read_reply(huge)[0] == 200


def test_excess_is_refused_at_once_and_the_queued_at_their_deadline(held):
    before = {reason: refused(held, reason) for reason in ("overloaded", "deadline")}
    with ExitStack() as stack:
        running = stack.enter_context(connect(held, post_bytes("/v1/score", **ask(500))))
        eventually(lambda: calls(held))
        waiting = [stack.enter_context(connect(held)) for _ in range(300)]
        for connection in waiting:
            connection.sendall(post_bytes("/v1/score", **ask(1200)))
        assert {read_reply(connection)[0] for connection in waiting} == {503}
        release(held)
        assert read_reply(running)[0] == 200
    at_once, at_deadline = (refused(held, reason) - count for reason, count in before.items())
    assert at_once > 0 < at_deadline
    assert len(calls(held)) == 1


def test_work_whose_caller_has_gone_is_dropped(held):
    gone = refused(held, "caller_gone")
    with connect(held, post_bytes("/v1/score", **ask(500))) as running:
        eventually(lambda: calls(held))
        connect(held, post_bytes("/v1/score", **ask(600))).close()
        eventually(lambda: refused(held, "caller_gone") == gone + 1)
        release(held)
        assert read_reply(running)[0] == 200
    held.post("/v1/score", **ask(100))
    assert [count for count, _ in calls(held)] == ["500", "100"]


def test_a_gpu_gets_many_calls_at_once_and_its_faults_are_reported(models, tmp_path):
    with Server(models, tmp_path, command=RIGGED, env={"RIGGED_DEVICE": "cuda"}, engine="onnx") as server:
        assert server.http.get("/v1/models").json()["models"][0]["device"] == "cuda"
        (tmp_path / "calls").write_text("")
        (tmp_path / "hold").touch()
        with ExitStack() as stack:
            for _ in range(16):
                stack.enter_context(connect(server, post_bytes("/v1/score", **ask(500))))
            eventually(lambda: len(calls(server)) == 16)
            release(server)
        server.post("/v1/score", **ask(1))
        assert not any(thread == "MainThread" for _, thread in calls(server))

        for fault, health in (("passing", 200), ("fatal", 503)):
            (tmp_path / "fault").write_text(fault)
            response = server.http.post("/v1/score", json=ask(1))
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            assert server.http.get("/healthz").status_code == server.http.get("/readyz").status_code == health
        assert refused(server, "device_fault") == 2


def test_a_flood_of_tiny_requests_waits_outside_the_store_and_is_refused_as_overload():
    async def flood():
        reads, store_answers = ReadLimiter(deadline=0.4), asyncio.Event()

        async def read():
            try:
                async with reads.queue(None):
                    await store_answers.wait()
            except Refusal as refusal:
                return refusal.reason
            return "read"

        early = [asyncio.create_task(read()) for _ in range(READS_AT_ONCE + 5)]
        await asyncio.sleep(0)
        time.sleep(0.21)  # noqa: ASYNC251 (a busy loop)
        late = await read()
        await asyncio.wait(early[READS_AT_ONCE:])
        store_answers.set()
        return Counter([*await asyncio.gather(*early), late, await read()])

    assert asyncio.run(flood()) == {"read": READS_AT_ONCE + 1, "deadline": 5, "overloaded": 1}


def test_a_read_that_times_out_behind_a_slow_event_loop_is_no_outage():
    async def fail(lag):
        reads = ReadLimiter(deadline=60)
        async with reads.queue(None):
            reads.note_lag(lag)
            raise StoreUnavailable("no answer")

    with pytest.raises(StoreUnavailable):
        asyncio.run(fail(lag=0.01))
    with pytest.raises(Refusal, match="at capacity"):
        asyncio.run(fail(lag=10))


async def offer(server, request, rate, seconds):
    """Statuses of requests sent on a schedule, however slow the replies."""
    idle = []

    async def send():
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
        idle.append((reader, writer))
        assert head[9:12] == b"200" or b"retry-after: " in head
        return int(head[9:12])

    started, sent = time.monotonic(), []
    for number in range(int(rate * seconds)):
        await asyncio.sleep(started + number / rate - time.monotonic())
        sent.append(asyncio.create_task(send()))
    statuses = Counter(await asyncio.gather(*sent))
    for _, writer in idle:
        writer.close()
    return statuses


@pytest.mark.slow
@pytest.mark.exhaustive
def test_three_times_capacity_gets_only_answers_and_503s_in_flat_memory(reference, tmp_path):
    with Server(reference, tmp_path, threads=1) as server:
        server.post("/v1/events", events=[{"user_id": "u1", "item_id": item} for item in HISTORY])
        body = {"user_id": "u1", "candidates": items(500)}
        request, process = post_bytes("/v1/score", **body), psutil.Process(server.process.pid)
        # By CPU time, which other programs on the machine do not stretch.
        idle_seconds = sum(process.cpu_times()[:2])
        for _ in range(100):
            server.post("/v1/score", **body)
        capacity = 100 / (sum(process.cpu_times()[:2]) - idle_seconds)

        with traffic(server, lambda client, _: client.get("/readyz").status_code, 1, pause=0.5) as probes:
            statuses = asyncio.run(offer(server, request, 3 * capacity, 8))
            early = process.memory_info().rss
            statuses += asyncio.run(offer(server, request, 3 * capacity, 22))
        assert set(statuses) == {200, 503}
        assert set(probes) == {200}
        assert process.memory_info().rss < min(early + 20e6, 500e6)
        assert server.metric("penchant_queue_wait_seconds") == 0
        assert [len(server.post("/v1/score", **body)["scores"]) for _ in range(20)] == [500] * 20
