"""`penchant compile`, which the images run as they are built."""

import platform
import shutil
import subprocess
import sys

import pytest

from penchant import Model, demo
from penchant.system.prebuilt import BUILDING, FOLDER, TARGETS
from support.bundles import publish_reference
from support.servers import Server, environment

# The part for one target, with kernels that must not be called.
BUILD = """
import runpy
from numba.core.registry import CPUDispatcher

CPUDispatcher.__call__ = None
runpy.run_module("penchant.engines.precompile", run_name="__main__")
"""


@pytest.mark.slow
def test_a_server_compiles_nothing_and_writes_nothing_to_the_folder(tmp_path):
    models, kernels, cache = (tmp_path / name for name in ("models", "kernels", "cache"))
    kernels.mkdir()
    variables = {FOLDER: str(kernels), "NUMBA_CACHE_DIR": str(cache)}
    build = [sys.executable, "-c", BUILD, *map(str, demo.MODELS.glob("*/1"))]
    subprocess.run(build, env=environment(**variables, **{BUILDING: "1"}), check=True)
    built = {file: file.stat().st_mtime_ns for file in (kernels, *kernels.iterdir())}

    shutil.copytree(demo.MODELS, models)
    publish_reference(models, "reference")
    with Server(models, tmp_path, env=variables, device="cpu") as server:
        for name in ("dien", "rtcn", "reference"):
            model = Model.load(models / name, engine="onnx")
            items = list(model.catalogue.vocabulary.ids[:40])
            ask = {"user_id": name, "model": name}
            scores = server.post("/v1/score", **ask, candidates=items, history=items[:5])["scores"]
            assert scores == pytest.approx(model.score(name, items, history=items[:5]), abs=1e-5)
            server.post("/v1/rank", **ask, k=3, candidates=items, record=True)
            server.post("/v1/events?wait=true", events=[{"user_id": name, "item_id": items[0]}])
            server.post("/v1/rank", **ask, k=3, candidates=items, explain=True)
            server.post("/v1/similar", model=name, item_ids=items[:1])
        server.post("/v1/rank", user_id="rtcn", model="rtcn")
        assert server.metric("penchant_model_info", engine="fused") >= 2
    assert "without its cache" not in server.log
    assert [file.name for file in cache.rglob("*.nbi")] == []
    assert built == {file: file.stat().st_mtime_ns for file in (kernels, *kernels.iterdir())}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other CPUs have one build")
def test_the_command_builds_for_every_target(penchant, monkeypatch):
    calls = []

    def run(command, env):
        calls.append({name: env[name] for name in TARGETS[0]})
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", run)
    assert penchant("compile --out kernels --models absent").code == 2
    assert (penchant("compile --out kernels").code, calls) == (0, TARGETS)
