"""What every engine must give for every kind of model: torch's scores and attention, within 1e-5.

This module imports no torch, so that a process of its own can run the checks in the CUDA simulator.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from penchant.engines.cuda.batching import on_device_thread
from penchant.scoring.query import Query

TOLERANCE = 1e-5
PATIENCE = 60  # seconds
MLP = {"attention": "mlp", "attention_layers": (12, 6)}
EVEN = {"width": 16, "state_width": 8, "head_layers": (16, 8)}
ODD = {"width": 7, "state_width": 5, "head_layers": (9, 3), "user_width": 3}

# Choices for `random_scorer`. With 12 steps, a history ends both inside an unrolled block and past one.
MODELS = {
    name: {"kind": name.split("-")[0], "history_length": 12} | choices
    for name, choices in {
        "dien-default": {},
        "dien-augru-mlp": EVEN | MLP | {"products": False, "user_width": 4},
        "dien-agru-bilinear": EVEN | {"evolution": "agru", "products": False},
        "dien-agru-mlp-odd": ODD | MLP | {"evolution": "agru", "attention_layers": (5,)},
        "dien-aigru-bilinear-odd": ODD | {"evolution": "aigru", "context": True},
        "dien-aigru-mlp-deep": EVEN
        | MLP
        | {"evolution": "aigru", "attention_layers": (11, 17, 3), "head_layers": (6, 10, 4)},
        "dien-augru-wide-state": ODD | {"state_width": 36, "head_layers": (5,)},
        "dien-scan": {"evolution": "scan"},
        "dien-scan-mlp-odd": ODD | MLP | {"evolution": "scan", "products": False, "state_width": 37},
        "dien-gru": ODD | {"evolution": "gru"},
        "dien-gru-plain": EVEN | {"evolution": "gru", "products": False},
        "din-mlp": ODD | MLP | {"context": True},
        "din-bilinear": EVEN | {"attention": "bilinear", "products": False},
        "rtcn": {"width": 10, "user_width": 3, "context": True},
        "lr": {"context": True},
        "fm": {},
        "widedeep": {},
        "deepfm": {"context": True},
    }.items()
}


class Case(NamedTuple):
    query: Query
    scores: np.ndarray  # [C]
    attention: np.ndarray | None  # [C, T]


class Subject(NamedTuple):
    """A published model, and what torch answered."""

    path: Path
    cases: list[Case]


def cases_for(scorer, counts):
    """Histories of 0, 1, 2, T-1, T and T+1 events, with `counts` candidates by turns and some unknown ids."""
    random = np.random.default_rng(0)
    items, steps = [*scorer.items.vocabulary.ids[:30], "new", "newer"], scorer.recipe.history_length
    cases = []
    for turn, length in enumerate(sorted({0, 1, 2, steps - 1, steps, steps + 1})):
        candidates = [*random.choice(items, counts[turn % len(counts)] - 1).tolist(), "new"]
        context = {"device": "phone", "hour": 3.5 * turn} if scorer.card.context_features and turn else None
        user_id, history = f"u{turn}" if turn % 3 else "stranger", random.choice(items, length).tolist()
        values = scorer.trace(user_id, candidates, history, context)
        attention = values["attention"][0, :length].T.numpy() if "attention" in values else None
        query = Query(user_id, candidates, history, context, explain=True)
        cases.append(Case(query, values["scores"][0].numpy(), attention))
    return cases


def check_answer(answer, case):
    where = f"{len(case.query.history)} events, {len(case.scores)} candidates"
    np.testing.assert_allclose(answer.scores, case.scores, rtol=0, atol=TOLERANCE, err_msg=where)
    if case.attention is None:
        assert answer.attention is None
    else:  # DIN's attention is not normalised, so it can be large
        np.testing.assert_allclose(
            answer.attention, case.attention, rtol=TOLERANCE, atol=TOLERANCE, err_msg=where, strict=True
        )


def check_against_torch(model, cases):
    for case in cases:
        check_answer(model.answer(case.query), case)


def check_independence(model, case):
    """A candidate scores the same alone, and among others in another order, as it did in the whole list."""
    query = case.query
    for chosen in ([0], list(range(len(case.scores)))[::-2]):
        candidates = [query.candidates[at] for at in chosen]
        scores = model.score(query.user_id, candidates, history=query.history, context=query.context)
        np.testing.assert_allclose(scores, case.scores[chosen], rtol=0, atol=TOLERANCE)


def check_together(model, cases):
    """Callers on many threads, whom a GPU engine batches, each get their own answer."""
    with ThreadPoolExecutor(len(cases)) as pool:
        for answer, case in zip(pool.map(model.answer, [case.query for case in cases]), cases, strict=True):
            check_answer(answer, case)


def check_one_launch(model, cases):
    """A busy device makes every caller wait, so that users of all lengths share the next launch."""
    batcher = model.engine.batcher
    encoded = threading.Barrier(len(cases) + 1, timeout=PATIENCE)
    held = threading.Event()

    def once_the_device_is_held(call):
        encoded.wait()
        held.wait(PATIENCE)
        return batcher(call)

    with (
        mock.patch.object(model.engine, "batcher", once_the_device_is_held),
        mock.patch("penchant.scoring.model.contributions_to"),  # which would launch again for each part
        ThreadPoolExecutor(16) as pool,
    ):
        answers = pool.map(model.answer, [case.query for case in cases])
        encoded.wait()
        launches = batcher.launches
        with device_held():
            held.set()
            wait_until(lambda: batcher.waiting == len(cases))
        for answer, case in zip(answers, cases, strict=True):
            check_answer(answer, case)
    assert batcher.launches == launches + 1


@contextmanager
def device_held():
    busy, released = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as holder:
        holder.submit(on_device_thread, lambda: (busy.set(), released.wait(PATIENCE)))
        assert busy.wait(PATIENCE)
        try:
            yield
        finally:
            released.set()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)
