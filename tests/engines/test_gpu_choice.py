"""The choice of device and engine is honest, and faults say whether the context survived.

A stand-in for the driver's library says that there is a GPU. The engines behind it are the real ones.
"""

import json
import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest

from penchant import Model, engines
from penchant.bundle import MANIFEST, Bundle
from penchant.engines.cuda import driver
from penchant.engines.cuda.bound import BoundGraph
from penchant.engines.cuda.onnx import BucketedEngine
from penchant.engines.cuda.plan import plan_for
from penchant.engines.onnx import OnnxEngine
from penchant.errors import BundleError, DeviceFault, UserError
from support.bundles import publish_random

without_gpu = pytest.mark.skipif(not driver.why_no_gpu(), reason="is for machines without a GPU")


def pretend(monkeypatch, start=0, synchronise=0):
    library = SimpleNamespace(cuInit=lambda flags: start, cuCtxSynchronize=lambda: synchronise)
    monkeypatch.setattr(driver, "library", lambda: library)


class Skewed(OnnxEngine):
    device = "cuda"

    def score(self, state, candidates, explain):
        scored = super().score(state, candidates, explain)
        return scored._replace(logits=scored.logits + 0.01)


@pytest.fixture
def wrong_gpu(monkeypatch):
    pretend(monkeypatch)
    for name in ("fused", "onnx"):
        monkeypatch.setitem(engines.ENGINES, ("cuda", name), f"{__name__}:Skewed")


def runs_on(model):
    return model.engine.name, model.engine.device


@without_gpu
def test_auto_starts_quietly_on_the_cpu_and_loads_nothing_of_cuda(models):
    script = (
        "import sys; from penchant import Model;"
        f"engine = Model.load({str(models / 'dien')!r}).engine;"
        "print(engine.name, engine.device, [name for name in ('numba.cuda', 'cuda') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("fused cpu []\n", "")


def test_auto_says_why_it_passed_over_the_gpu(models, monkeypatch, caplog):
    monkeypatch.setattr(driver, "library", lambda: None)
    with caplog.at_level(logging.INFO):
        assert runs_on(Model.load(models / "dien", engine="onnx")) == ("onnx", "cpu")
    assert "no NVIDIA driver" in caplog.text


def test_auto_keeps_a_light_model_on_the_cpu(models, wrong_gpu, caplog):
    with caplog.at_level(logging.INFO):
        assert runs_on(Model.load(models / "rtcn")) == ("onnx", "cpu")
    assert "too little work" in caplog.text
    assert "probe" not in caplog.text


def test_cuda_is_refused_with_the_cause(models, monkeypatch):
    monkeypatch.setattr(driver, "library", lambda: None)
    with pytest.raises(UserError, match=r"no NVIDIA driver.*Install.*--device cpu") as refusal:
        Model.load(models / "dien", device="cuda")
    assert not isinstance(refusal.value, BundleError)
    pretend(monkeypatch, start=100)
    with pytest.raises(UserError, match=r"CUDA error 100.*CUDA_VISIBLE_DEVICES"):
        Model.load(models / "rtcn", device="cuda")


@without_gpu
def test_the_command_exits_2_without_a_gpu(models, tmp_path):
    flags = [f"--models={models}", f"--store=sqlite:///{tmp_path}/events.db", "--port=0", "--device=cuda"]
    done = subprocess.run(
        [sys.executable, "-m", "penchant", "serve", *flags], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 2
    assert "NVIDIA driver" in done.stderr
    assert "Traceback" not in done.stderr


@without_gpu
@pytest.mark.parametrize("engine", ["fused", "onnx"])
def test_cuda_that_fails_past_the_driver_never_runs_on_the_cpu(models, monkeypatch, capsys, engine):
    pretend(monkeypatch)
    with pytest.raises(UserError, match=rf"{engine} engine cannot start on the GPU.*\.\[gpu\]") as refusal:
        Model.load(models / "dien", engine=engine, device="cuda")
    assert not isinstance(refusal.value, BundleError)
    assert not capsys.readouterr().out


@without_gpu
def test_auto_passes_over_each_gpu_engine_that_fails(models, monkeypatch, caplog):
    pretend(monkeypatch)
    assert runs_on(Model.load(models / "dien")) == ("fused", "cpu")
    assert "passed over the fused engine on cuda" in caplog.text
    assert "passed over the onnx engine on cuda" in caplog.text


def test_a_gpu_with_wrong_scores_is_passed_over_or_refused(models, wrong_gpu, caplog):
    assert runs_on(Model.load(models / "dien", engine="onnx")) == ("onnx", "cpu")
    assert "misses a probe" in caplog.text
    with pytest.raises(UserError, match="wrong scores") as refusal:
        Model.load(models / "dien", device="cuda")
    assert not isinstance(refusal.value, BundleError)


def test_a_version_that_misses_its_probes_everywhere_is_the_one_to_blame(tmp_path, wrong_gpu):
    path = publish_random(tmp_path, "lr")
    manifest = json.loads((path / MANIFEST).read_text())
    manifest["probes"][0]["scores"][0] += 0.5
    (path / MANIFEST).unlink()
    (path / MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(BundleError, match="on cpu misses a probe"):
        Model.load(path, device="cuda")


def test_fused_with_nothing_to_fuse_reports_what_runs(models):
    assert runs_on(Model.load(models / "rtcn", engine="fused", device="cpu")) == ("onnx", "cpu")


def test_an_unknown_engine_is_refused(models):
    with pytest.raises(UserError, match="no engine 'fast'"):
        Model.load(models / "dien", engine="fast")


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({"state_width": 65}, "a state up to 64 wide, not 65"),
        ({"attention": "mlp", "width": 16, "attention_layers": (4, 200)}, "not 216"),
        ({"head_layers": (1025,)}, "a layer of the head"),
    ],
)
def test_the_kernel_declines_what_it_cannot_hold(tmp_path, choices, cause):
    with pytest.raises(UserError, match=f"{cause}.*--engine onnx"):
        plan_for(Bundle(publish_random(tmp_path, **choices)))


@pytest.mark.parametrize(("code", "fatal"), [(0, False), (700, True)])
def test_a_fault_is_fatal_if_the_context_is_lost(models, monkeypatch, code, fatal):
    model = Model.load(models / "rtcn", device="cpu")
    expected = model.score("u1", ["i1"])
    model.engine = BucketedEngine(Bundle(models / "rtcn" / "1"), "cpu", candidates=(4,))
    pretend(monkeypatch, synchronise=code)
    with monkeypatch.context() as broken:
        broken.setattr(BoundGraph, "run", lambda graph: 1 / 0)
        with pytest.raises(DeviceFault, match="the GPU failed") as fault:
            model.score("u1", ["i1"])
    assert fault.value.fatal is fatal
    assert model.score("u1", ["i1"]) == pytest.approx(expected, abs=1e-6)
