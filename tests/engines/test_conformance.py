"""One suite over every engine and every kind of model."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from penchant import Model
from penchant.bundles.bundle import Bundle
from penchant.engines.cuda.driver import why_no_gpu
from penchant.engines.cuda.onnx import BucketedEngine, why_no_provider
from penchant.engines.cuda.plan import Blocks
from penchant.engines.stage_weights import attention_weights, evolution_weights
from penchant.errors import UserError
from penchant.scoring.model import PROBE_TOLERANCE
from penchant_train.export.publishing import export
from support import formulas, simulator
from support.conformance import (
    MODELS,
    Subject,
    cases_for,
    check_against_torch,
    check_independence,
    check_one_launch,
    check_together,
)
from support.sampling import sampled
from support.subjects import enlarged_scorer

WITH_ATTENTION = [name for name in MODELS if name.startswith(("dien", "din")) and "-gru" not in name]
WIDE = ["dien-default", "dien-scan", "dien-augru-wide-state"]  # slow to simulate
NARROW = [name for name in WITH_ATTENTION if name not in WIDE]
ENGINES = [*((name, "onnx") for name in MODELS), *((name, "fused") for name in WITH_ATTENTION)]
COUNTS = (5, 70, 1, 17, 130, 33)
FEW = (2, 5, 1)  # candidates that the simulator can afford


@pytest.fixture(scope="module")
def subject_of(tmp_path_factory):
    @functools.cache
    def published(name):
        scorer = enlarged_scorer(**MODELS[name])
        return scorer, export(scorer, tmp_path_factory.mktemp(name))

    def subject_of(name, counts=COUNTS):
        scorer, path = published(name)
        return Subject(path, cases_for(scorer, counts))

    return subject_of


@pytest.fixture(scope="module")
def simulated():
    with simulator.process() as process:
        yield lambda check, *arguments: process.submit(check, *arguments).result()


def skip_without_gpu(engine):
    if cause := why_no_gpu() or (engine == "onnx" and why_no_provider()):
        pytest.skip(f"needs a GPU, and {cause}")


def conform(model, cases):
    check_against_torch(model, cases)
    check_independence(model, cases[-1])
    check_together(model, cases)


@pytest.mark.parametrize("name", MODELS)
def test_scores_are_far_from_constant_and_from_saturation(subject_of, name):
    scores = np.concatenate([case.scores for case in subject_of(name).cases])
    assert scores.std() > 0.03
    assert np.mean((scores > 0.01) & (scores < 0.99)) > 0.5


@pytest.mark.parametrize(("name", "engine"), ENGINES)
def test_on_the_cpu(subject_of, name, engine):
    path, cases = subject_of(name)
    model = Model.load(path, engine=engine, device="cpu", threads=1)
    assert (model.engine.name, model.engine.device) == (engine, "cpu")
    conform(model, cases)


@pytest.mark.vnni
@pytest.mark.parametrize("name", ["dien-default", "dien-augru-mlp", "dien-aigru-mlp-deep", "din-mlp"])
def test_at_the_fast_precision(subject_of, name):
    path, cases = subject_of(name)
    fast, exact = (Model.load(path, device="cpu", precision=precision) for precision in ("fast", "exact"))
    assert (fast.engine.precision, exact.engine.precision) == ("fast", "exact")
    found = np.concatenate([fast.answer(case.query).scores for case in cases])
    np.testing.assert_allclose(found, np.concatenate([case.scores for case in cases]), rtol=0, atol=2e-3)
    assert (found != np.concatenate([exact.answer(case.query).scores for case in cases])).any()


@pytest.mark.parametrize(
    ("name", "engine", "vnni", "cause"),
    [
        ("dien-scan", "auto", True, "nothing else would gain"),
        ("rtcn", "auto", True, "nothing else would gain"),
        ("dien-default", "onnx", True, "only the fused engine"),
        ("dien-default", "auto", False, "no VNNI"),
    ],
)
def test_where_fast_gains_nothing_it_runs_exact_and_says_so(
    subject_of, name, engine, vnni, cause, caplog, monkeypatch
):
    monkeypatch.setattr("penchant.engines.cpu_kernel.INTEGER_PRODUCTS", vnni)
    path, cases = subject_of(name)
    model = Model.load(path, engine=engine, device="cpu", precision="fast")
    assert model.engine.precision == "exact" and cause in caplog.text
    check_against_torch(model, cases)


@pytest.mark.vnni
def test_a_fast_engine_that_misses_its_probes_gives_way_to_the_exact_one(subject_of, caplog, monkeypatch):
    monkeypatch.setitem(PROBE_TOLERANCE, "fast", 0)
    path, _ = subject_of("dien-augru-mlp")
    assert Model.load(path, device="cpu", precision="fast").engine.precision == "exact"
    assert "misses a probe" in caplog.text
    with pytest.raises(UserError, match="exact or fast"):
        Model.load(path, precision="half")


@pytest.mark.parametrize("name", MODELS)
def test_bucketed_and_bound_on_the_cpu_provider(subject_of, name):
    path, cases = subject_of(name, (5, 16, 1, 3))
    model = Model.load(path, engine="onnx", device="cpu", threads=1)
    model.engine = BucketedEngine(Bundle(path), "cpu", candidates=(4, 16))
    model.engine.check_shapes()
    check_one_launch(model, cases)
    conform(model, cases + subject_of(name).cases)  # these take several tiles


def test_a_long_history_moves_between_buckets(tmp_path):
    scorer = enlarged_scorer(**MODELS["dien-aigru-bilinear-odd"] | {"history_length": 67})
    path, cases = export(scorer, tmp_path), cases_for(scorer, (3, 9))
    model = Model.load(path, engine="onnx", device="cpu", threads=1)
    model.engine = BucketedEngine(Bundle(path), "cpu", candidates=(16,))
    conform(model, cases)
    check_one_launch(model, cases)


@pytest.mark.parametrize("name", [*NARROW, *(pytest.param(name, marks=pytest.mark.slow) for name in WIDE)])
def test_gpu_kernel_in_the_simulator(subject_of, simulated, name):
    simulated(simulator.conform_in_one_launch, subject_of(name, FEW), simulator.SMALL_BLOCKS)


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(NARROW, "dien-augru-mlp"))
def test_gpu_kernel_in_the_simulator_call_by_call(subject_of, simulated, name):
    simulated(simulator.conform, subject_of(name, FEW), simulator.SMALL_BLOCKS)


def test_the_gpu_kernel_passes_its_own_check_of_shapes_in_the_simulator(subject_of, simulated):
    simulated(simulator.check_shapes, subject_of("dien-augru-mlp", FEW), simulator.SMALL_BLOCKS)


@pytest.mark.slow
def test_gpu_kernel_in_the_simulator_with_its_real_blocks(subject_of, simulated):
    path, cases = subject_of("dien-augru-mlp", (5,))
    simulated(simulator.conform_in_one_launch, Subject(path, cases[:3]), Blocks())


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "engine"), ENGINES)
def test_on_the_gpu(subject_of, name, engine):
    skip_without_gpu(engine)
    path, cases = subject_of(name)
    model = Model.load(path, engine=engine, device="cuda")
    assert (model.engine.name, model.engine.device) == (engine, "cuda")
    conform(model, cases + subject_of(name, (500, 9000)).cases)
    check_one_launch(model, cases)


@pytest.mark.gpu
@pytest.mark.parametrize(("engine", "device"), [("fused", "cuda"), ("onnx", "cuda"), ("auto", "auto")])
def test_on_the_gpu_under_mixed_requests_and_swaps(subject_of, engine, device):
    """Callers keep two models busy, while new versions load beside them and the old ones are freed."""
    skip_without_gpu(engine)
    subjects = [subject_of(name, (5, 3000, 1, 500)) for name in ("dien-augru-mlp", "dien-scan")]
    serving = [Model.load(path, engine=engine, device=device) for path, _ in subjects]
    assert {model.engine.device for model in serving} == {"cuda"}
    swapped = threading.Event()

    def call(turn):
        while not swapped.is_set():
            check_against_torch(serving[turn % 2], subjects[turn % 2].cases)

    with ThreadPoolExecutor(8) as callers:
        outcomes = callers.map(call, range(8))
        try:
            for at in (0, 1, 0, 1):
                serving[at] = Model.load(subjects[at].path, engine=engine, device=device)
                check_against_torch(serving[at], subjects[at].cases)
        finally:
            swapped.set()
        list(outcomes)


@pytest.mark.parametrize("name", WITH_ATTENTION)
def test_torch_follows_the_formulas(subject_of, name):
    path, cases = subject_of(name)
    bundle, query = Bundle(path), cases[-1].query
    with torch.no_grad():
        traced = enlarged_scorer(**MODELS[name]).trace(query.user_id, query.candidates, query.history)
    values = {key: value[0].numpy() for key, value in traced.items()}
    attention = formulas.attention(
        attention_weights(bundle), values["keys"], values.get("offsets"), values["candidates"]
    )
    np.testing.assert_allclose(values["attention"], attention, rtol=1e-5, atol=1e-5)
    if "scan" in name:
        np.testing.assert_allclose(values["interest"], formulas.scan(values["drive"], attention), atol=1e-5)
    elif "drive" in values:
        interest = formulas.evolution(evolution_weights(bundle), values["drive"], attention)
        np.testing.assert_allclose(values["interest"], interest, atol=1e-5)
