"""What live signals add to a request, when the items' counters are too many for the CPU's caches."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from penchant import Model
from penchant.records.history import Activity
from penchant.reports.report import Row, Section, Table
from penchant.reports.table import shown
from penchant.reports.timing import interleave
from penchant.scoring.query import Query
from penchant.signals import DAY, IMPRESSION_WINDOW
from penchant.signals.counters import OVERALL, records_of
from penchant.signals.credits import Credits
from penchant_bench.fixtures import Fixtures
from penchant_bench.workloads import Request, draw_requests
from penchant_train.export.publishing import export
from penchant_train.models.random_weights import random_scorer

NOW = 1_750_000_000_000


def run(fixtures: Fixtures) -> Section:
    items, shape = fixtures.size(1_000_000, quick=500), fixtures.reference
    ids = [f"i{item}" for item in range(items)]
    queries = [_query(request) for request in draw_requests(ids, shape)]
    contenders = {name: _contender(fixtures, ids, name == "with") for name in ("without", "with")}
    timings = interleave(contenders, queries, fixtures.seconds(3))
    plain, live = (timing.milliseconds for timing in timings.values())
    rows: list[Row] = [{"signals": name, "ms": timing.milliseconds} for name, timing in timings.items()]
    return Section(
        "Live signals",
        [Table(f"Model.answer on one core, with the default DIEN and {items:,} items", rows)],
        f"Every item has counters, and a user was shown up to {IMPRESSION_WINDOW} items. No store is read.",
        f"With {shape}, signals add {shown(100 * (live / plain - 1))}% to a request's time.",
    )


def _query(request: Request) -> Query:
    history, seen = request.history, (request.history + request.candidates[::3])[-IMPRESSION_WINDOW:]
    times, shown_times = (np.linspace(NOW - DAY, NOW, len(each)).tolist() for each in (history, seen))
    activity = Activity([""] * len(history), times, seen, shown_times)
    return Query(request.user_id, request.candidates, history, activity=activity, timestamp=NOW)


def _contender(fixtures: Fixtures, ids: list[str], signals: bool) -> Callable[[Query], object]:
    scorer = random_scorer("dien", items=len(ids), history_length=fixtures.reference.steps, signals=signals)
    if scorer.card.signals:
        scorer.card.signals.base_rate = 0.1
        scorer.card.history = replace(scorer.card.history, impressions=IMPRESSION_WINDOW)
    model = Model.load(export(scorer, fixtures.new_folder()), device="cpu", threads=1)
    if model.signals:
        rows = np.arange(len(ids))
        credits = Credits(rows, np.linspace(NOW - DAY, NOW, len(ids)), np.ones((len(ids), 3), bool))
        model.signals.reader.counters.put([*ids, OVERALL], records_of(rows, len(ids), credits))
    return model.answer
