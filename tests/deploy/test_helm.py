"""What the chart renders, and what it refuses to."""

import json
import re
import tomllib
from dataclasses import fields

import pytest
import yaml

from penchant.serving.settings import Settings
from support.chart import CHART, EVERYTHING, MODEL_CLAIM, ROOT, SQLITE, VALUES, HelmError, helm, render

NGINX_BODY_SIZE = "nginx.ingress.kubernetes.io/proxy-body-size"
SET_BY_THE_CHART = {
    "models",
    "store",
    "host",
    "port",
    "allow_anonymous",
    "api_keys_file",
    "scoring_keys_file",
}


@pytest.mark.parametrize("name", VALUES)
def test_lint(name):
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, values=VALUES[name])


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        (SQLITE | {"replicaCount": 2}, "several replicas would split"),
        (SQLITE | {"autoscaling": {"enabled": True}}, "several replicas would split"),
        (SQLITE | {"store": {"url": "sqlite:////tmp/penchant.db"}}, "lose its data"),
        (SQLITE | {"store": {"url": "sqlite:////data/../tmp/penchant.db"}}, "lose its data"),
        ({"store": {"url": "redis://:hunter2@redis"}, "models": MODEL_CLAIM}, "store.existingSecret"),
        ({"store": {"url": "redis://redis"}}, "demo shop's would answer"),
        ({"settings": {"namespace": "shop"}}, "namespace demo"),
        ({"models": MODEL_CLAIM | {"demo": True}}, "both set"),
        ({"models": MODEL_CLAIM | {"initContainer": {"image": "copier"}}}, "would overwrite"),
        ({"models": MODEL_CLAIM | {"url": "s3://shop"}}, "unread"),
        ({"models": {"url": "gs://shop"}}, "url"),
        ({"retraining": {"enabled": True}}, "where the servers look"),
        ({"retraining": {"enabled": True}, "models": {"volume": {"emptyDir": {}}}}, "where the servers look"),
        (
            {"retraining": {"enabled": True}, "models": {"volume": {"hostPath": {"path": "/m"}}}},
            "different nodes",
        ),
        (SQLITE | {"retraining": {"enabled": True}, "models": MODEL_CLAIM}, "cannot read SQLite"),
        ({"auth": {"allowAnonymous": True, "existingSecret": "keys"}}, "unused"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"autoscaling": {"enabled": True, "minReplicas": 11}}, "maxReplicas"),
        ({"settings": {"device": "cuda"}}, "gpu.enabled"),
        ({"extraEnv": [{"name": "PENCHANT_STORE", "value": "sqlite:///x.db"}]}, "PENCHANT_STORE"),
        ({"settings": {"store": "sqlite:///x.db"}}, "store"),
        ({"settings": {"wrokers": 2}}, "wrokers"),
        ({"replicas": 3}, "replicas"),
        ({"store": {"url": "postgres://db"}}, "url"),
        ({"monitoring": {"alerts": {"thresholds": {"PenchantSloow": 1}}}}, "PenchantSloow"),
    ],
)
def test_refusals_give_their_reason(values, reason):
    with pytest.raises(HelmError, match=re.escape(reason)) as refusal:
        render(values)
    assert "hunter2" not in str(refusal.value)


def test_one_value_switches_to_gpus():
    resources = render({"gpu": {"enabled": True}})
    container = resources.container("penchant")
    assert container["image"].endswith("-gpu")
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert resources.variables(container)["PENCHANT_DEVICE"] == "cuda"
    assert [each["key"] for each in resources.pods()["penchant"]["spec"]["tolerations"]] == ["nvidia.com/gpu"]


def test_settings_keep_their_spelling_and_stretch_the_grace_period():
    settings = {"max-rank-work": 20_000_000_000, "access-log": True, "shutdown-delay": 20.5, "pin": "dien=3"}
    resources = render({"settings": settings})
    variables = resources.variables(resources.container("penchant"))
    spelled = [variables["PENCHANT_" + flag.upper().replace("-", "_")] for flag in settings]
    assert spelled == ["20000000000", "true", "20.5", "dien=3"]
    assert resources.pods()["penchant"]["spec"]["terminationGracePeriodSeconds"] == 46


def test_idle_connections_outlast_those_of_googles_load_balancer():
    resources = render()
    assert int(resources.variables(resources.container("penchant"))["PENCHANT_KEEP_ALIVE"]) > 600


@pytest.mark.parametrize(
    ("settings", "annotations", "limit"),
    [
        ({}, {}, str(Settings.max_body_bytes)),
        ({"max-body-bytes": 50_000_000}, {"owner": "shop"}, "50000000"),
        ({}, {NGINX_BODY_SIZE: "2m"}, "2m"),
    ],
)
def test_ingress_nginx_passes_every_body_that_the_server_takes(settings, annotations, limit):
    ingress = {"enabled": True, "host": "penchant.example.com", "annotations": annotations}
    rendered = render({"settings": settings, "ingress": ingress})["Ingress", "penchant"]
    assert rendered["metadata"]["annotations"] == annotations | {NGINX_BODY_SIZE: limit}


@pytest.mark.parametrize("release", ["shop", "penchant-" + "x" * 44])
def test_each_selector_picks_only_its_own_pods(release):
    resources = render(EVERYTHING, release)
    assert max(len(name) for _, name in resources) <= 63
    assert len(resources.pods()) == 4
    selectors = [
        (name, each["spec"].get("selector") or each["spec"]["podSelector"])
        for (kind, name), each in resources.items()
        if kind in ("Service", "Deployment", "StatefulSet", "PodDisruptionBudget", "NetworkPolicy")
    ]
    assert len(selectors) == 7
    for name, selector in selectors:
        wanted = selector.get("matchLabels", selector).items()
        assert [
            pod for pod, it in resources.pods().items() if wanted <= it["metadata"]["labels"].items()
        ] == [name]


def test_generated_secrets_differ_and_appear_nowhere_else():
    resources = render(EVERYTHING)
    generated = [*resources.secret("penchant-keys").values(), *resources.secret("penchant-redis").values()]
    assert len({*generated, render().secret("penchant-keys")["api-keys"]}) == 4
    everything = json.dumps(list(resources.values()))
    assert not any(secret in everything for secret in generated)


def test_an_external_store_brings_no_redis_claim_or_secret():
    kinds = sorted(kind for kind, _ in render(VALUES["external"]))
    assert kinds == ["CronJob", "Deployment", "Pod", "PodDisruptionBudget", "Service"]


def test_retraining_may_write_the_models_and_reach_redis_but_has_no_api_key():
    resources = render(VALUES["bucket"])
    server, trainer = resources.container("penchant"), resources.container("penchant-train")
    assert [each["envFrom"][0]["secretRef"]["name"] for each in (server, trainer)] == [
        "reads-models",
        "writes-models",
    ]
    assert trainer["args"] == ["--from=s3://shop/models/dien", "--keep-versions=14", "--epochs=1"]
    assert resources.variables(server).keys() - resources.variables(trainer) == {
        "PENCHANT_API_KEYS",
        "PENCHANT_SCORING_KEYS",
    }
    (rule,) = resources["NetworkPolicy", "penchant-redis"]["spec"]["ingress"]
    labels = resources.pods()["penchant-train"]["metadata"]["labels"].items()
    assert any(each["podSelector"]["matchLabels"].items() <= labels for each in rule["from"])
    assert f" AS {trainer['image'].rpartition('-')[2]}\n" in (ROOT / "docker" / "Dockerfile").read_text()

    volumes = render(VALUES["external"]).pods()["penchant-train"]["spec"]["volumes"]
    assert {"name": "models", "persistentVolumeClaim": {"claimName": "models"}} in volumes


def test_the_nightly_job_is_retried_unless_it_would_fail_again_and_asks_for_its_disk():
    retraining = {"enabled": True, "keepVersions": 0, "resources": {"requests": {"cpu": 1}}}
    resources = render(VALUES["bucket"] | {"retraining": retraining})
    job, trainer = (
        resources["CronJob", "penchant-train"]["spec"]["jobTemplate"],
        resources.container("penchant-train"),
    )
    drained, mistaken = job["spec"]["podFailurePolicy"]["rules"]
    assert job["spec"]["backoffLimit"] > 0
    assert (drained["action"], drained["onPodConditions"][0]["type"]) == ("Ignore", "DisruptionTarget")
    assert (mistaken["action"], mistaken["onExitCodes"]["values"]) == ("FailJob", [2, 3])
    assert trainer["resources"]["requests"] == {"cpu": 1, "ephemeral-storage": "10Gi"}
    assert trainer["args"] == ["--from=s3://shop/models/dien"]


def test_the_init_container_keeps_its_own_resources():
    own = {"requests": {"cpu": 4}}
    resources = render({"models": {"initContainer": {"image": "copier", "resources": own}}})
    (copier,) = resources.pods()["penchant"]["spec"]["initContainers"]
    assert copier["resources"] == own
    assert {"name": "models", "mountPath": "/models"} in copier["volumeMounts"]


def test_the_schema_takes_every_flag_of_the_server():
    schema = json.loads((CHART / "values.schema.json").read_text())
    names = {flag.replace("-", "_") for flag in schema["properties"]["settings"]["propertyNames"]["enum"]}
    assert names == {setting.name for setting in fields(Settings)} - SET_BY_THE_CHART


def test_the_chart_deploys_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]


def test_the_manuals_values_render():
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "deploying.md").read_text(), re.DOTALL)
    assert examples
    for example in examples:
        assert ("Deployment", "penchant") in render(yaml.safe_load(example))
