"""Installs and upgrades against a real API server, under the `restricted` Pod Security level."""

from functools import partial

import pytest

from support.chart import CHART, VALUES, HelmError, Resources, helm
from support.kubernetes import api_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.create(
            "/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
        )
        for kind in ("ServiceMonitor", "PrometheusRule"):
            cluster.define_kind("monitoring.coreos.com", kind)
        yield cluster


class Release:
    def __init__(self, cluster, namespace):
        cluster.restricted_namespace(namespace)
        self.cluster, self.path = cluster, f"namespaces/{namespace}"
        self.helm = partial(helm, "--namespace", namespace, kubeconfig=cluster.kubeconfig)

    def apply(self, verb, values):
        self.helm(verb, "penchant", CHART, values=values)

    def admit_pods(self):
        """Pod Security judges only pods, and no controller runs to make them. Nor does Helm install hooks."""
        resources = Resources(
            self.helm("get", "manifest", "penchant") + self.helm("get", "hooks", "penchant")
        )
        assert {"penchant", "penchant-test"} <= resources.pods().keys()
        for name, pod in resources.pods().items():
            named = pod | {"metadata": pod["metadata"] | {"name": name}}
            self.cluster.create(f"/api/v1/{self.path}/pods", named, dryRun="All")
        if job := resources.get(("Job", "penchant-load")):
            self.cluster.create(f"/apis/batch/v1/{self.path}/jobs", job, dryRun="All")

    def listed(self, plural):
        found = self.cluster.http.get(
            f"/api/v1/{self.path}/{plural}?labelSelector=app.kubernetes.io/name=penchant"
        )
        return {each["metadata"]["name"]: each for each in found.json()["items"]}

    def secrets(self):
        return {name: secret["data"] for name, secret in self.listed("secrets").items()}


@pytest.mark.parametrize("name", VALUES)
def test_install_and_upgrade_keep_the_secrets(cluster, name):
    release = Release(cluster, f"with-{name}")
    release.apply("install", VALUES[name])
    release.admit_pods()
    secrets = release.secrets()
    assert set(secrets) == (set() if name in ("sqlite", "external") else {"penchant-keys", "penchant-redis"})
    release.apply("upgrade", VALUES[name] | {"image": {"tag": "next"}})
    assert release.secrets() == secrets


def test_a_release_can_change_its_values_and_its_data_outlives_it(cluster):
    release = Release(cluster, "changing")
    release.apply("install", {})
    claim = release.listed("persistentvolumeclaims")["penchant-store"]["metadata"]["uid"]
    for name in ("everything", "sqlite", "external", "default"):
        release.apply("upgrade", VALUES[name])
    release.helm("uninstall", "penchant")
    release.apply("install", {})
    kept = release.listed("persistentvolumeclaims")["penchant-store"]["metadata"]
    assert kept["uid"] == claim and "deletionTimestamp" not in kept


def test_the_server_does_refuse_bad_resources_and_unrestricted_pods(cluster):
    with pytest.raises(HelmError, match="must be less than or equal to cpu limit"):
        Release(cluster, "greedy").apply("install", {"resources": {"requests": {"cpu": 2}}})
    release = Release(cluster, "escalating")
    release.apply("install", {"securityContext": {"allowPrivilegeEscalation": True}})
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        release.admit_pods()
