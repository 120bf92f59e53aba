"""The load test's traffic, checks and arithmetic, with no server."""

from collections import Counter

import orjson
import pytest

from penchant.errors import UserError
from penchant_bench.load.api import check_url, key_headers
from penchant_bench.load.outcome import GeneratorUsage, Outcome, Replies, bucket, percentile
from penchant_bench.load.population import Plan
from penchant_bench.load.profile import Profile
from penchant_bench.load.stages import mean_milliseconds
from penchant_bench.load.thresholds import Thresholds, search
from penchant_bench.load.traffic import Call, Traffic
from penchant_bench.load.trial import LoadTrial

PLAN = Plan("loadtest-0123456789ab-100", ["dien", "rtcn"], ["rtcn"], [f"i{item}" for item in range(40)])
SCORE = Call("score", {"model": "dien", "candidates": ["a", "b"]})
RANK = SCORE._replace(kind="rank")
GOOD = {"model": "dien", "scores": [0.9, 0.1], "items": ["b", "a"], "history_length": 5}


def outcome(latencies, failed=0, **usage):
    tallies = {name: Replies(Counter(counts), failed) for name, counts in latencies.items()}
    return Outcome(tallies, [], [GeneratorUsage(**{"seconds": 1.0} | usage)])


def test_traffic_is_mixed_skewed_and_spread():
    traffic = Traffic(PLAN, Profile(mix="score=6,rank=2,catalogue=1,events=1", candidates="5,100"))
    calls = [traffic.next_call() for _ in range(5000)]
    kinds = Counter(call.kind for call in calls)
    assert kinds == pytest.approx({"score": 3000, "rank": 1000, "catalogue": 500, "events": 500}, abs=250)
    assert {call.name for call in calls if call.kind == "catalogue"} == {"catalogue rtcn"}
    scoring = [call.body for call in calls if call.kind == "score"]
    assert {len(body["candidates"]) for body in scoring} == {5, 100}
    users = Counter(body["user_id"] for body in scoring)
    assert users[f"{PLAN.run}-0"] / len(scoring) == pytest.approx(0.193, abs=0.05)  # 1 / (1 + ... + 1/100)
    assert all(user.startswith(PLAN.run) for user in users)


@pytest.mark.parametrize(
    ("call", "changes", "fault"),
    [
        (SCORE, {}, None),
        (RANK, {}, None),
        (SCORE, {"scores": [0.5]}, "differ in number"),
        (SCORE, {"scores": [0.5, 1.5]}, "not a probability"),
        (SCORE, {"scores": [0.5, None]}, "wrong form"),
        (SCORE, {"model": "rtcn"}, "another model"),
        (SCORE, {"history_length": 0}, "history was not read"),
        (SCORE, {"degraded": True}, "history was not read"),
        (RANK, {"scores": [0.1, 0.9]}, "best first"),
        (RANK, {"items": ["a", "a"]}, "distinct"),
        (RANK, {"items": ["a", "z"]}, "not of the candidates"),
        (Call("events", {}), {"accepted": 0}, "not accepted"),
    ],
)
def test_replies_are_checked(call, changes, fault):
    traffic = Traffic(PLAN, Profile())
    found = traffic.fault_in(call, 200, orjson.dumps(GOOD | changes))
    assert fault in found if fault else found is None
    assert traffic.fault_in(call, 503, b"") == "status 503"
    assert traffic.fault_in(call, 200, b"<html>") == "the reply has the wrong form"


@pytest.mark.parametrize(
    "setting",
    [
        *({"mix": mix} for mix in ("score", "browse=1", "score=0", "score=-1,rank=2", "score=nan")),
        *({"candidates": counts} for counts in ("", "0", "ten", "10001")),
        {"population": 0},
        {"rate": float("nan")},
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(UserError, match=f"--{next(iter(setting))}"):
        Profile(**setting)


@pytest.mark.parametrize(
    "url", ["localhost:8000", "ftp://localhost", "http://", "http://me:secret@localhost"]
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(UserError, match="server's URL") as refusal:
        check_url(url)
    assert "secret" not in str(refusal.value)


def test_the_servers_own_variable_supplies_a_key(monkeypatch):
    monkeypatch.delenv("PENCHANT_API_KEY", raising=False)
    monkeypatch.setenv("PENCHANT_API_KEYS", "one ,two")
    assert key_headers() == {"Authorization": "Bearer one"}


def test_percentiles_keep_fractions_of_a_millisecond():
    histogram = Counter(bucket(step / 100) for step in range(1, 101))
    assert [percentile(histogram, percent) for percent in (50, 95, 99)] == [0.5, 0.95, 0.99]
    assert percentile(Counter(), 50) is None


def test_a_fast_model_cannot_hide_a_slow_one():
    mixed = outcome({"score rtcn": {1.0: 1000}, "score dien": {80.0: 2}, "rank dien": {9.0: 2}})
    assert Thresholds(p99_ms=50).missed_by(mixed) == ["the p99 of dien is 80 ms, over 50"]
    assert Thresholds(p99_ms=80).missed_by(mixed) == []


def test_failures_and_silence_miss_the_default_thresholds():
    failing = outcome({"events": {1.0: 100}}, failed=1)
    assert Thresholds().missed_by(failing) == ["1 of 100 requests failed"]
    assert Thresholds(failure_share=0.01).missed_by(failing) == []
    assert Thresholds().missed_by(outcome({})) == ["no request was sent"]
    assert Thresholds(least_rate=100).too_slow(failing.throughput)


@pytest.mark.parametrize(
    ("usage", "limit"),
    [
        ({"cpu_seconds": 0.5, "lateness": Counter({1.0: 100})}, None),
        ({"cpu_seconds": 0.95}, "95% of its core"),
        ({"lateness": Counter({8.0: 100})}, "8 ms late"),
        ({"queued": 30}, "30% of requests waited"),
    ],
)
def test_a_generator_at_its_limit_says_so(usage, limit):
    limits = outcome({"events": {10.0: 100}}, **usage).generator_limits()
    assert [limit in found for found in limits] == ([True] if limit else [])


@pytest.mark.parametrize(("knee", "found"), [(700, 687.5), (10, None)])
def test_the_search_closes_in_on_the_knee(knee, found):
    def run(rate):
        return LoadTrial(
            rate, outcome({"score dien": {5.0 if rate <= knee else 500.0: int(rate) or 1000}}), {}
        )

    trials, best = search(run, Thresholds(p99_ms=50), steps=5)
    assert len(trials) == 6
    assert (best and best.rate) == found


def test_stage_times_are_of_the_run_alone_and_of_one_replica():
    def reading(seconds, count):
        parts = {"penchant_stage_seconds_sum": seconds, "penchant_stage_seconds_count": count}
        return {("dien", "score", part, ""): value for part, value in parts.items()}

    assert mean_milliseconds(reading(9.0, 10), reading(9.5, 110)) == {("dien", "score"): 5.0}
    assert mean_milliseconds(reading(9.0, 10), reading(0.5, 110)) == {}
