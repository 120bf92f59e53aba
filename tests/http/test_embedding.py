"""Inside someone's own FastAPI application, Penchant does what FastAPI's manual says."""

from typing import Annotated

import pytest
from fastapi import Depends, FastAPI, Header, HTTPException, Request, WebSocket, WebSocketDisconnect
from fastapi.dependencies.utils import get_parameterless_sub_dependant
from fastapi.responses import JSONResponse
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from starlette.middleware import Middleware

from penchant.http.routes import FULL_KEY, SCORING_KEY
from penchant.serving.refusals import Refusal
from support.apps import TestClient, make_app, running

ASK = {"user_id": "u1", "candidates": ["i1", "i2"]}
TENSORS = [
    {"name": name, "shape": [1], "datatype": "BYTES", "data": ["i1"]} for name in ("user_id", "item_ids")
]
SCORING = [
    ("/v1/score", ASK),
    ("/v1/rank", ASK | {"k": 1}),
    ("/v2/models/dien/infer", {"inputs": TENSORS}),
    ("/v2/models/dien/versions/1/infer", {"inputs": TENSORS}),
]
FULL = [
    ("/v1/events", {"events": [{"user_id": "u1", "item_id": "i1"}]}),
    ("/v1/impressions", {"impressions": [{"user_id": "u1", "items": ["i1"]}]}),
    ("/v1/score", ASK | {"explain": True}),
    ("/v1/rank", ASK | {"k": 1, "record": True}),
]
KEYS = {"PENCHANT_API_KEYS": "full"}


@pytest.fixture
def app(models, tmp_path):
    return make_app(models, tmp_path, engine="onnx")


def allowing(*roles):
    def check(x_role: Annotated[str, Header()] = ""):
        if x_role not in roles:
            raise HTTPException(401, "sign in")

    return check


def statuses(server, requests, role=""):
    return {
        server.http.post(path, json=body, headers={"x-role": role}).status_code for path, body in requests
    }


@pytest.mark.parametrize("keys", [{}, KEYS])
def test_overrides_take_the_place_of_the_keys(models, tmp_path, keys):
    app = make_app(models, tmp_path, keys, engine="onnx")
    with running(app) as server:
        app.dependency_overrides[SCORING_KEY.dependency] = allowing("guest", "admin")
        assert statuses(server, SCORING, "guest") == {200}
        assert statuses(server, FULL, "guest") == ({401, 403} if keys else {200})
        app.dependency_overrides[FULL_KEY.dependency] = allowing("admin")
        assert statuses(server, SCORING + FULL) == statuses(server, FULL, "guest") == {401}
        assert statuses(server, SCORING, "guest") == statuses(server, SCORING + FULL, "admin") == {200}


def test_an_override_may_still_ask_for_the_key(models, tmp_path):
    async def check(request: Request):
        await FULL_KEY.dependency(request)

    app = make_app(models, tmp_path, KEYS, engine="onnx")
    app.dependency_overrides = {SCORING_KEY.dependency: allowing(""), FULL_KEY.dependency: check}
    with running(app) as server:
        assert statuses(server, FULL) == {401}
        server.http.headers["authorization"] = "Bearer full"
        assert statuses(server, FULL) == {200}


def test_a_dependency_that_is_added_to_a_hot_route_runs_in_that_application_alone(app, models, tmp_path):
    for route in app.routes:
        if getattr(route, "methods", None) == {"POST"}:
            added = get_parameterless_sub_dependant(depends=Depends(allowing("admin")), path=route.path)
            route.dependant.dependencies.insert(0, added)
    with running(app) as server:
        assert statuses(server, SCORING + FULL) == {401}
        assert statuses(server, SCORING + FULL, "admin") == {200}
    with running(make_app(models, tmp_path, engine="onnx")) as server:
        assert statuses(server, SCORING + FULL) == {200}


def test_inner_middleware_and_handlers_see_the_hot_routes(app):
    seen = []

    def watch(inner):
        async def watched(scope, receive, send):
            seen.append(scope.get("path"))
            await inner(scope, receive, send)

        return watched

    app.user_middleware.append(Middleware(watch))
    app.add_exception_handler(Refusal, lambda _, refusal: JSONResponse({"why": refusal.reason}, 418))
    with running(app) as server:
        assert server.http.post("/v1/score", json=ASK | {"model": "none"}).json() == {"why": "unknown_model"}
    assert "/v1/score" in seen


@pytest.mark.parametrize("lends_its_lifespan", [False, True])
def test_a_mounted_application_becomes_ready(app, lends_its_lifespan):
    calls = []
    app.router.on_startup.append(lambda: calls.append("start"))
    app.router.on_shutdown.append(lambda: calls.append("stop"))
    shop = FastAPI(lifespan=app.router.lifespan_context if lends_its_lifespan else None)
    shop.mount("/shops/{shop}", app)
    with running(shop, "http://testserver/shops/north") as server:
        assert server.http.get("/readyz").json() == {"status": "ready", "store": "up"}
        assert statuses(server, SCORING + FULL) == {200}
        assert len(server.http.get("/v1/users/u1/history").json()["events"]) == 1
    assert calls == (["start", "stop"] if lends_its_lifespan else [])  # as for any mounted application


def test_startup_and_shutdown_hooks_run_while_the_store_is_open(app):
    seen, store = [], app.state.service.store

    async def look():
        seen.append(await store.sample_users(1))

    app.router.on_startup.append(look)
    app.router.on_shutdown.append(look)
    with running(app):
        assert len(seen) == 1
    assert len(seen) == 2


def test_a_test_client_needs_no_lifespan(app):
    client = TestClient(app)  # which runs a new event loop for each request
    assert {client.post(path, json=body).status_code for path, body in SCORING + FULL} == {200}
    assert len(client.get("/v1/users/u1/history").json()["events"]) == 1


def test_a_fault_reaches_the_handler_and_the_trace(app, monkeypatch):
    @app.exception_handler(Exception)
    async def apologise(request, error):
        return JSONResponse({"sorry": type(error).__name__}, 500)

    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    FastAPIInstrumentor.instrument_app(app, tracer_provider=provider, exclude_spans=["receive", "send"])
    monkeypatch.setattr(app.state.service.scorer, "answer", lambda *_: 1 / 0)
    with running(app) as server:
        failed = server.http.post("/v1/score", json=ASK)
    assert (failed.status_code, failed.json()) == (500, {"sorry": "ZeroDivisionError"})
    assert "x-request-id" in failed.headers
    [span] = exporter.get_finished_spans()
    assert [event.attributes["exception.type"] for event in span.events] == ["ZeroDivisionError"]


def test_a_websocket_route_may_need_a_key(models, tmp_path):
    app = make_app(models, tmp_path, KEYS, engine="onnx")

    @app.websocket("/live", dependencies=[FULL_KEY])
    async def live(socket: WebSocket):
        await socket.accept()
        await socket.send_text("hello")

    key = {"authorization": "Bearer full"}
    with running(app) as server:
        with server.http.websocket_connect("/live", headers=dict(key)) as socket:
            assert socket.receive_text() == "hello"
        for headers in ({}, key | {"origin": "https://other.example"}):
            with (
                pytest.raises(WebSocketDisconnect) as refusal,
                server.http.websocket_connect("/live", headers=headers),
            ):
                pass
            assert refusal.value.code == 1008


@pytest.mark.parametrize(
    ("prefix", "change"),
    [
        ("", lambda scope: scope.pop("raw_path", None)),
        ("", lambda scope: scope.update(raw_path=None)),
        ("/old", lambda scope: scope.update(path=scope.get("path", "").removeprefix("/old"))),
    ],
)
def test_ids_in_paths_survive_other_servers_and_middleware(app, prefix, change):
    def rewrite(inner):
        async def rewritten(scope, receive, send):
            change(scope)
            await inner(scope, receive, send)

        return rewritten

    app.add_middleware(rewrite)
    with running(app) as server:
        server.post(f"{prefix}/v1/events", events=[{"user_id": "é/5%", "item_id": "i1"}])
        history = server.http.get(f"{prefix}/v1/users/%C3%A9%2F5%25/history").json()
        assert (history["user_id"], len(history["events"])) == ("é/5%", 1)
