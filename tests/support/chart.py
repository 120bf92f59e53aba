"""Helm, the chart's rendered resources, and its containers run as local processes."""

import base64
import json
import re
import subprocess
from pathlib import Path

import yaml

from support.programs import find_program
from support.servers import environment

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm" / "penchant"

MODEL_CLAIM = {"volume": {"persistentVolumeClaim": {"claimName": "models", "readOnly": True}}}
SQLITE = {"replicaCount": 1, "store": {"url": "sqlite:////data/penchant.db"}}
EVERYTHING = {
    "gpu": {"enabled": True, "runtimeClassName": "nvidia"},
    "models": {
        "initContainer": {
            "image": "my-models:7",
            "command": ["cp", "-r", "/bundles/.", "/models"],
            "volumeMounts": [{"name": "credentials", "mountPath": "/credentials"}],
        }
    },
    "settings": {"workers": 2, "split": "dien=90,rtcn=10"},
    "autoscaling": {"enabled": True},
    "ingress": {"enabled": True, "host": "penchant.example.com", "className": "web", "tlsSecret": "site"},
    "networkPolicy": {"enabled": True, "from": [{"namespaceSelector": {"matchLabels": {"team": "shop"}}}]},
    "monitoring": {
        "serviceMonitor": {"enabled": True},
        "alerts": {"enabled": True, "thresholds": {"PenchantSlow": 0.05}},
        "dashboard": {"enabled": True},
        "labels": {"release": "prometheus"},
    },
    "loadTest": {"enabled": True},
    "imagePullSecrets": [{"name": "registry"}],
    "podLabels": {"team": "shop"},
    "podAnnotations": {"owner": "shop"},
    "nodeSelector": {"pool": "scoring"},
    "tolerations": [{"key": "scoring", "operator": "Exists"}],
    "extraEnv": [{"name": "TZ", "value": "UTC"}],
    "extraVolumes": [{"name": "credentials", "secret": {"secretName": "bucket"}}],
}
VALUES = {
    "default": {},
    "gpu": {"gpu": {"enabled": True}},
    "everything": EVERYTHING,
    "sqlite": SQLITE | {"auth": {"allowAnonymous": True}},
    "bucket": {
        "models": {"url": "s3://shop/models/", "existingSecret": "reads-models"},
        "retraining": {"enabled": True, "existingSecret": "writes-models", "args": ["--epochs=1"]},
        "networkPolicy": {"enabled": True},
    },
    "external": {
        "retraining": {"enabled": True},
        "models": MODEL_CLAIM,
        "auth": {"existingSecret": "our-keys"},
        "store": {
            "url": "rediss+sentinel://scorer:@one,two/main?ssl_ca_certs=/tls/ca.crt",
            "existingSecret": "our-redis",
            "tlsSecret": "our-authority",
        },
    },
}


class HelmError(Exception):
    pass


def helm(*arguments, values=None, kubeconfig="/dev/null"):
    """Helm's output. It never sees the developer's own cluster."""
    command = [find_program("helm", "kubernetes-helm"), *arguments]
    command += [] if values is None else ["--values", "-"]
    variables = {name: value for name, value in environment().items() if not name.startswith("HELM_")}
    result = subprocess.run(
        command,
        input=json.dumps(values),
        env=variables | {"KUBECONFIG": str(kubeconfig)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    if result.returncode:
        raise HelmError(result.stdout + result.stderr)
    return result.stdout


class Resources(dict):
    """`resources["Service", "penchant"]`"""

    def __init__(self, manifest):
        documents = filter(None, yaml.safe_load_all(manifest))
        super().__init__({(each["kind"], each["metadata"]["name"]): each for each in documents})

    def pods(self):
        """Every pod and pod template, by its resource's name."""
        found = {name: each for (kind, name), each in self.items() if kind == "Pod"}
        for (_, name), each in self.items():
            spec = each.get("spec", {})
            if template := spec.get("jobTemplate", {}).get("spec", spec).get("template"):
                found[name] = template
        return found

    def container(self, name):
        (container,) = self.pods()[name]["spec"]["containers"]
        return container

    def secret(self, name):
        return {key: base64.b64decode(value).decode() for key, value in self["Secret", name]["data"].items()}

    def variables(self, container):
        """Its environment, with Secrets filled in as a kubelet would."""
        found = {}
        for variable in container["env"]:
            if "value" in variable:
                found[variable["name"]] = variable["value"]
                continue
            source = variable["valueFrom"]["secretKeyRef"]
            secret = self.secret(source["name"])
            if source["key"] in secret or not source.get("optional"):
                found[variable["name"]] = secret[source["key"]]
        return found

    def arguments(self, container):
        variables = self.variables(container)
        return [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], each) for each in container["args"]]


def render(values=None, release="penchant"):
    return Resources(helm("template", release, CHART, "--namespace", "shop", values=values or {}))
