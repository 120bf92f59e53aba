"""One suite over every engine and every kind of model."""

import functools

import numpy as np
import pytest
import torch

from penchant import Model
from penchant.bundle import Bundle
from penchant.engines.stage_weights import attention_weights, evolution_weights
from support import formulas
from support.conformance import MODELS, check_against_torch, check_independence, check_together
from support.subjects import enlarged_scorer, publish_subject

WITH_ATTENTION = [name for name in MODELS if name.startswith(("dien", "din")) and "-gru" not in name]
COUNTS = (5, 70, 1, 17, 130, 33)


@pytest.fixture(scope="module")
def subject_of(tmp_path_factory):
    return functools.cache(lambda name: publish_subject(tmp_path_factory.mktemp(name), MODELS[name], COUNTS))


def conform(model, cases):
    check_against_torch(model, cases)
    check_independence(model, cases[-1])
    check_together(model, cases)


@pytest.mark.parametrize("name", MODELS)
def test_scores_are_far_from_constant_and_from_saturation(subject_of, name):
    scores = np.concatenate([case.scores for case in subject_of(name).cases])
    assert scores.std() > 0.03
    assert np.mean((scores > 0.01) & (scores < 0.99)) > 0.5


@pytest.mark.parametrize(
    ("name", "engine"), [*((name, "onnx") for name in MODELS), *((name, "fused") for name in WITH_ATTENTION)]
)
def test_on_the_cpu(subject_of, name, engine):
    path, cases = subject_of(name)
    model = Model.load(path, engine=engine, device="cpu", threads=1)
    assert (model.engine.name, model.engine.device) == (engine, "cpu")
    conform(model, cases)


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
    if "drive" in values:
        interest = formulas.evolution(evolution_weights(bundle), values["drive"], attention)
        np.testing.assert_allclose(values["interest"], interest, atol=1e-5)
