"""The HTTP interface, on the application in this process."""

import time
from urllib.parse import quote

import numpy as np
import pytest

from penchant import Model
from penchant.http import replies
from support.apps import make_app, running
from support.bundles import publish_random
from support.servers import eventually
from support.traffic import items

T = 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    publish_random(folder, "dien", history_length=T, context=True)
    publish_random(folder, "rtcn", history_length=T)
    return folder


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with running(make_app(folder, tmp_path_factory.mktemp("run"), poll_interval=0.1)) as server:
        yield server


@pytest.fixture(scope="module")
def direct(folder):
    return {name: Model.load(folder / name, engine="onnx") for name in ("dien", "rtcn")}


def click(server, user_id, clicked, **fields):
    return server.post("/v1/events", events=[{"user_id": user_id, "item_id": i, **fields} for i in clicked])


def history_of(server, user_id):
    response = server.http.get(f"/v1/users/{quote(user_id, safe='')}/history")
    return replies.HistoryReply.model_validate_json(response.content) and response.json()["events"]


@pytest.mark.parametrize("model", ["dien", "rtcn"])
@pytest.mark.parametrize("length", [0, 1, 2, T - 1, T, T + 1])
def test_scores_match_the_model_for_stored_and_given_histories(server, direct, model, length):
    user, history, candidates = f"{model}-{length}", items(length, 50)[::-1], items(30)
    click(server, user, history)
    for given_history in (None, history):
        reply = server.post(
            "/v1/score", user_id=user, candidates=candidates, model=model, history=given_history
        )
        assert (reply["model"], reply["version"], reply["history_length"]) == (model, 1, min(length, T))
        expected = direct[model].score(user, candidates, history=history)
        np.testing.assert_allclose(reply["scores"], expected, atol=1e-5)


def test_a_reply_has_the_documented_form(server):
    response = server.http.post("/v1/score", json={"user_id": "nobody", "candidates": ["i1", "new", "new"]})
    reply = replies.ScoreReply.model_validate_json(response.content)
    assert reply.model_fields_set == {
        "request_id",
        "model",
        "version",
        "scores",
        "history_length",
        "unknown_items",
    }
    assert (reply.model, reply.unknown_items) == ("dien", ["new"])
    assert all(0 < score < 1 for score in reply.scores)
    assert response.headers["x-request-id"] == reply.request_id
    stages = [part.split(";")[0] for part in response.headers["server-timing"].split(", ")]
    assert stages == ["queue", "history", "encode", "score"]
    assert server.post("/v1/score", user_id="nobody", candidates=[])["scores"] == []


def test_a_callers_request_id_is_kept_only_if_it_is_plain(server):
    for sent, kept in (("trace-7", True), ('a"b c', False), ("x" * 200, False)):
        assert (
            server.http.get("/healthz", headers={"x-request-id": sent}).headers["x-request-id"] == sent
        ) == kept


def test_a_request_large_enough_for_a_thread_scores_alike(server, direct):
    candidates, history = items(200) * 50, items(T)
    reply = server.post("/v1/score", user_id="u1", candidates=candidates, history=history)
    np.testing.assert_allclose(
        reply["scores"], direct["dien"].score("u1", candidates, history=history), atol=1e-5
    )


def test_integers_are_ids_in_their_exact_spelling(server):
    click(server, 2**70, [2**64 + 1, -5])
    assert [event["item_id"] for event in history_of(server, str(2**70))] == [str(2**64 + 1), "-5"]
    assert server.post("/v1/score", user_id=1, candidates=[7, "i1"])["unknown_items"] == ["7"]


@pytest.mark.parametrize("user", ["a/b", "history", "a/history", "%2F", "line\nbreak\n", "é" * 64, "<b> ?#"])
def test_any_user_id_can_be_read_and_deleted(server, user):
    click(server, user, ["i1"])
    assert len(history_of(server, user)) == 1
    assert server.http.delete(f"/v1/users/{quote(user, safe='')}").json() == {"deleted": user}
    assert history_of(server, user) == []


def test_a_slash_in_a_user_id_needs_no_escape(server):
    click(server, "shop/7", ["i1"])
    assert server.http.get("/v1/users/shop/7/history").json()["user_id"] == "shop/7"


def test_events_without_timestamps_keep_their_order_within_and_between_requests(server):
    sent = items(300)[::-1]
    for batch in (sent, ["i0"], ["i0"]):
        click(server, "ordered", batch)
    assert [event["item_id"] for event in history_of(server, "ordered")] == [*sent, "i0", "i0"]


def test_every_spelling_of_one_moment_is_one_event(server):
    seconds = 1_772_359_200
    spellings = ["2026-03-01T10:00:00Z", "2026-03-01 10:00", "2026-03-01T12:00:00+02:00", str(seconds)]
    for timestamp in [*spellings, float(seconds), *(seconds * 1000**power for power in range(4))]:
        click(server, "punctual", ["i1"], timestamp=timestamp, behavior="buy")
    expected = {"item_id": "i1", "timestamp": "2026-03-01T10:00:00Z", "behavior": "buy"}
    assert history_of(server, "punctual") == [expected]


def test_one_bad_event_refuses_the_whole_request(server):
    events = [
        {"user_id": "whole", "item_id": "i1", "timestamp": time.time() + days * 86400} for days in (0, 9)
    ]
    response = server.http.post("/v1/events", json={"events": events})
    assert response.status_code == 422
    assert response.json()["error"].startswith("events[1].timestamp: ")
    assert history_of(server, "whole") == []


@pytest.mark.parametrize("model", ["dien", "rtcn"])
def test_ranking_follows_the_scores_and_leaves_out_all_that_was_seen(server, model):
    user, seen = f"ranker-{model}", items(3 * T)
    click(server, user, seen)
    scores = server.post("/v1/score", user_id=user, candidates=items(200), model=model)["scores"]
    best = [f"i{at}" for at in np.argsort(scores)[::-1]]
    unseen = [item for item in best if item not in seen]

    def rank(**fields):
        reply = server.post("/v1/rank", user_id=user, model=model, **fields)
        assert replies.RankReply(**reply).history_length == T
        return reply["items"]

    assert rank() == unseen[:10]
    assert rank(history=seen, k=10**30) == unseen
    assert rank(k=3, exclude=unseen[:2]) == unseen[2:5]
    assert rank(k=200, exclude_seen=False) == rank(k=10**30, candidates=items(200)) == best
    assert rank(k=200, candidates=items(200), exclude_seen=True) == unseen


def test_explain_gives_attention_over_the_history_used(server):
    question = {"user_id": "u1", "history": items(T + 5), "explain": True}
    for path, more in (("/v1/score", {"candidates": items(3)}), ("/v1/rank", {"k": 3})):
        reply = server.post(path, **question, **more)
        assert reply["history"] == items(T, 5)
        assert np.shape(reply["attention"]) == (3, T)
        np.testing.assert_allclose(np.sum(reply["attention"], axis=1), 1, atol=1e-4)
    assert server.post("/v1/rank", **question, model="rtcn")["attention"] is None
    assert not np.size(server.post("/v1/rank", user_id="nobody", explain=True)["attention"] or [])


def test_each_model_gets_the_context_that_it_knows(server, direct):
    context = {"device": "phone", "hour": 9}
    for model, own in (("dien", context), ("rtcn", None)):
        reply = server.post("/v1/score", user_id="u3", candidates=items(5), context=context, model=model)
        np.testing.assert_allclose(
            reply["scores"], direct[model].score("u3", items(5), context=own), atol=1e-5
        )


def test_names_are_read_like_a_files_header(server):
    def scores(*candidates, **context):
        return server.post("/v1/score", user_id="u3", candidates=candidates, context=context)["scores"]

    assert scores("i1", **{" Hour": 9}) == scores("i1", hour=9) != scores("i1")
    plain, spelled = {"item_id": "plain", "category": "c1"}, {"item_id": "spelled", "Category ": "c1"}
    server.post("/v1/items", items=[plain, spelled])
    eventually(lambda: scores("spelled") == scores("plain") != scores("never seen"))
    server.post("/v1/items", items=[{"item_id": item, "available": False} for item in ("plain", "spelled")])


def test_models_says_what_runs_and_what_a_score_means(server):
    listed = replies.ModelsReply.model_validate_json(server.http.get("/v1/models").content).models
    assert [(m.name, m.default, m.scores) for m in listed] == [
        ("dien", True, "rank_only"),
        ("rtcn", False, "rank_only"),
    ]
    assert (listed[0].engine, listed[0].precision, listed[0].context) == (
        "fused",
        "exact",
        ["device", "hour"],
    )
    assert server.metric("penchant_model_info", model="dien", engine="fused", device=listed[0].device) == 1


def test_items_are_added_and_withdrawn_while_serving(server):
    def ranked():
        return server.post("/v1/rank", user_id="u4", k=1000, model="rtcn")["items"]

    server.post("/v1/items", items=[{"item_id": "fresh", "category": "c1", "tags": ["a", 1], "big": 2**70}])
    eventually(lambda: "fresh" in ranked())
    assert server.post("/v1/items", items=[{"item_id": "fresh", "available": False}]) == {"accepted": 1}
    eventually(lambda: "fresh" not in ranked())


def test_metrics_count_what_happened(server):
    names = [
        "candidates_total",
        "unknown_items_total",
        "cold_users_total",
        "score_count",
        "stage_seconds_count",
    ]

    def counts():
        return np.array([server.metric(f"penchant_{name}", model="rtcn") for name in names])

    labels = {"route": "/v1/score", "model": "rtcn"}
    before, answered = counts(), server.metric("penchant_requests_total", status="200", **labels)
    server.post("/v1/score", user_id="nobody", candidates=["i1", "x", "y"], model="rtcn")
    assert (counts() - before).tolist() == [3, 2, 1, 1, 4]
    assert server.metric("penchant_requests_total", status="200", **labels) == answered + 1
    assert server.metric("penchant_request_seconds_count", **labels) >= answered + 1
    assert server.metric("penchant_store_up") == 1


def test_wrong_names_and_paths_add_only_a_fixed_few_series(server, caplog):
    caplog.set_level("DEBUG", "penchant")

    def series_after(numbers):
        for number in numbers:
            body = {"user_id": "u", "candidates": [], "model": f"wrong-{number}"}
            assert server.http.post("/v1/score", json=body).status_code == 404
            assert server.http.get(f"/wrong-{number}").status_code == 404
            assert server.http.get(f"/v1/users/wrong-{number}/history").status_code == 200
        server.samples()
        return len(server.samples())

    assert series_after([0]) == series_after(range(1, 101))
    assert "wrong-" not in server.http.get("/metrics").text + caplog.text
