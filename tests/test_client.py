import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import numpy as np
import pytest

from penchant import Client
from penchant.client import RequestRefused, ServiceError, ServiceUnavailable, StoredEvent
from penchant.errors import UserError
from support.servers import Server, eventually


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    keys = {"PENCHANT_API_KEYS": "full", "PENCHANT_SCORING_KEYS": "scoring"}
    with Server(models, tmp_path_factory.mktemp("client"), env=keys, poll_interval=0.05) as server:
        server.http.headers["Authorization"] = "Bearer full"
        yield server


def connect(server, key="full", **options):
    return Client(server.url, key=key, timeout=60, trust_env=False, **options)


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


@pytest.fixture
def pauses(monkeypatch):
    """The client's waits, which are recorded and not waited."""
    recorded = []
    monkeypatch.setattr("penchant.client.sleep", recorded.append)
    return recorded


class LosesReplies(httpx.HTTPTransport):
    """Delivers every request, but puts each of `mishaps` in the place of a reply."""

    def __init__(self, *mishaps):
        super().__init__()
        self.mishaps = list(mishaps)

    def handle_request(self, request):
        response = super().handle_request(request)
        if not self.mishaps:
            return response
        response.close()
        if isinstance(mishap := self.mishaps.pop(0), Exception):
            raise mishap
        return mishap


def busy(seconds):
    return httpx.Response(503, headers={"Retry-After": seconds, "X-Request-Id": "r1"}, json={"error": "busy"})


def test_scores_and_rankings_are_the_servers(server, client):
    client.add_event("u1", "i3")
    scored = client.score("u1", ["i1", "new"], explain=True)
    assert (
        scored.scores
        == server.post("/v1/score", user_id="u1", candidates=["i1", "new"], explain=True)["scores"]
    )
    assert (scored.model, scored.version, scored.unknown_items) == ("dien", 1, ["new"])
    assert (scored.history, np.shape(scored.attention), scored.degraded) == (["i3"], (2, 1), False)
    question = {"model": "rtcn", "history": ["i5"], "exclude": ["i6"], "candidates": ["i5", "i6", "i7"]}
    assert client.rank("u1", 5, **question, exclude_seen=True).items == ["i7"]
    assert client.rank("u1", 3).items == server.post("/v1/rank", user_id="u1", k=3)["items"]
    assert [model["name"] for model in client.models()] == ["dien", "rtcn"]


def test_ids_come_in_any_iterable(client):
    expected = client.score("7", ["1", "2"])
    for candidates in ([1, 2], range(1, 3), np.array([1, 2]), np.array(["1", "2"]), iter([np.int64(1), "2"])):
        scored = client.score(np.int64(7), candidates)
        assert (scored.scores, scored.unknown_items) == (expected.scores, ["1", "2"])
    assert client.score("u1", [2**70]).unknown_items == [str(2**70)]


def test_items_reach_the_catalogue(client):
    assert client.put_items([{"item_id": "fresh", "category": "c1"}]) == 1
    assert eventually(lambda: not client.score("u1", ["fresh"]).unknown_items)


ODD_IDS = [
    ".",
    "..",
    "a/b",
    "../models",
    "/",
    "a/history",
    "%",
    "%2F",
    "%2e",
    "a?b#c",
    " a+b\n",
    "é☕",
    2**70,
]


def test_any_id_works_in_a_path(client):
    client.add_events({"user_id": user, "item_id": at} for at, user in enumerate(ODD_IDS))
    for at, user in enumerate(ODD_IDS):
        assert [event.item_id for event in client.history(user)] == [str(at)]
        client.delete_user(user)
        assert client.history(user) == []


def test_given_timestamps_are_kept(client):
    moment = datetime(2026, 3, 1, 10, tzinfo=UTC)
    times = [moment, moment.replace(tzinfo=None), "2026-03-01T11:00+01:00", moment.timestamp()]
    client.add_events(
        {"user_id": "timed", "item_id": "a", "timestamp": at, "behavior": "buy"} for at in times
    )
    assert client.history("timed") == [StoredEvent("a", moment, "buy")]


def test_a_retry_stores_nothing_twice_and_keeps_the_order(server, pauses):
    items = [f"i{number % 7}" for number in range(500, 0, -1)]
    events = [{"user_id": "retried", "item_id": item} for item in items]
    with connect(server, transport=LosesReplies(httpx.ReadTimeout("lost"), busy("1"))) as client:
        assert client.add_events(events) == 500
        client.add_event("retried", "a")
        assert [event.item_id for event in client.history("retried")] == [*items, "a"]
    assert len(pauses) == 2
    assert "timestamp" not in events[0]


def test_impressions_are_stored_once_and_follow_a_login(server, pauses):
    before = server.metric("penchant_shown_items_total")
    with connect(server, transport=LosesReplies(httpx.ReadTimeout("lost"))) as client:
        client.add_impression("visit", np.array([1, 2]), context={"device": "phone"})
    with connect(server, transport=LosesReplies(httpx.ReadTimeout("lost"))) as client:
        ranking = client.rank("visit", 3, record=True, split_key="cookie")
        client.add_event("visit", ranking.items[0])
        client.merge("member", "visit")
        assert ([event.item_id for event in client.history("member")], client.history("visit")) == (
            ranking.items[:1],
            [],
        )
        entry = {"item_id": ranking.items[0], "timestamp": datetime.now(UTC)}
        assert client.score("x", ["i1"], history=[entry], timestamp=datetime.now(UTC)).history_length == 1
    assert server.metric("penchant_shown_items_total") == before + 5 and len(pauses) == 2


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: client.add_event("threaded", "same"), range(40)))
    assert len(client.history("threaded")) == 40


def test_retry_after_is_honoured(server, pauses):
    with connect(server, transport=LosesReplies(busy("2"), busy("soon"))) as client:
        assert client.models()
    assert 2 <= pauses[0] <= 2.5
    assert 0 < pauses[1] < 1


@pytest.mark.parametrize(("mishaps", "waits"), [([busy("1")] * 3, 2), ([busy("3600")], 0)])
def test_it_gives_up(server, pauses, mishaps, waits):
    with (
        connect(server, transport=LosesReplies(*mishaps)) as client,
        pytest.raises(ServiceUnavailable) as caught,
    ):
        client.models()
    assert (str(caught.value), caught.value.status, caught.value.request_id) == ("busy", 503, "r1")
    assert len(pauses) == waits


@pytest.mark.parametrize("listens", [False, True])
def test_a_dead_or_silent_server_is_unavailable(pauses, listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        client = Client(f"http://name:secret@{address}", timeout=0.05, trust_env=False)
        with client, pytest.raises(ServiceUnavailable, match=f"no reply from {address}") as caught:
            client.models()
    assert "secret" not in str(caught.value)
    assert (caught.value.status, len(pauses)) == (None, 2)


@pytest.mark.parametrize(
    ("key", "call", "status", "cause"),
    [
        (None, lambda client: client.models(), 401, "API key"),
        ("scoring\n", lambda client: client.history("u1"), 403, "only score"),
        ("full", lambda client: client.score("u1", ["a"], model="other"), 404, "dien, rtcn"),
        ("full", lambda client: client.score("u1", "ab"), 422, "candidates"),
        ("full", lambda client: client.add_events([{"user_id": "u1"}]), 422, "item_id"),
        ("full", lambda client: client.delete_user(""), 422, "user_id"),
        ("full", lambda client: client.delete_user(None), None, "user_id"),
        ("full", lambda client: client.score("u1", [b"a"]), None, "bytes"),
        ("full", lambda client: client.score("u1", ["a"], context={"hour": float("nan")}), None, "JSON"),
    ],
)
def test_a_mistake_is_explained_and_not_retried(server, pauses, key, call, status, cause):
    with connect(server, key) as client, pytest.raises(RequestRefused, match=cause) as caught:
        call(client)
    assert (caught.value.status, pauses) == (status, [])


def test_another_kind_of_server_is_told_apart(server):
    page = LosesReplies(httpx.Response(200, html="<h1>Welcome</h1>"))
    with connect(server, transport=page) as client, pytest.raises(ServiceError, match="Check the URL"):
        client.models()


def test_bad_settings_are_refused_without_showing_the_key():
    with pytest.raises(UserError, match="http://"):
        Client("127.0.0.1:8000")
    with pytest.raises(UserError, match="line break") as caught:
        Client(key="secret\nother")
    assert "secret" not in str(caught.value)


def test_importing_it_loads_no_engine():
    code = "import sys; from penchant import Client; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"httpx", "numpy", "numba", "onnxruntime", "pydantic"} & set(loaded.split()) == {"httpx"}
