"""Ranking a whole catalogue: beside the bare NumPy product that it amounts to, and for a shop's pages."""

from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import numpy as np

from penchant import Model
from penchant.bundles.bundle import Bundle
from penchant.catalogue.vocabulary import RESERVED
from penchant.records.history import Item
from penchant.reports.report import Row, Section, Table
from penchant.reports.timing import check_agreement, interleave
from penchant.scoring.similarity import Neighbours
from penchant_bench.fixtures import Fixtures, fill
from penchant_bench.generator import Generator, Target, post
from penchant_bench.processes import PENCHANT, run_to_end
from penchant_bench.rates import first_reply
from penchant_bench.workloads import Request
from penchant_train.data.neighbours import NEIGHBOURS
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
    tables = [Table(title, rows, note), _pages(fixtures, model, requests), _mailing(fixtures)]
    return Section("Ranking a catalogue", tables)


def _pages(fixtures: Fixtures, rtcn: Model, requests: list[Request]) -> Table:
    items, random = len(rtcn.catalogue), np.random.default_rng(0)
    scorer = random_scorer("dien", items=items, history_length=fixtures.reference.steps, signals=True)
    shape = items + RESERVED, NEIGHBOURS
    listed = random.integers(RESERVED, items + RESERVED, shape, np.int32)
    scorer.neighbours = Neighbours(listed, np.full(shape, 0.1, np.float16))
    dien = Model.load(export(scorer, fixtures.new_folder()), device="cpu", threads=1)
    for model in (rtcn, dien):
        model.update_items(Item(f"i{item}", {"brand": "rare"}) for item in range(0, items, 100))
    dien.update_items([Item("new", {"category": "c1"})])

    def ranking(model: Model, **filter: str) -> Callable[[Request], object]:
        return lambda request: model.rank(request.user_id, K, history=request.history, filter=filter)

    contenders = {
        "R-TCN": ranking(rtcn),
        "R-TCN, with a filter that keeps 1%": ranking(rtcn, brand="rare"),
        "DIEN with signals, shortlisted": ranking(dien),
        "DIEN with signals, with that filter": ranking(dien, brand="rare"),
        "similar to a trained item": lambda request: dien.similar(request.history[-1:], K),
        "similar to a new item": lambda _: dien.similar(["new"], K),
    }
    timings = interleave(contenders, requests, fixtures.seconds(4))
    rows: list[Row] = [
        {
            "page": name,
            "ms": timing.milliseconds,
            "times R-TCN's": timing.milliseconds / timings["R-TCN"].milliseconds,
        }
        for name, timing in timings.items()
    ]
    widths = [model.catalogue.candidate.base.shape[1] for model in (rtcn, dien)]
    note = "R-TCN's vectors have {} numbers, and DIEN's {}.".format(*widths)
    return Table(f"A shop's pages on {items:,} items, in the process, on one core", rows, note)


def _mailing(fixtures: Fixtures) -> Table:
    """The command's start is timed with one user, and taken off."""
    bundle, folder = fixtures.default_bundle("dien"), fixtures.new_folder()
    drawn = fixtures.workloads["reference"]
    requests = [
        each._replace(user_id=f"u{at}")
        for at, each in zip(range(fixtures.size(2000, quick=200)), cycle(drawn))
    ]
    store = fill(f"sqlite:///{folder / 'mailing.db'}", requests)
    (folder / "one.csv").write_text("user_id\nu0\n")
    command = [
        *PENCHANT,
        "rank",
        "--models",
        bundle.parents[1],
        "--store",
        store,
        "--device=cpu",
        "--workers=1",
    ]
    command += ["--out", folder / "mailing.csv"]
    model = Model.load(bundle, device="cpu", threads=1)
    timing = interleave(
        {"": lambda request: model.rank(request.user_id, K, history=request.history)},
        drawn,
        fixtures.seconds(2),
    )[""]
    start = run_to_end([*command, "--users", folder / "one.csv"], fixtures.timed_core).seconds
    whole = run_to_end(command, fixtures.timed_core).seconds
    rates = {
        "Model.rank, handed the history": len(timing.seconds) / sum(timing.seconds),
        "penchant rank, from SQLite to CSV": (len(requests) - 1) / max(whole - start, 1e-3),
    }
    baseline = next(iter(rates.values()))
    rows: list[Row] = [
        {"way": way, "users a second": rate, "share": rate / baseline} for way, rate in rates.items()
    ]
    title = f"DIEN's best {K} of {len(fixtures.items):,} items for {len(requests):,} users, on one core"
    return Table(title, rows, f"The command's start, {start:.1f} s, is left out.")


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
