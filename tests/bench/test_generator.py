"""The load generator, against a small server whose behaviour is known."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest

from penchant.errors import Unavailable
from penchant_bench.speed import generator as module
from penchant_bench.speed.generator import DROPPED, Generator, Target, TimedReply, post
from penchant_bench.speed.rates import compare_rates, poisson_arrivals
from penchant_bench.speed.suites.pressure import normal_from


class Handler(BaseHTTPRequestHandler):
    """The path is the status to answer with, after the seconds in the body. /0 hangs up."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.seen.append(self.path)
        time.sleep(float(body))
        self.close_connection = self.path == "/0"
        if not self.close_connection:
            self.send_response(int(self.path[1:]))
            self.send_header("content-length", 100_000 * len(body))
            self.end_headers()
            self.wfile.write(100_000 * body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def target(server, *statuses, seconds=0):
    return Target(server.server_port, [post(f"/{status}", seconds) for status in statuses])


def test_a_closed_loop_accounts_for_every_request(server):
    with Generator(target(server, 200, 503, 0)) as generator:
        replies = generator.saturate(0.05, connections=3)
    assert sorted(f"/{reply.status}" for reply in replies) == sorted(server.seen)
    assert {reply.status for reply in replies} == {200, 503, DROPPED}


def test_an_open_loop_counts_latency_from_when_a_request_was_due(server, monkeypatch):
    monkeypatch.setattr(module, "MOST_CONNECTIONS", 1)
    with Generator(target(server, 200, seconds=0.05)) as generator:
        replies = generator.offer([0, 0.01, 0.02])
    assert [reply.due for reply in replies] == pytest.approx([0, 0.01, 0.02], abs=1e-6)
    assert replies[-1].seconds >= 3 * 0.05 - 0.02


def test_a_reply_is_read_whole(server):
    with Generator(target(server, 200, 422)) as generator:
        assert generator.exchange() == b"0" * 100_000
        with pytest.raises(Unavailable, match="status 422"):
            generator.exchange()


def test_refusals_are_not_throughput_and_errors_are_not_measured(server):
    assert compare_rates({"busy": target(server, 503)}, 0.01)["busy"]["requests/s"] == 0
    with pytest.raises(Unavailable, match="broken failed under load"):
        compare_rates({"broken": target(server, 200, 500)}, 0.01)


def test_arrivals_are_poisson():
    times = poisson_arrivals(1000, 10, start=5)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert len(times) == 10_000 and times[0] >= 5 and times[-1] <= 15
    assert sum(gap > 0.001 for gap in gaps) / len(gaps) == pytest.approx(0.368, abs=0.02)


def test_normal_means_a_run_of_quick_successes():
    replies = [TimedReply(due, 9 if due == 12 else 1, 503 if due == 5 else 200) for due in range(30)]
    assert normal_from(replies, slowest=2) == 13
    assert normal_from(replies[:22], slowest=2) is None
