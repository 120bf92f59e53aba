"""Ranking a whole catalogue with R-TCN, beside the bare NumPy product that it amounts to."""

from pathlib import Path

import numpy as np

from penchant import Model
from penchant.bundle import Bundle
from penchant.reporting.report import Row, Section, Table
from penchant.reporting.timing import check_agreement, interleave
from penchant.vocabulary import RESERVED
from penchant_bench.fixtures import Fixtures
from penchant_bench.generator import Generator, Target, post
from penchant_bench.rates import first_reply
from penchant_bench.workloads import Request
from penchant_train.export.publishing import export
from penchant_train.models.random_weights import random_scorer

K = 10
BARE = "NumPy product and argpartition"


def run(fixtures: Fixtures) -> Section:
    items = fixtures.size(1_000_000, quick=2000)
    requests = fixtures.workloads["reference"][:32]
    bundle, tastes = _publish(fixtures, items, requests)
    table = np.array(Bundle(bundle).table("candidate")[RESERVED:])
    model = Model.load(bundle, device="cpu", threads=1)

    def bare(number: int) -> np.ndarray:
        taste, bias = tastes[number]
        logits = table @ taste
        best = np.sort(logits[np.argpartition(logits, -K)[-K:]])[::-1]
        return 1 / (1 + np.exp(-best - bias))

    def ranked(number: int) -> object:
        return model.rank(requests[number].user_id, K, history=requests[number].history)

    with fixtures.serve(bundle) as server:
        unfiltered = post("/v1/rank", {"user_id": requests[0].user_id, "k": K, "exclude_seen": False})
        check_agreement({BARE: bare(0), "/v1/rank": first_reply(Target(server.port, [unfiltered]))["scores"]})
        messages = [post("/v1/rank", {"user_id": request.user_id, "k": K}) for request in requests]
        with Generator(Target(server.port, messages)) as generator:
            contenders = {BARE: bare, "Model.rank": ranked, "/v1/rank": lambda _: generator.exchange()}
            timings = interleave(contenders, range(len(requests)), fixtures.seconds(4))
    rows: list[Row] = [
        {
            "way": name,
            "ms": timing.milliseconds,
            "times NumPy's": timing.milliseconds / timings[BARE].milliseconds,
        }
        for name, timing in timings.items()
    ]
    note = (
        "NumPy is handed the user's vector. Penchant also encodes the history, and leaves out what was seen."
    )
    title = f"The best {K} of {items:,} items, each of {table.shape[1]} numbers, on one core"
    return Section("Ranking a catalogue", [Table(title, rows, note)])


def _publish(
    fixtures: Fixtures, items: int, requests: list[Request]
) -> tuple[Path, list[tuple[np.ndarray, float]]]:
    """The bundle, and for each request the vector [D] and the bias that torch makes of its user."""
    scorer = random_scorer(
        "rtcn", items=items, users=len(fixtures.users), history_length=fixtures.reference.steps
    )
    scorer.prior.zero_()
    traces = (scorer.trace(request.user_id, request.candidates[:1], request.history) for request in requests)
    tastes = [(values["taste"].numpy().ravel(), values["bias"].item()) for values in traces]
    return export(scorer, fixtures.new_folder()), tastes
