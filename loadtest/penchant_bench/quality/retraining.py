"""`penchant bench retraining`: a warm start beside training afresh, and what the gate holds back."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from time import process_time
from typing import Any

import duckdb
import numpy as np
from sklearn.metrics import roc_auc_score

from penchant.errors import UserError
from penchant.reports.report import Row, Section, Table
from penchant_bench.speed.workloads import load
from penchant_train.data.loading import Sources
from penchant_train.evaluation.evaluate import add_new_items
from penchant_train.evaluation.holdout import load_holdout
from penchant_train.evaluation.replay import replay
from penchant_train.export.gate import verdict_in
from penchant_train.training.pipeline import train

NEWEST_SHARE = 0.1
SLICE_ROWS = 30_000
GROWTH = (0.02, 0.05, 0.1, 0.15)  # how far each retraining moves on, as a share of a slice


class LogParts:
    """Files of a log's rows between two places in time order. Rows of one time stay together."""

    def __init__(self, sources: Sources, folder: Path) -> None:
        self._sources, self._folder, self._db = sources, folder, duckdb.connect()
        try:
            self._db.read_csv(str(sources.events), all_varchar=True).create("log")
            self._times = self._db.sql("SELECT timestamp::BIGINT AS t FROM log ORDER BY t").fetchnumpy()["t"]
        except duckdb.Error as error:
            raise UserError(f"{sources.events} must be a CSV file with a whole-number timestamp") from error

    def __len__(self) -> int:
        return len(self._times)

    def between(self, start: int, stop: int, shuffled: bool = False) -> Sources:
        last = self._times[stop] if stop < len(self) else self._times[-1] + 1
        part = self._db.sql(f"FROM log WHERE timestamp::BIGINT BETWEEN {self._times[start]} AND {last - 1}")
        if shuffled:
            labels = np.random.default_rng(0).permutation(part.select("label::INT AS l").fetchnumpy()["l"])
            self._db.register("labels", {"label": labels})
            self._db.register("part", part)
            part = self._db.sql("SELECT part.* EXCLUDE label, labels.label FROM part POSITIONAL JOIN labels")
        path = self._folder / f"{start}-{stop}-{shuffled}.csv"
        part.to_csv(str(path))
        return replace(self._sources, events=path)


def run(sources: Sources, test: Path | None, retrainings: int) -> Section:
    with tempfile.TemporaryDirectory(prefix="penchant-") as scratch:
        log, tables = LogParts(sources, Path(scratch)), []
        if test:
            note = "Times run from reading the log to publishing, without starting Python and its libraries."
            rows = list(_warm_starts(log, sources, test, Path(scratch, "warm")))
            tables.append(Table(f"After the newest {NEWEST_SHARE:.0%} of the log", rows, note, digits=4))
        if retrainings:
            rows = list(_retrainings(log, retrainings, Path(scratch, "gate")))
            tables.append(Table(f"The gate, on slices of about {SLICE_ROWS:,} rows", rows, digits=4))
    return Section("Retraining", tables)


def _warm_starts(log: LogParts, sources: Sources, test: Path, models: Path) -> Iterator[Row]:
    """Each but the first goes through the gate, against the first."""
    holdout, cut = load_holdout(sources, test), round((1 - NEWEST_SHARE) * len(log))
    rows, first = np.flatnonzero(holdout.held & holdout.log.shown), models / "first" / "dien"
    ways: dict[str, tuple[Sources, Path | None]] = {
        "first": (log.between(0, cut), None),
        "afresh": (sources, None),
        "warm, on the whole log": (sources, first),
        "warm, on the newest part": (log.between(cut, len(log)), first),
    }
    for way, (part, start) in ways.items():
        if first.exists():
            shutil.copytree(first.parent, models / way)
        started = process_time()
        bundle = Path(train(part, "dien", models / way, device="cpu", start=start)["bundle"])
        seconds, model = process_time() - started, load(bundle)
        add_new_items(model, holdout.log)
        scores, labels = replay(model, holdout.log, rows), holdout.log.clicked[rows]
        figures = {"AUC": roc_auc_score(labels, scores), "predicted / real": scores.sum() / labels.sum()}
        yield {"training": way, **figures, "CPU seconds": seconds, "gate": _verdict(bundle)["gate"]}


def _retrainings(log: LogParts, count: int, models: Path) -> Iterator[Row]:
    """A window moves along the log. Every third training on it is a warm start, and each has its own seed."""
    size = min(SLICE_ROWS, len(log) // 2)
    start = (len(log) - size) // 4
    train(log.between(start, start + size), "dien", models, device="cpu")
    for turn in range(1, count + 1):
        growth, origin = GROWTH[turn % len(GROWTH)], None if turn % 3 else models / "dien"
        start = min(start + round(growth * size), len(log) - size)
        made = train(log.between(start, start + size), "dien", models, device="cpu", start=origin, seed=turn)
        way = f"{'warm' if origin else 'afresh'}, {growth:.0%} new"
        yield {"training": way} | _verdict(Path(made["bundle"]))
    later = min(start + size + size // 5, len(log))
    for way, part in {
        "truncated": log.between(start, start + size // 3),
        "shuffled labels": log.between(start, start + size, shuffled=True),
        "shuffled labels, with later rows": log.between(later - size, later, shuffled=True),
    }.items():
        yield {"training": way} | _verdict(Path(train(part, "dien", models, device="cpu")["bundle"]))


def _verdict(bundle: Path) -> dict[str, Any]:
    verdict = verdict_in(bundle)
    assert verdict
    figures = verdict.comparison.model_dump() if verdict.comparison else {}
    return {"gate": verdict.outcome} | {name.replace("_", " "): value for name, value in figures.items()}
