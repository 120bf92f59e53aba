"""`penchant bench clicks`: Penchant beside LightGBM, on the later part of a log of impressions."""

import asyncio
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np

from penchant import Client, Model
from penchant.cli.ingesting import ingest_files
from penchant.errors import UserError
from penchant.files.reading.paths import find_files
from penchant.reports.report import Row, Section, Table
from penchant.reports.timing import usable_cores
from penchant.scoring.query import Query
from penchant.signals import DAY
from penchant.stores import StoreOptions, open_store
from penchant_bench.peers import boosted_trees
from penchant_bench.processes import serve
from penchant_bench.speed.workloads import load
from penchant_train.data.dataset import Sources
from penchant_train.evaluation.evaluate import add_new_items, as_trained
from penchant_train.evaluation.holdout import Holdout, load_holdout
from penchant_train.evaluation.metrics import PAGE_AUC, PREDICTED, ClickMetrics
from penchant_train.evaluation.replay import ServedModel, Visit, item_ids, requests, score_pages
from penchant_train.training.pipeline import train

FIGURES = ("AUC", PAGE_AUC, "log loss", PREDICTED)
EXPORT_AGE = 90 * DAY
PATIENCE_SECONDS = 60


def run(
    sources: Sources,
    test: Path,
    kind: str = "dien",
    choices: Mapping[str, Any] | None = None,
    bundle: Path | None = None,
    reference: Path | None = None,
    http: bool = True,
    callers: bool = True,
) -> Section:
    """Without `bundle` a model is trained, and without `reference` one with no signals."""
    with tempfile.TemporaryDirectory(prefix="penchant-") as scratch:
        folder, settings = Path(scratch), dict(choices or {})
        seconds = None
        if bundle is None:
            _holdout(sources, test)  # refuse the wrong files before the long work
            started = process_time()
            bundle = Path(train(sources, kind, folder / "trained", device="cpu", **settings)["bundle"])
            seconds = process_time() - started
        model = load(bundle)
        sources = _with_columns_of(model, sources)
        replay = _Replay(_holdout(sources, test), with_items=bool(sources.items))

        _say("Fitting LightGBM.")
        started = process_time()
        peer = boosted_trees.predict(replay.log, replay.held)
        theirs = {"": "LightGBM", **replay.figures(peer), "CPU seconds to train": process_time() - started}
        _say("Replaying in this process.")
        scores = replay.in_process(model)
        rows: list[Row] = [{"": "Penchant", **replay.figures(scores), "CPU seconds to train": seconds}]
        note = "Both sides read the same columns. LightGBM's time includes its counters and its predictions."
        if http:
            _say("Replaying over HTTP.")
            served = _over_http(replay, bundle, model, sources, folder)
            rows = [rows[0] | {"": "Penchant, over HTTP"} | replay.figures(served), rows[0]]
            note += f" A score over HTTP is at most {np.abs(served - scores).max():.1e} from that in process."
        gaps = [f"{rows[0][name] - theirs[name]:+.4f} in {name}" for name in FIGURES[:2] if name in theirs]
        conclusion = f"Penchant less LightGBM: {' and '.join(gaps)}."
        if model.manifest.signals:
            alone = replay.figures(replay.in_process(_without_sequence(load(bundle))))
            aucs = {name: alone[name] for name in FIGURES[:2] if name in alone}
            rows.append({"": "Penchant's signals alone"} | aucs)
            added = [f"{rows[-2][name] - auc:+.4f} in {name}" for name, auc in aucs.items()]
            conclusion += f" The sequence model adds {' and '.join(added)} to the signals."
        tables = [Table(f"{len(replay.rows):,} impressions of {test.name}", [*rows, theirs], note, digits=4)]

        if callers:
            if reference is None:
                plain: dict[str, Any] = settings | {"signals": False}
                made = train(sources, model.manifest.kind, folder / "plain", device="cpu", **plain)
                reference = Path(made["bundle"])
            _say("Replaying callers who send less.")
            models = {"this": model, "reference": load(reference)}
            tables.append(Table("Callers who send less", list(replay.callers(models)), digits=4, names=2))
    return Section("Clicks", tables, conclusion=conclusion)


class _Replay:
    def __init__(self, holdout: Holdout, with_items: bool) -> None:
        self.log, self.held, self._with_items = holdout.log, holdout.held, with_items
        self.rows = np.flatnonzero(holdout.held & holdout.log.shown)

    def figures(self, scores: np.ndarray) -> dict[str, float]:
        log, one_user = self.log, np.zeros(len(self.rows), int)
        found = ClickMetrics(one_user, log.clicked[self.rows], scores, True, log.pages(self.rows))(np.ones(1))
        return {name: found[name] for name in FIGURES if name in found}

    def in_process(self, model: Model, caller: type[ServedModel] = ServedModel, **stored: Any) -> np.ndarray:
        """stored: `shown` and `acted`, [N] bool, if the store holds less than the log."""
        if self._with_items:
            add_new_items(model, self.log)
        return score_pages(caller(model, replace(self.log, **stored)), self.log, self.rows)

    def callers(self, models: Mapping[str, Model]) -> Iterator[Row]:
        past = {"shown": self.log.shown & ~self.held, "acted": self.log.acted & ~self.held}
        ways: dict[str, tuple[type[ServedModel], dict[str, np.ndarray]]] = {
            "has only ever stored clicks": (ServedModel, {"shown": np.zeros_like(self.held)}),
            "ingested the log, then posts only clicks": (ServedModel, {"shown": past["shown"]}),
            "passes plain ids as history": (_PlainIds, {}),
            f"posts nothing, {EXPORT_AGE // DAY} days after the export": (_MonthsLater, past),
        }
        for way, (caller, stored) in ways.items():
            for name, model in models.items():
                yield {"caller": way, "model": name} | self.figures(self.in_process(model, caller, **stored))


class _PlainIds(ServedModel):
    def query(self, visit: Visit, candidates: Sequence[str] | None) -> Query:
        return replace(super().query(visit, candidates), activity=None)


class _MonthsLater(ServedModel):
    def query(self, visit: Visit, candidates: Sequence[str] | None) -> Query:
        return super().query(visit._replace(timestamp=visit.timestamp + EXPORT_AGE), candidates)


def _over_http(replay: _Replay, bundle: Path, model: Model, sources: Sources, folder: Path) -> np.ndarray:
    store, events = f"sqlite:///{folder / 'store.db'}", find_files(sources.events)
    items = find_files(sources.items) if sources.items else []
    opened = open_store(store, StoreOptions(timeout=PATIENCE_SECONDS))
    with redirect_stdout(sys.stderr):
        asyncio.run(ingest_files(opened, list(events), list(items), sources.layout, ()))
    version = bundle if (bundle / "manifest.json").exists() else bundle / str(model.version)
    (folder / "served" / "model").mkdir(parents=True)
    (folder / "served" / "model" / "1").symlink_to(version.absolute())
    with (
        serve(folder / "served", usable_cores(), store=store, store_timeout=PATIENCE_SECONDS) as server,
        Client(server.url, timeout=PATIENCE_SECONDS) as client,
    ):
        return _play(client, replay)


def _play(client: Client, replay: _Replay) -> np.ndarray:
    """Score all the pages of one time, then post their impressions, and then their clicks."""
    log, rows = replay.log, np.flatnonzero(replay.held)
    scores, ids = np.empty(len(log.user)), item_ids(log)
    pages = [rows[span] for span in requests(log, rows)]
    for _, together in groupby(pages, lambda page: log.timestamp[page[0]]):
        impressions, events = [], []
        for page in together:
            visit, shown = Visit.of(log, page[0])._asdict(), page[log.shown[page]]
            if len(shown):
                items = ids[log.item[shown]].tolist()
                scores[shown] = client.send("POST", "v1/score", visit | {"candidates": items}).json()[
                    "scores"
                ]
                impressions.append(visit | {"items": items})
            del visit["context"]
            events += [
                visit
                | {"item_id": ids[log.item[row]], "behavior": log.behavior.values[log.behavior.codes[row]]}
                for row in page[log.acted[page]]
            ]
        for route, batch in {"impressions": impressions, "events": events}.items():
            if batch:
                client.send("POST", f"v1/{route}", {route: batch})
    return scores[replay.rows]


def _holdout(sources: Sources, test: Path) -> Holdout:
    holdout = load_holdout(sources, test)
    if not (holdout.past.has_impressions and holdout.on_impressions):
        raise UserError("--events and --test must both be impressions, with a label of 1 or 0")
    if holdout.log.timestamp[holdout.held].min() < holdout.past.timestamp.max():
        raise UserError(f"{test} must begin after --events ends, or the store would know its future")
    return holdout


def _with_columns_of(model: Model, sources: Sources) -> Sources:
    """So that the peer reads just what the model does."""
    card = model.manifest
    context, of_items, of_users = (
        [f"{feature.name}:{feature.kind}" for feature in features]
        for features in (card.context_features, card.item_features, card.user_features)
    )
    return replace(
        as_trained(sources, [model]), context=context, item_features=of_items, user_features=of_users
    )


def _without_sequence(model: Model) -> Model:
    rows = model.manifest.blend.rows
    for name, (new, repeat) in rows.items():
        rows[name] = new._replace(sequence=0), repeat._replace(sequence=0)
    return model


def _say(line: str) -> None:
    print(line, file=sys.stderr)
