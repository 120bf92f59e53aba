"""Settings, and a server that cannot start."""

import re
import shutil
import socket
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest

from penchant.cli import build_app
from penchant.errors import UserError
from penchant.serving import metrics
from penchant.serving.settings import Settings
from support.servers import PENCHANT, Server, environment, eventually, flags

DOCS = Path(__file__).parents[2] / "docs"


def refusal(folder, **settings):
    command = [*PENCHANT, "serve", *flags(**{"port": 0, "engine": "onnx", "log_format": "text"} | settings)]
    result = subprocess.run(
        command, cwd=folder, env=environment(), capture_output=True, text=True, timeout=120
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_a_server_that_cannot_start_says_why(models, tmp_path):
    assert "--allow-anonymous" in refusal(tmp_path, models=models, host="0.0.0.0")
    assert f"pass --models {models}" in refusal(tmp_path, models=models / "dien")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal(tmp_path, models=models, port=taken.getsockname()[1])


@pytest.mark.slow
def test_workers_that_cannot_start_say_why(models, tmp_path):
    assert "--split one of: dien, rtcn" in refusal(tmp_path, models=models, workers=2, split="din=1")
    assert "no sound version 7" in refusal(tmp_path, models=models, pin="rtcn=7")
    (tmp_path / "keys").write_text("\n")
    assert "holds no key" in refusal(tmp_path, models=models, api_keys_file="keys")


def test_a_damaged_default_model_is_not_quietly_replaced(models, tmp_path):
    copy = shutil.copytree(models, tmp_path / "models")
    (copy / "dien" / "1" / "prior.npy").unlink()
    assert "no sound version of 'dien'" in refusal(tmp_path, models=copy)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"port": 70_000}, "--port must be at most 65535"),
        ({"workers": 0}, "--workers must be at least 1"),
        ({"queue_timeout": float("nan")}, "--queue-timeout"),
        ({"split": "dien"}, "dien=90,rtcn=10"),
        ({"split": "a=1,b=-1"}, "weights"),
        ({"split": "a=1,b=nan"}, "weights"),
        ({"split": "a=1", "default_model": "a"}, "one of them"),
        ({"pin": "dien=newest"}, "dien=3"),
        ({"namespace": "a:b"}, "namespace"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, settings, words):
    with pytest.raises(UserError, match=words):
        Settings(tmp_path, **settings)


def test_flags_come_from_the_environment_except_a_port_that_kubernetes_injects(monkeypatch, tmp_path):
    def settings_with(port, *arguments):
        variables = {"MODELS": str(tmp_path), "PORT": port, "ALLOW_ANONYMOUS": "true", "QUEUE_TIMEOUT": "0.2"}
        monkeypatch.setattr("os.environ", {f"PENCHANT_{name}": value for name, value in variables.items()})
        build_app()(["serve", *arguments], standalone_mode=False)
        return started.pop()

    started = []
    monkeypatch.setattr("penchant.process.server.serve", started.append)
    expected = {"allow_anonymous": True, "queue_timeout": 0.2}
    assert settings_with("81") == Settings(tmp_path, port=81, **expected)
    assert settings_with("tcp://10.0.0.1:80") == Settings(tmp_path, **expected)
    assert settings_with("tcp://10.0.0.1:80", "--port", "82").port == 82


def test_retention_and_the_store_are_as_the_flags_say(models, tmp_path):
    with Server(models, tmp_path, engine="onnx", keep_events=2, expire_idle_days=2 / 86400) as server:
        assert f"sqlite:///{tmp_path / 'penchant.db'}" in server.log
        assert "the store is empty" in server.log
        server.post("/v1/events", events=[{"user_id": "u", "item_id": item} for item in "abc"])

        def history():
            return [event["item_id"] for event in server.http.get("/v1/users/u/history").json()["events"]]

        assert history() == ["b", "c"]
        eventually(lambda: not history())


def test_the_docs_list_every_setting_and_metric():
    text = (DOCS / "operating.md").read_text() + (DOCS / "rollouts.md").read_text()
    settings = {"--" + setting.name.replace("_", "-") for setting in fields(Settings)}
    assert settings - set(re.findall(r"--[a-z-]+", text)) == set()
    source = "".join(file.read_text() for file in Path(metrics.__file__).parent.glob("*.py"))
    assert set(re.findall(r'"(penchant_\w+)"', source)) == set(re.findall(r"`(penchant_\w+)", text))


def test_a_port_that_kubernetes_set_gets_a_warning(models, tmp_path):
    with Server(models, tmp_path, env={"PENCHANT_PORT": "tcp://10.0.0.1:80"}, engine="onnx") as server:
        assert "ignoring PENCHANT_PORT=tcp://10.0.0.1:80" in server.log
