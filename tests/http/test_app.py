"""`create_app` as users extend it."""

import gzip
import json
import zlib

import pytest
from fastapi import FastAPI, HTTPException, Response
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from penchant.errors import UserError
from penchant.http.routes import FULL_KEY, CurrentExchange, HotRoute
from support.apps import make_app, running

ASK = {"user_id": "u1", "candidates": ["i1", "i2"]}
KEYS = {"PENCHANT_API_KEYS": "full"}


@pytest.fixture
def app(models, tmp_path):
    return make_app(models, tmp_path, engine="onnx", max_body_bytes=10_000)


def test_a_user_adds_a_middleware_and_routes(models, tmp_path, caplog):
    app = make_app(models, tmp_path, KEYS, engine="onnx")
    assert isinstance(app, FastAPI)

    @app.middleware("http")
    async def mark(request, call_next):
        response = await call_next(request)
        response.headers["x-shop"] = "north"
        return response

    @app.get("/shelves/{number}", dependencies=[FULL_KEY])
    def shelf(number: int):
        if number > 9:
            raise HTTPException(404, "no such shelf")
        return {"share": 1 / number}

    with running(app) as server:
        assert server.http.get("/shelves/2").status_code == 401
        server.http.headers["authorization"] = "Bearer full"
        scored = server.http.post("/v1/score", json=ASK)
        assert (len(scored.json()["scores"]), scored.headers["x-shop"]) == (2, "north")
        assert server.http.get("/shelves/2").json() == {"share": 0.5}
        assert server.http.get("/shelves/10").json() == {"error": "no such shelf"}
        assert server.http.get("/shelves/top").json()["error"].startswith("number: ")
        failed = server.http.get("/shelves/0")
        assert (failed.status_code, failed.headers["x-shop"]) == (500, "north")
        assert failed.headers["x-request-id"] in failed.json()["error"]
        assert "ZeroDivisionError" in caplog.text
        assert server.metric("penchant_requests_total", route="/shelves/{number}") == 5
        assert "/shelves/{number}" in server.http.get("/openapi.json").json()["paths"]


def test_a_hot_route_reads_its_query(app):
    async def echo(exchange: CurrentExchange, wait: bool = False) -> Response:
        return Response(str(wait))

    app.router.add_api_route("/echo", echo, methods=["POST"], route_class_override=HotRoute)
    with running(app) as server:
        assert [server.http.post(path).text for path in ("/echo", "/echo?wait=true")] == ["False", "True"]
        assert server.http.post("/echo?wait=soon").json()["error"].startswith("wait: ")
        asked, plain = (server.http.post(path, json=ASK).json() for path in ("/v1/score?a=1", "/v1/score"))
        assert asked["scores"] == plain["scores"]


def test_a_trace_joins_the_callers_and_shows_the_stages(app):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    FastAPIInstrumentor.instrument_app(app, tracer_provider=provider, exclude_spans=["receive", "send"])
    with running(app) as server:
        reply = server.http.post("/v1/score", json=ASK, headers={"traceparent": f"00-{7:032x}-{9:016x}-01"})
    *stages, request = exporter.get_finished_spans()
    assert (request.name, request.context.trace_id, request.parent.span_id) == ("POST /v1/score", 7, 9)
    assert request.attributes["penchant.model"] == "dien"
    assert {span.parent.span_id for span in stages} == {request.context.span_id}
    timed = dict(part.split(";dur=") for part in reply.headers["server-timing"].split(", "))
    assert [span.name for span in stages] == list(timed) == ["queue", "history", "encode", "score"]
    for span in stages:
        assert (span.end_time - span.start_time) / 1e6 == pytest.approx(float(timed[span.name]), abs=0.001)


def test_every_route_is_in_the_openapi_document(app):
    paths = app.openapi()["paths"]
    of_model = [
        f"/v2/models/{{model}}{version}{end}"
        for version in ("", "/versions/{version}")
        for end in ("", "/ready", "/config", "/infer")
    ]
    assert set(paths) >= {
        *("/v1/score", "/v1/rank", "/v1/events", "/v1/items", "/v1/models", "/v1/users/{user_id}/history"),
        *("/v1/users/{user_id}", "/healthz", "/readyz", "/metrics", "/v2", "/v2/health/live", *of_model),
        *("/v2/health/ready", "/", "/console/start", "/console/history", "/console/labels"),
    }
    operations = [operation for path in paths.values() for operation in path.values()]
    assert len({operation["operationId"] for operation in operations}) == len(operations)
    assert all("requestBody" in path["post"] for path in paths.values() if "post" in path)
    assert not any("security" in operation for operation in operations)
    assert paths["/v1/score"]["post"]["operationId"] == "score"


def test_settings_are_keywords_or_variables(models, tmp_path):
    env = {"PENCHANT_LOOK_BACK": "7", "PENCHANT_MAX_EVENTS": "7", "PENCHANT_PORT": "tcp://10.0.0.1:80"}
    app = make_app(str(models), tmp_path, env | {"PENCHANT_ACCESS_LOG": "true"}, engine="onnx", max_events=3)
    settings = app.state.service.settings
    assert (settings.look_back, settings.max_events, settings.access_log) == (7, 3, True)
    for wrong, words in (
        ({"stor": ""}, "no setting stor"),
        ({"engine": "x"}, "engine"),
        ({"port": -1}, "port"),
    ):
        with pytest.raises(UserError, match=words):
            make_app(models, tmp_path, **wrong)


@pytest.mark.parametrize(
    ("env", "status"), [({}, 401), (KEYS, 200), ({"PENCHANT_ALLOW_ANONYMOUS": "1"}, 200)]
)
def test_under_another_server_an_outside_address_still_needs_keys(models, tmp_path, env, status):
    app = make_app(models, tmp_path, env, engine="onnx")
    with running(app, "http://192.0.2.1") as server:  # only a name for the scope: no socket is opened
        assert server.http.get("/v1/models", headers={"authorization": "Bearer full"}).status_code == status


@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_body_may_be_compressed_within_the_limit(app, encoding, pack):
    def post(path, content):
        headers = {"content-type": "application/json", "content-encoding": encoding}
        return server.http.post(path, content=content, headers=headers)

    body = json.dumps(ASK).encode()
    with running(app) as server:
        assert post("/v1/score", pack(body)).json()["scores"] == server.post("/v1/score", **ASK)["scores"]
        assert post("/v1/items", pack(b'{"items": [{"item_id": "a"}]}')).json() == {"accepted": 1}
        assert post("/v1/score", pack(body.ljust(10_001))).status_code == 413
        for broken in (body, pack(body)[:-1], pack(body) * 2):
            assert "Content-Encoding" in post("/v1/score", broken).json()["error"]


def test_unknown_tensor_parameters_are_ignored(app):
    hints = {"parameters": {"content_type": "str", "source": "cart", "weight": 2}}
    inputs = [
        {"name": name, "shape": [len(ids)], "datatype": "BYTES", "data": ids} | hints
        for name, ids in (("user_id", ["u1"]), ("item_ids", ASK["candidates"]))
    ]
    with running(app) as server:
        reply = server.post("/v2/models/dien/infer", inputs=inputs, outputs=[{"name": "scores"} | hints])
        assert reply["outputs"][0]["data"] == server.post("/v1/score", **ASK)["scores"]
