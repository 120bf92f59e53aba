"""Ranking a whole catalogue: beside the bare NumPy product that it amounts to, and for a shop's pages."""

import json
from collections.abc import Callable

import numpy as np

from penchant import Model
from penchant.catalogue.vocabulary import RESERVED
from penchant.records.history import Item
from penchant.reports.report import Row, Section, Table
from penchant.scoring.similarity import Neighbours
from penchant_bench.processes import penchant
from penchant_bench.speed.fixtures import Fixtures, fill
from penchant_bench.speed.generator import Generator, Target, post
from penchant_bench.speed.runners import Contenders, as_commands, in_process
from penchant_bench.speed.workloads import Request, draw_requests, load
from penchant_train.data.neighbours import NEIGHBOURS
from penchant_train.export.publishing import export
from penchant_train.models.random_weights import random_scorer

K = 10
RULES: Row = {"cap": {"category": 3}, "diversity": 0.3}


def catalogue(fixtures: Fixtures) -> Section:
    items, requests = fixtures.size(1_000_000, quick=2000), fixtures.workloads["reference"][:32]
    bundle = fixtures.bundle("rtcn", items=items)
    rtcn, dien, table = (
        load(bundle),
        _dien_with_neighbours(fixtures, items),
        np.load(bundle / "candidate.npy"),
    )
    for model in rtcn, dien:
        model.update_items(Item(f"i{item}", {"brand": "rare"}) for item in range(0, items, 100))
    dien.update_items([Item("new", {"category": "c1"})])
    messages = [post("/v1/rank", {"user_id": request.user_id, "k": K}) for request in requests]
    with fixtures.serve(bundle) as server, Generator(Target(server.port, messages)) as generator:
        contenders: Contenders = {
            "NumPy": lambda _: np.argpartition(table @ table[-1], -K)[-K:],
            "R-TCN": _ranking(rtcn),
            "R-TCN, through /v1/rank": lambda _: generator.exchange(),
            "R-TCN, with a filter that keeps 1%": _ranking(rtcn, brand="rare"),
            "DIEN with signals, shortlisted": _ranking(dien),
            "DIEN with signals, with that filter": _ranking(dien, brand="rare"),
            "DIEN with signals, with a cap and diversity": lambda request: dien.rank(
                request.user_id, K, history=request.history, **RULES
            ),
            "similar to a trained item": lambda request: dien.similar(request.history[-1:], K),
            "similar to a new item": lambda _: dien.similar(["new"], K),
        }
        rows = list(in_process(fixtures, contenders, requests, 8, ["NumPy"]).values())
    note = f"NumPy is a bare product with R-TCN's vectors, of {table.shape[1]} numbers, and argpartition."
    pages = Table(f"The best {K} of {items:,} items, on one core", rows, note)
    return Section("Ranking a catalogue", [pages, _rank_users(fixtures)])


def _ranking(model: Model, **filter: str) -> Callable[[Request], object]:
    return lambda request: model.rank(request.user_id, K, history=request.history, filter=filter)


def _dien_with_neighbours(fixtures: Fixtures, items: int) -> Model:
    scorer = random_scorer("dien", items=items, history_length=fixtures.reference.steps, signals=True)
    shape = items + RESERVED, NEIGHBOURS
    listed = np.random.default_rng(0).integers(RESERVED, items + RESERVED, shape, np.int32)
    scorer.neighbours = Neighbours(listed, np.full(shape, 0.1, np.float16))
    return load(export(scorer, fixtures.new_folder()))


def _rank_users(fixtures: Fixtures) -> Table:
    models, commands = fixtures.bundle().parents[1], {}
    for count in 1, fixtures.size(2000, quick=20):
        folder, requests = fixtures.new_folder(), draw_requests(fixtures.items, fixtures.reference, count)
        flags = {"store": fill(f"sqlite:///{folder / 'users.db'}", requests), "out": folder / "best.csv"}
        commands[f"{count:,} users"] = penchant("rank", models=models, device="cpu", workers=1, **flags)
    commands["the same, with a cap and diversity"] = [
        *commands[f"{count:,} users"],
        "--request",
        json.dumps(RULES),
    ]
    title = f"penchant rank from SQLite to CSV: DIEN's best {K} of {len(fixtures.items):,} items"
    return Table(title, list(as_commands(fixtures, commands).values()))
