"""Keys, foreign web pages, and uploads that are too large or too slow."""

import json
from contextlib import ExitStack, suppress

import psutil
import pytest

from penchant.http.auth import Guard
from penchant.serving.refusals import Refusal
from penchant.serving.settings import Settings
from support.servers import Server, eventually
from support.traffic import connect, post_bytes, post_head, read_reply

ASK = {"user_id": "u1", "candidates": ["i1"]}
FULL, SCORING, IN_FILE = "full-secret", "scoring-secret", "file-secret"


@pytest.fixture(scope="module")
def locked(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "keys").write_bytes(f"\ufeff{IN_FILE}\r\n\r\n".encode())
    env = {
        "PENCHANT_API_KEYS": f"other, {FULL}",
        "PENCHANT_SCORING_KEYS": SCORING,
        "PENCHANT_ACCESS_LOG": "1",
    }
    with Server(models, folder, env=env, engine="onnx", api_keys_file="keys") as server:
        yield server


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    with Server(models, tmp_path_factory.mktemp("run"), engine="onnx", read_timeout=2) as server:
        yield server


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.mark.parametrize(
    ("method", "path", "body", "with_scoring_key"),
    [
        ("POST", "/v1/score", ASK, 200),
        ("POST", "/v1/rank", ASK, 200),
        ("GET", "/v1/models", None, 200),
        ("POST", "/v1/score", ASK | {"explain": True}, 403),
        ("POST", "/v1/rank", ASK | {"explain": True}, 403),
        ("POST", "/v1/events", {"events": []}, 403),
        ("POST", "/v1/items", {"items": []}, 403),
        ("GET", "/v1/users/u1/history", None, 403),
        ("DELETE", "/v1/users/u1", None, 403),
    ],
)
def test_each_route_needs_the_right_key(locked, method, path, body, with_scoring_key):
    tries = [
        {},
        {"authorization": "Bearer"},
        bearer(FULL[:-1]),
        {"authorization": FULL},
        *map(bearer, (SCORING, FULL, IN_FILE)),
    ]
    replies = [locked.http.request(method, path, json=body, headers=headers) for headers in tries]
    assert [reply.status_code for reply in replies] == [401, 401, 401, 401, with_scoring_key, 200, 200]
    assert replies[0].headers["www-authenticate"] == "Bearer"


def test_probes_metrics_and_documents_need_no_key(locked):
    for path in ("/healthz", "/readyz", "/metrics", "/docs", "/docs/swagger-ui-bundle.js"):
        assert locked.http.get(path).status_code == 200
    paths = locked.http.get("/openapi.json").json()["paths"]
    assert "security" in paths["/v1/score"]["post"]
    assert "security" not in paths["/healthz"]["get"]


def test_the_log_carries_request_ids_and_no_keys_or_ids(locked):
    event = {"user_id": "private-user", "item_id": "private-item"}
    locked.http.post("/v1/events", json={"events": [event]}, headers=bearer(FULL))
    locked.http.get("/v1/users/private-user/history", headers=bearer("wrong-secret"))
    response = locked.http.get("/v1/users/private-user/history", headers=bearer(FULL))
    lines = [json.loads(line) for line in locked.log.splitlines()]
    [line] = [line for line in lines if line.get("request_id") == response.headers["x-request-id"]]
    assert (line["route"], line["status"]) == ("/v1/users/{user_id}/history", 200)
    assert "secret" not in locked.log
    assert "private" not in locked.log.replace(str(locked.folder), "")


def test_a_foreign_page_can_neither_read_nor_write(server):
    def status(path="/v1/models", **headers):
        return server.http.get(path, headers=headers).status_code

    assert status(host="shop.example") == status("/metrics", host="shop.example") == 403
    assert status("/readyz", host="shop.example") == status(host="localhost:1") == 200
    assert status(origin="http://shop.example") == status(origin="null") == 403
    assert status(origin="http://127.0.0.1:1") == 403
    assert status(origin=server.url) == 200
    for headers in ({}, {"content-type": "text/plain"}, {"content-type": "text/plain; application/json"}):
        assert server.http.post("/v1/events", content=b'{"events": []}', headers=headers).status_code == 400
    assert server.http.get("/v1/models").headers["cross-origin-resource-policy"] == "same-origin"


EXPOSED = {"host": "0.0.0.0", "allow_anonymous": True}
IN_CLUSTER = {"KUBERNETES_SERVICE_HOST": "10.0.0.1"}


@pytest.mark.parametrize(
    ("settings", "env", "host", "local_address", "accepted"),
    [
        ({}, {}, "[::1]:8000", "127.0.0.1", True),
        ({}, {}, "127.0.0.1.shop.example", "127.0.0.1", False),
        ({}, {}, "penchant", "127.0.0.1", False),
        ({"allowed_hosts": "a, Shop.example"}, {}, "shop.example:443", "127.0.0.1", True),
        (EXPOSED, {}, "10.1.2.3:8000", "10.1.2.3", True),
        (EXPOSED, {}, "penchant:8000", "10.1.2.3", True),
        (EXPOSED, {}, "penchant.shop.svc.cluster.local.", "10.1.2.3", True),
        (EXPOSED, {}, "shop.example", "10.1.2.3", False),
        (EXPOSED, IN_CLUSTER, "penchant.shop", "10.1.2.3", True),
        (EXPOSED, IN_CLUSTER, "shop.example", "127.0.0.1", False),
        (EXPOSED, {"PENCHANT_API_KEYS": FULL}, "shop.example", "10.1.2.3", True),
    ],
)
def test_which_host_names_are_the_servers_own(
    monkeypatch, tmp_path, settings, env, host, local_address, accepted
):
    monkeypatch.setattr("os.environ", env)
    guard = Guard(Settings(tmp_path, **settings))
    with ExitStack() as stack:
        if not accepted:
            stack.enter_context(pytest.raises(Refusal, match="--allowed-hosts"))
        guard.check_site({b"host": host.encode()}, local_address)


def test_oversized_uploads_are_refused_in_bounded_memory(server):
    with connect(server, post_head("/v1/score", f"Content-Length: {10**12}")) as declared:
        assert read_reply(declared)[0] == 413
    before = psutil.Process(server.process.pid).memory_info().rss
    with connect(server, post_head("/v1/score", "Transfer-Encoding: chunked")) as chunked:
        for _ in range(6):
            chunked.sendall(b"100000\r\n" + b" " * 0x100000 + b"\r\n")
        assert read_reply(chunked)[0] == 413
        with suppress(ConnectionError):
            for _ in range(100):
                chunked.sendall(b"100000\r\n" + b" " * 0x100000 + b"\r\n")
        assert server.post("/v1/score", **ASK)["scores"]
        assert psutil.Process(server.process.pid).memory_info().rss < before + 40e6


def test_endless_headers_and_broken_http_are_refused(server):
    refused = server.metric("penchant_refusals_total", reason="too_large")
    with connect(server, b"GET /healthz HTTP/1.1\r\nPadding: ") as endless, pytest.raises(ConnectionError):
        for _ in range(1000):
            endless.sendall(b"x" * 100_000)
    assert server.metric("penchant_refusals_total", reason="too_large") == refused + 1
    with connect(server, b"hello\r\n\r\n") as broken:
        assert read_reply(broken) == (400, {"error": "this is not a valid HTTP/1.1 request"})


def test_a_body_may_come_in_small_chunks_or_after_a_go_ahead(server):
    body = json.dumps(ASK | {"history": ["i1"] * 8000}).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    with connect(server, post_head("/v1/score", "Transfer-Encoding: chunked") + chunks) as chunked:
        assert read_reply(chunked)[0] == 200
    with connect(
        server, post_head("/v1/score", "Expect: 100-continue", f"Content-Length: {len(body)}")
    ) as polite:
        assert polite.recv(100).startswith(b"HTTP/1.1 100")
        polite.sendall(body)
        assert read_reply(polite)[0] == 200


def test_stalled_uploads_time_out_while_others_are_served(server):
    whole = post_bytes("/v1/score", **ASK)
    with ExitStack() as stack:
        idle = stack.enter_context(connect(server, whole))
        assert read_reply(idle)[0] == 200
        silent, *stalled = [stack.enter_context(connect(server, whole[:cut])) for cut in (0, 20, -3)]
        assert server.post("/v1/score", **ASK)["scores"]
        assert [read_reply(connection)[0] for connection in stalled] == [408, 408]
        assert silent.recv(1) == b""
        idle.sendall(whole)  # a connection between requests is no stalled one
        assert read_reply(idle)[0] == 200


def test_large_bodies_share_a_bounded_room_that_small_ones_do_not_need(models, tmp_path):
    most = 200_000
    almost = post_head("/v1/events", f"Content-Length: {most}") + b" " * (most - 1)
    with Server(models, tmp_path, engine="onnx", max_body_bytes=most, read_timeout=60) as server:
        with ExitStack() as stack:
            for _ in range(20):
                stack.enter_context(connect(server, almost))
            eventually(lambda: server.metric("penchant_refusals_total", reason="overloaded") >= 12)
            assert server.post("/v1/score", **ASK)["scores"]
        body = b'{"events": []}'.ljust(most)
        eventually(
            lambda: (
                server.http.post(
                    "/v1/events", content=body, headers={"content-type": "application/json"}
                ).is_success
            )
        )
