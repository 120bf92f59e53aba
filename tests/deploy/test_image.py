"""The Compose file, and the CPU image. `make test-image` builds it; BUILD_FLAGS go to `buildah build`."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from penchant import Model
from support.chart import CHART, ROOT
from support.programs import find_program
from support.servers import Server

DOCKER = ROOT / "docker"


def output(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.strip()


@pytest.fixture(scope="module")
def services():
    compose = find_program("docker-compose", "docker-compose")
    text = output(compose, "--file", DOCKER / "compose.yaml", "--profile=load", "config", "--format=json")
    return json.loads(text)["services"]


def test_compose_publishes_on_loopback_alone(services):
    ports = {(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", [])}
    assert ports == {(name, "127.0.0.1") for name in ("penchant", "prometheus", "grafana")}


def test_compose_builds_targets_that_exist(services):
    for name in ("penchant", "load"):
        build = services[name]["build"]
        assert f" AS {build['target']}\n" in Path(build["context"], build["dockerfile"]).read_text()


def test_compose_mounts_the_charts_own_alerts_and_dashboard(services):
    volumes = [volume for each in services.values() for volume in each.get("volumes", [])]
    files = {Path(each["target"]): Path(each["source"]) for each in volumes if each["type"] == "bind"}
    assert all(source.is_file() for source in files.values())

    prometheus = Path("/etc/prometheus/prometheus.yml")
    (rules,) = yaml.safe_load(files[prometheus].read_text())["rule_files"]
    assert files[prometheus.with_name(rules)] == CHART / "files" / "alerts.yaml"
    (provider,) = yaml.safe_load((DOCKER / "grafana" / "dashboards.yaml").read_text())["providers"]
    assert files[Path(provider["options"]["path"], "penchant.json")] == CHART / "files" / "dashboard.json"


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    if not shutil.which("buildah"):
        pytest.skip("install buildah")
    id_file = tmp_path_factory.mktemp("image") / "id"
    flags = shlex.split(os.environ.get("BUILD_FLAGS", ""))
    output("buildah", "build", *flags, f"--iidfile={id_file}", f"--file={DOCKER / 'Dockerfile'}", ROOT)
    image = id_file.read_text().removeprefix("sha256:")
    name = output("buildah", "from", image)
    yield name
    output("buildah", "rm", name)
    output("buildah", "rmi", image)


@pytest.mark.image
def test_image_has_no_root_torch_or_compiler(container):
    def shell(script):
        return output("buildah", "run", container, "sh", "-c", script)

    assert shell("id -u") == "10001"
    assert (
        shell("for each in cc gcc clang penchant; do command -v $each; done") == "/opt/penchant/bin/penchant"
    )
    packages = shell("pip list --format=freeze")
    assert "numba==" in packages and "matplotlib==" in packages and "torch" not in packages


@pytest.mark.image
def test_image_scores_and_writes_only_to_its_two_folders(container, models, tmp_path):
    config = json.loads(output("buildah", "inspect", container))["OCIv1"]["config"]
    mounted = shutil.copytree(models, tmp_path / "models")
    mounted.chmod(0o755)  # pytest's folders are private; the bundles keep the modes that `export` gave them
    options = ["--network=host", f"--volume={mounted}:/models:ro", "--env=PENCHANT_API_KEYS=key"]
    output("buildah", "run", container, "touch", "/tmp/before")
    command = ["buildah", "run", *options, container, *config["Entrypoint"], *config["Cmd"]]

    model = Model.load(models / "dien")
    history, candidates = model.catalogue.vocabulary.ids[:3], model.catalogue.vocabulary.ids[3:6]
    with Server(None, tmp_path, command=command, host="127.0.0.1") as server:
        server.http.headers["Authorization"] = "Bearer key"
        server.post("/v1/events", events=[{"user_id": "u", "item_id": item} for item in history])
        reply = server.post("/v1/score", user_id="u", candidates=candidates)
        assert server.metric("penchant_model_info", model="dien", engine="fused") == 1
    assert reply["scores"] == pytest.approx(model.score("u", candidates, history=history), abs=1e-5)
    assert "without its cache" not in server.log
    assert output("buildah", "run", container, "find", "/tmp", "-name", "*.nbi") == ""  # nothing was compiled

    written = "find / -xdev -user 10001 -newer /tmp/before 2>/dev/null | cut -d/ -f2 | sort -u"
    assert set(output("buildah", "run", container, "sh", "-c", written).split()) - {"data"} == {"tmp"}
