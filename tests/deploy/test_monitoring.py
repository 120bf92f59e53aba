"""The alert rules under promtool, and the dashboard's and the rules' queries against a live server."""

import json
import re
import shutil
import subprocess

import pytest
import yaml

from penchant import demo
from penchant_train.export.publishing import export
from penchant_train.models.random_weights import random_scorer
from support.chart import CHART, EVERYTHING, ROOT, render
from support.programs import find_program
from support.redis_servers import RedisServer
from support.servers import Server, eventually

ALERTS = CHART / "files" / "alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((CHART / "files" / "dashboard.json").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
VARIABLE_QUERIES = [variable["query"] for variable in DASHBOARD["templating"]["list"]]
ADDED_BY_PROMETHEUS = {"job", "namespace"}


def promtool(*arguments):
    command = [find_program("promtool", "prometheus"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def written(folder, document):
    path = folder / "document.yaml"
    path.write_text(yaml.safe_dump(document))
    return path


def series(name, values, **labels):
    pairs = ",".join(f'{label}="{value}"' for label, value in ({"job": "penchant"} | labels).items())
    return {"series": f"{name}{{{pairs}}}", "values": values}


def counter(name, before, after, **labels):
    """Rises by `before` each half minute for an hour, and then by `after`."""
    return series(name, f"0+{before}x119 {before * 120}+{after}x60", **labels)


def gauge(name, before, after, **labels):
    return series(name, f"{before}x119 {after}x60", **labels)


def requests(status, before, after, route="/v1/score"):
    return counter("penchant_requests_total", before, after, route=route, status=status)


def latency(within_50_ms, route="/v1/score"):
    """Of 100 requests after the first hour. The rest take up to 500 ms."""
    counts = {"0.05": within_50_ms, "0.5": 100, "+Inf": 100}
    name = "penchant_request_seconds_bucket"
    return [counter(name, 100, count, route=route, model="dien", le=le) for le, count in counts.items()]


def cold_users(before, after, of):
    scored = counter("penchant_stage_seconds_count", of, of, stage="score")
    return [scored, counter("penchant_cold_users_total", before, after)]


def faded_signals(requests):
    scored = counter("penchant_stage_seconds_count", requests, requests, stage="score", model="dien")
    return [scored, gauge("penchant_signals_readable", 1, 0.2, model="dien")]


def clicks(real, predicted):
    predictions = counter("penchant_predicted_clicks_total", predicted, predicted, model="dien")
    return [predictions, counter("penchant_clicks_total", predicted or real, real, model="dien")]


def purchases(real, predicted):
    labels = {"model": "dien", "outcome": "buy"}
    predictions = counter("penchant_predicted_outcomes_total", predicted, predicted, **labels)
    return [
        predictions,
        counter("penchant_outcomes_total", predicted, real, **labels),
        *clicks(900, predicted=0),
    ]


UP = series("up", "1x180", pod="a")
CASES = {
    "a few failures": (None, [requests(200, 1000, 1000), requests(503, 0, 5)]),
    "callers' mistakes": (None, [requests(200, 1000, 1000), requests(422, 0, 500)]),
    "a draining pod": (None, [requests(200, 10, 10), requests(503, 0, 10, "/readyz")]),
    "failures": ("PenchantErrors", [requests(200, 1000, 1000), requests(503, 0, 20)]),
    "failures over v2": ("PenchantErrors", [requests(500, 0, 1, "/v2/models/{model}/infer")]),
    "fast scoring": (None, latency(100)),
    "slow ranking": ("PenchantSlow", latency(95, "/v1/rank")),
    "slow scoring": ("PenchantSlow", latency(95)),
    "a blink of the store": (None, [series("penchant_store_up", "1x130 0 0 1x50")]),
    "another job's store": (None, [gauge("penchant_store_up", 1, 0, job="other")]),
    "a lost store": ("PenchantStoreLost", [gauge("penchant_store_up", 1, 0)]),
    "an emptied store": ("PenchantStoreEmptied", [gauge("penchant_store_emptied", 0, 1)]),
    "a lost shard": ("PenchantStoreLost", [counter("penchant_refusals_total", 0, 1, reason="store_down")]),
    "degraded replies": ("PenchantStoreLost", [counter("penchant_degraded_total", 0, 1)]),
    "one failed write": (None, [series("penchant_store_write_failures_total", "0x130 1x50")]),
    "a full store": ("PenchantWritesFail", [counter("penchant_store_write_failures_total", 0, 1)]),
    "a store with room": (None, [gauge("penchant_store_memory_used_ratio", 0.5, 0.7)]),
    "a filling store": ("PenchantStoreFilling", [gauge("penchant_store_memory_used_ratio", 0.7, 0.85)]),
    "a burst of writes": (None, [series("penchant_counting_backlog_seconds", "1x130 90x4 1x50")]),
    "stalled counting": ("PenchantCountingBehind", [counter("penchant_counting_backlog_seconds", 0, 30)]),
    "a quiet night": (None, faded_signals(requests=1)),
    "scoring without signals": ("PenchantSignalsFaded", faded_signals(requests=100)),
    "many cold users, as ever": (None, cold_users(60, 65, of=100)),
    "a handful of cold users": (None, cold_users(0, 1, of=1)),
    "a jump in cold users": ("PenchantColdUsersJumped", cold_users(10, 50, of=100)),
    "clicks about as predicted": (None, clicks(90, predicted=100)),
    "a handful of clicks": (None, clicks(9, predicted=1)),
    "a model that only ranks": (None, clicks(100, predicted=0)),
    "far more clicks than predicted": ("PenchantCalibrationDrifted", clicks(400, predicted=100)),
    "a purchase model, among many more clicks": (None, purchases(90, predicted=100)),
    "far more purchases than predicted": ("PenchantOutcomeDrifted", purchases(400, predicted=100)),
    "a version being copied": (None, [series("penchant_model_rejected", "0x130 1x4 0x50", model="dien")]),
    "a rejected version": ("PenchantModelRejected", [gauge("penchant_model_rejected", 0, 1, model="dien")]),
    "a lost bucket": ("PenchantModelsUnreachable", [gauge("penchant_models_up", 1, 0)]),
    "one replica down": (None, [gauge("up", 1, 0, pod="b")]),
    "every replica down": ("PenchantDown", [gauge("up", 1, 0)]),
    "every replica gone": ("PenchantDown", [series("up", "1x119 stale")]),
}


def test_each_alert_fires_for_its_trouble_alone(tmp_path):
    fired = 'group by (alertname) (count_over_time(ALERTS{alertstate="firing"}[2h]))'
    tests = [
        {
            "name": name,
            "interval": "30s",
            "input_series": inputs if alert == "PenchantDown" else [UP, *inputs],
            "promql_expr_test": [
                {"expr": fired, "eval_time": "59m", "exp_samples": []},
                {
                    "expr": fired,
                    "eval_time": "90m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                },
            ],
        }
        for name, (alert, inputs) in CASES.items()
    ]
    assert {alert for alert, _ in CASES.values()} == {None, *RULES}
    promtool("test", "rules", written(tmp_path, {"rule_files": [str(ALERTS)], "tests": tests}))


def test_the_chart_narrows_the_rules_and_ships_the_dashboard(tmp_path):
    thresholds = {"PenchantErrors": 0.5, "PenchantSlow": 0.05, "PenchantColdUsersJumped": 0.75}
    thresholds["PenchantCalibrationDrifted"] = 0.4
    thresholds |= {"PenchantStoreFilling": 0.9, "PenchantCountingBehind": 600, "PenchantSignalsFaded": 0.9}
    monitoring = EVERYTHING["monitoring"] | {"alerts": {"enabled": True, "thresholds": thresholds}}
    resources = render({"monitoring": monitoring}, release="eu")
    spec = resources["PrometheusRule", "eu-penchant-monitoring"]["spec"]
    promtool("check", "rules", written(tmp_path, spec))
    queries = {rule["alert"]: rule["expr"] for rule in spec["groups"][0]["rules"]}
    assert queries.keys() == RULES.keys()
    for query in queries.values():
        assert query.count("{") == query.count('{namespace="shop", job="eu-penchant"') > 0
    assert {alert: float(queries[alert].rpartition(">")[2]) for alert in thresholds} == thresholds
    assert json.loads(resources["ConfigMap", "eu-penchant-monitoring"]["data"]["penchant.json"]) == DASHBOARD


def test_the_dashboards_queries_parse(tmp_path):
    rules = [
        {"record": f"panel:{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(PANEL_QUERIES)
    ]
    promtool("check", "rules", written(tmp_path, {"groups": [{"name": "dashboard", "rules": rules}]}))


def test_the_compose_configuration_parses():
    promtool("check", "config", "--syntax-only", ROOT / "docker" / "prometheus.yaml")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    models = shutil.copytree(demo.MODELS, tmp_path_factory.mktemp("live") / "models")
    sales = random_scorer()
    sales.card.labels, sales.card.target = "impressions", "buy"
    export(sales, models, "sales")
    with (
        RedisServer(tmp_path_factory.mktemp("redis")) as redis,
        Server(models, tmp_path_factory.mktemp("server"), store=redis.url) as server,
    ):
        redis.client.config_set("maxmemory", "100mb")
        eventually(lambda: server.metric("penchant_store_memory_used_ratio"))
        server.post("/v1/score", user_id="u", candidates=["a"])
        server.post("/v1/rank", user_id="u", k=1)
        server.post("/v1/rank", user_id="u", k=1, model="sales", record=True)
        eventually(lambda: server.metric("penchant_predicted_outcomes_total"))
        server.http.post("/v1/score", json={})
        return server.samples()


def selects(matchers, labels):
    """Whether a series has every label named, and fits those that name no variable or failure."""
    for label, operator, value in re.findall(r'(\w+)(=~|!~|=)"([^"]*)"', matchers):
        if label in ADDED_BY_PROMETHEUS:
            continue
        if label not in labels:
            return False
        if value not in ("$model", "5..") and bool(re.fullmatch(value, labels[label])) == (operator == "!~"):
            return False
    return True


def test_every_metric_and_label_in_use_is_on_a_live_server(samples):
    queries = [*PANEL_QUERIES, *VARIABLE_QUERIES, *(rule["expr"] for rule in RULES.values())]
    used = {(query, *each) for query in queries for each in re.findall(r"(penchant_\w+)({[^}]*})?", query)}
    assert len(used) > len(PANEL_QUERIES)
    for query, name, matchers in used:
        found = [each.labels for each in samples if each.name == name and selects(matchers, each.labels)]
        assert found, f"no series is {name}{matchers}"
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \(([^)]*)\)", query))))
        assert grouped <= {*found[0], *ADDED_BY_PROMETHEUS}, query
