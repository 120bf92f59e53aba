"""Bad requests, and the OpenAPI document against the server that it describes."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from penchant.records.ids import check_id, check_ids
from support.apps import make_app, running
from support.bundles import publish_random
from support.servers import Server

JSON = {"content-type": "application/json"}


SETTINGS = {"engine": "onnx", "max_rank_work": 10**8, "shortlist": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    publish_random(folder, context=True)
    publish_random(folder, name="wide", history_length=200, items=2000)
    publish_random(folder, "rtcn", name="huge", items=10_001)
    return folder


@pytest.fixture(scope="module")
def app(folder, tmp_path_factory):
    with running(make_app(folder, tmp_path_factory.mktemp("run"), **SETTINGS)) as app:
        yield app


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with Server(folder, tmp_path_factory.mktemp("run"), **SETTINGS) as server:
        yield server


ASK = '{"user_id": "u", "candidates": ["a"], %s}'
EVENT = '{"events": [{"user_id": "u", "item_id": "a", %s}]}'
BAD_REQUESTS = [
    ("score", '{"candidates": []}', 422, "user_id: this field is required"),
    *[
        ("score", f'{{"user_id": {bad}, "candidates": []}}', 422, "user_id: ")
        for bad in ("1.0", "true", "NaN")
    ],
    *[("score", f'{{"user_id": "{bad}", "candidates": []}}', 422, "user_id: ") for bad in ("", "é" * 65)],
    *[
        ("score", f'{{"user_id": "u", "candidates": ["a", {bad}]}}', 422, "candidates: at position 1")
        for bad in ("1e999", "null", "[]", '""', r'"a\u0000"', f'"{"x" * 129}"', "9" * 129)
    ],
    ("score", '{"user_id": "u", "candidates": "abc"}', 422, "candidates: expected a list"),
    ("score", ASK % '"explian": true', 422, "explian: there is no such field"),
    ("score", ASK % '"explain": 1', 422, "explain: "),
    ("score", ASK % '"context": {"devise": "phone"}', 422, "context: no model has 'devise'"),
    ("score", ASK % '"context": {"hour": "noon"}', 422, "context.hour"),
    ("score", ASK % '"context": {"hour": NaN}', 422, "context.hour"),
    ("score", ASK % '"context": {"hour": {}}', 422, "context.hour"),
    ("score", ASK % '"model": "din"', 404, "The models are: dien, huge, wide"),
    ("score", ASK % r'"model": "\ud800"', 400, "JSON"),
    ("score", ASK % f'"history": {list(range(10_001))}', 413, "history: 10,001"),
    ("score", ASK % ", ".join(f'"f{n}": 0' for n in range(2000)), 422, "2,000 wrong fields"),
    ("score", f'{{"user_id": "u", "candidates": {list(range(10_001))}}}', 413, "candidates: 10,001"),
    ("score", ASK % f'"context": {json.dumps(dict.fromkeys(range(300)))}', 422, "context: there may be 256"),
    ("rank", ASK % f'"exclude": {[None] * 10_001}'.replace("None", "null"), 413, "exclude: 10,001"),
    ("score", "[" * 100_000, 400, "JSON"),
    ("score", b'{"user_id": "\xff"}', 400, "UTF-8"),
    ("score", "", 400, "JSON"),
    ("score", "[]", 422, "the body: "),
    *[("rank", ASK % f'"k": {bad}', 422, "k: ") for bad in ("0", "true", "1.5", '"3"')],
    ("rank", f'{{"user_id": "u", "k": {10**30}, "model": "huge"}}', 413, "k: 10,001"),
    ("rank", '{"user_id": "u", "model": "wide"}', 413, "Send candidates"),
    (
        "rank",
        ASK.replace('["a"]', str(list(range(6000)))) % '"model": "wide", "k": 6000, "explain": true',
        413,
        "explain: ",
    ),
    *[
        ("events", EVENT % f'"timestamp": {bad}', 422, "events[0].timestamp: ")
        for bad in ("true", "NaN", "1e300", "-1e300", "9" * 400, '"yesterday"', '"9999-01-01"', "[]", "-9e10")
    ],
    *[
        ("events", EVENT % f'"timestamp": {date}', 422, "may be a date")
        for date in ("20260301", "20260301.0", "202603011000")
    ],
    ("events", EVENT % r'"behavior": "a\u0000"', 422, "events[0].behavior: "),
    ("events", '{"events": [' + ",".join(['{"user_id":1,"item_id":1}'] * 10_001) + "]}", 413, "events: "),
    *[(name, json.dumps({name: [{}] * 10_001}), 413, f"{name}: 10,001") for name in ("events", "items")],
    ("items", json.dumps({"items": [dict.fromkeys(range(300))]}), 413, "items[0]: there may be 256"),
    ("items", '{"items": [{"item_id": "a", "Available": false}]}', 422, "write the field available"),
    ("items", '{"items": [{"item_id": "a", "size": 1, "Size": 2}]}', 422, "'size' is there in two"),
    ("score", ASK % '"context": {"hour": 1, "Hour": 2}', 422, "context: 'hour' is there in two"),
    ("score", ASK % f'"context": {{"{"x" * 300}": 1}}', 422, "context: a name is at most"),
    ("items", '{"items": [{"item_id": "a", "available": "no"}]}', 422, "items[0].available: "),
    ("items", '{"items": [{"item_id": "a", "price": Infinity}]}', 422, "items[0].price: "),
    ("items", f'{{"items": [{{"item_id": "a", "title": "{"x" * 5000}"}}]}}', 422, "items[0].title: "),
]


@pytest.mark.parametrize(
    ("route", "body", "status", "words"), BAD_REQUESTS, ids=lambda value: ascii(value)[:24]
)
def test_a_bad_request_gets_a_short_error_that_names_the_field(app, route, body, status, words):
    response = app.http.post(f"/v1/{route}", content=body, headers=JSON)
    assert (response.status_code, list(response.json())) == (status, ["error"])
    assert words in response.json()["error"]
    assert len(response.content) < 600


def test_wrong_paths_and_methods_get_errors_of_the_same_form(app):
    assert "error" in app.http.get("/v1/scores").json()
    response = app.http.get("/v1/score")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert "percent-encode" in app.http.get("/v1/users/%ff/history").json()["error"]
    for user in ("%ff", "%00", "x" * 129):
        assert app.http.get(f"/v1/users/{user}/history").json()["error"].startswith("user_id: ")
    assert app.http.delete("/v1/users/u1/history").status_code == 405
    assert app.http.head("/healthz").status_code == 200


def test_an_offer_to_upgrade_the_protocol_is_passed_over(server):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAA"}
    for count in (1, 9000, 1):  # on one connection
        body = {"user_id": "u", "candidates": ["a" * 30] * count}
        assert len(server.http.post("/v1/score", json=body, headers=offer).json()["scores"]) == count
    assert server.http.request("CONNECT", "/").status_code == 400


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.text(max_size=140) | st.text("ab\0", max_size=140) | st.integers() | st.booleans(), max_size=4
    )
)
def test_the_quick_check_of_a_list_agrees_with_the_check_of_each_id(values):
    try:
        expected = [check_id(value) for value in values]
    except ValueError:
        with pytest.raises(ValueError, match="at position"):
            check_ids(values)
    else:
        assert check_ids(values) == expected


@pytest.mark.slow
def test_fuzzing_by_the_openapi_document_finds_no_5xx_and_no_untrue_reply(server):
    import schemathesis
    from schemathesis.specs.openapi import checks

    wanted = [
        schemathesis.checks.not_a_server_error,
        checks.status_code_conformance,
        checks.content_type_conformance,
        checks.response_schema_conformance,
        checks.negative_data_rejection,
    ]
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) >= 9
    for operation in operations:
        cases = st.one_of(*(operation.as_strategy(mode) for mode in schemathesis.GenerationMode))

        @settings(
            max_examples=60,
            deadline=None,
            derandomize=True,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(cases)
        def try_case(case):
            case.call_and_validate(checks=wanted)

        try_case()
    assert "traceback" not in server.log


@pytest.mark.slow
def test_the_docs_page_renders_under_its_policy_with_nothing_from_outside(server):
    from playwright.sync_api import sync_playwright

    from support.programs import find_program

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_program("chromium", "chromium")).new_page()
        errors, fetched = [], []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(f"{server.url}/docs")
        page.get_by_text("/v1/score").click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response("**/v1/score") as scored:
            page.get_by_role("button", name="Execute").click()
        assert scored.value.status == 200
    assert errors == []
    assert all(url.startswith((server.url, "data:")) for url in fetched)
