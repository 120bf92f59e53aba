"""The choice of device and engine is honest, and faults say whether the context survived.

A stand-in for the driver's library says that there is a GPU. The engines behind it are the real ones.
"""

import asyncio
import json
import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from penchant import Model, engines
from penchant.bundles.bundle import MANIFEST, Bundle
from penchant.counting.follower import Follower
from penchant.engines import split
from penchant.engines.cuda import driver
from penchant.engines.cuda.onnx import BoundGraph, BucketedEngine
from penchant.engines.cuda.plan import plan_for
from penchant.engines.onnx import OnnxEngine
from penchant.errors import BundleError, DeviceFault, DeviceFull, UserError
from penchant.scoring.query import Query
from penchant.serving.model_registry import ModelRegistry
from penchant.serving.settings import Settings
from penchant.stores import open_store
from penchant_train.models.rtcn import CausalConvolution
from penchant_train.training.pipeline import torch_device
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


class StandIn(BucketedEngine):
    """The real engine on the CPU provider, on a card that may be full."""

    full = False

    def __init__(self, bundle):
        if self.full:
            raise RuntimeError("[2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY")
        super().__init__(bundle, "cpu", candidates=(8, 64))
        self.device = "cuda"


def use_on_gpu(monkeypatch, engine):
    pretend(monkeypatch)
    for name in ("fused", "onnx"):
        monkeypatch.setitem(engines.ENGINES, ("cuda", name), f"{__name__}:{engine.__name__}")


@pytest.fixture
def wrong_gpu(monkeypatch):
    use_on_gpu(monkeypatch, Skewed)


def time_as(monkeypatch, gpu_seconds):
    """A clock on which a pair of a step and a candidate takes the CPU one second."""

    def repeat(call, **turns):
        call()
        engine, steps, candidates = call.args
        return [gpu_seconds if engine.device == "cuda" else steps * candidates]

    monkeypatch.setattr(split, "repeat", repeat)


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


def test_auto_sends_the_gpu_only_the_requests_that_it_was_faster_at(models, monkeypatch):
    use_on_gpu(monkeypatch, StandIn)
    time_as(monkeypatch, 1100)
    model, on_cpu = Model.load(models / "dien"), Model.load(models / "dien", device="cpu")
    assert runs_on(model) == ("onnx", "cuda")
    batcher = model.engine_for(20, 4096).batcher
    for steps, count, device in [(20, 64, "cuda"), (20, 10, "cpu"), (16, 64, "cpu"), (0, 500, "cpu")]:
        query, launches = Query("u1", ["i1", "i2"] * (count // 2), ["i3"] * steps), batcher.launches
        assert model.answer(query).scores == pytest.approx(on_cpu.answer(query).scores, abs=1e-5)
        assert model.engine_for(steps, count).device == device
        assert batcher.launches - launches == (device == "cuda")


def test_auto_drops_a_gpu_that_is_slower_at_every_size(models, monkeypatch):
    use_on_gpu(monkeypatch, StandIn)
    time_as(monkeypatch, 1e9)
    assert runs_on(Model.load(models / "dien")) == ("fused", "cpu")
    assert runs_on(Model.load(models / "dien", device="cuda")) == ("onnx", "cuda")


@pytest.mark.parametrize(
    "is_wrong", [lambda jobs: len(jobs) > 4, lambda jobs: jobs[0].size > 8], ids=["many users", "candidates"]
)
def test_a_shape_that_the_probes_do_not_reach_is_checked(models, monkeypatch, is_wrong):
    use_on_gpu(monkeypatch, StandIn)
    score = BoundGraph.score

    def wrong_in_its_last_place(graph, jobs):
        scored = score(graph, jobs)
        scored[-1].logits[-1] += 0.01 * is_wrong(jobs)
        return scored

    monkeypatch.setattr(BoundGraph, "score", wrong_in_its_last_place)
    with pytest.raises(UserError, match=r"misses the CPU's logits .* users, 20 steps") as refusal:
        Model.load(models / "dien", device="cuda")
    assert not isinstance(refusal.value, BundleError)


def test_a_full_card_is_refused_or_passed_over(models, monkeypatch):
    use_on_gpu(monkeypatch, StandIn)
    monkeypatch.setattr(StandIn, "full", True)
    with pytest.raises(DeviceFull, match="out of memory"):
        Model.load(models / "dien", device="cuda")
    assert runs_on(Model.load(models / "dien")) == ("fused", "cpu")


def test_a_version_that_found_the_card_full_is_tried_again(tmp_path, monkeypatch):
    use_on_gpu(monkeypatch, StandIn)
    publish_random(tmp_path, "lr")

    async def swap():
        async with open_store(f"sqlite:///{tmp_path}/events.db") as store:
            registry = ModelRegistry(Settings(models=tmp_path, device="cuda"), store, Follower(store))
            publish_random(tmp_path, "lr")
            for full, version in ((True, 1), (False, 2)):
                monkeypatch.setattr(StandIn, "full", full)
                await registry.follow_folders()
                assert registry.serving["lr"].model.version == version
                assert not registry.rejected["lr"]

    asyncio.run(swap())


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


def test_the_onnx_engine_declines_an_evolution_too_long_to_unroll(tmp_path):
    with pytest.raises(UserError, match=r"up to 1024 steps, not 1025.*--engine fused"):
        BucketedEngine(Bundle(publish_random(tmp_path, history_length=1025)), "cpu")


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


@without_gpu
def test_training_passes_over_a_card_that_torch_cannot_drive(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert torch_device("auto") == "cpu"
    assert "cannot drive the GPU" in caplog.text
    with pytest.raises(UserError, match=r"cannot drive the GPU.*--device cpu"):
        torch_device("cuda")


@pytest.mark.parametrize(("length", "dilation"), [(1, 1), (3, 8), (20, 2)])
def test_rtcn_convolves_alike_in_the_form_that_it_takes_on_a_gpu(monkeypatch, length, dilation):
    torch.manual_seed(0)
    convolution, steps = CausalConvolution(5, dilation), torch.randn(2, 5, 1, length)
    expected = convolution(steps)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.delattr(torch.nn.functional, "conv2d")
    torch.testing.assert_close(convolution(steps), expected)
