"""A log cut in time: the past, which both sides learn from, and the later pages, on which they are judged."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from penchant import files
from penchant.errors import UserError
from penchant.files.database import Database, has_row
from penchant.files.log import declared_columns
from penchant.files.reading.paths import find_files
from penchant.records.feedback import CLICK, FeedbackRule
from penchant.signals.attribution import CLICKED, NO_SHOWING, OTHER, SHOWING, attribute
from penchant_bench.peers.boosted_trees import BoostedTrees
from penchant_train.data.dataset import Dataset
from penchant_train.data.loading import Sources, load_dataset
from penchant_train.evaluation.metrics import PAGE_AUC, PREDICTED, ClickMetrics

TEST_SHARE = 0.3  # of a log's impressions, where no file holds the later ones
VALIDATION_SHARE = 0.2  # of those before the test
FIGURES = ("AUC", PAGE_AUC, "log loss", PREDICTED)
NEVER = 2**62

Scores = np.ndarray  # [later impressions, 1 + goals]


@dataclass
class Split:
    past: Sources  # files with our own column names
    log: Dataset  # both parts
    later: np.ndarray  # [N] bool

    @cached_property
    def rows(self) -> np.ndarray:
        """The places of the later impressions."""
        return np.flatnonzero(self.later & self.log.shown)

    @property
    def outcomes(self) -> tuple[str, ...]:
        return CLICK, *self.log.goals

    @property
    def feedback_flags(self) -> dict[str, Any]:
        """Those that were given, for a command."""
        given = self.past.feedback
        return {name: ",".join(value) if name == "clicks" else value for name, value in given.items()}

    def peer(self) -> BoostedTrees:
        log, has_showing = self.log, self._has_showing()
        goals = [log.for_goal(goal).is_click for goal in log.goals]
        credited = [events & has_showing for events in (log.is_click, *goals)]
        return BoostedTrees(log, log.shown & ~self.later, log.is_click, credited)

    def _has_showing(self) -> np.ndarray:
        """[N] bool, for events."""
        log, rule = self.log, self.log.feedback or FeedbackRule()
        is_click = np.isin(log.behavior.values, rule.clicks)[log.behavior.codes]
        kinds = np.select([log.shown, is_click], [SHOWING, CLICKED], OTHER)
        return attribute(log.pairs(), log.timestamp, kinds, log.request, rule) != NO_SHOWING

    def figures(self, scores: Scores, outcome: str = CLICK) -> dict[str, float]:
        at, one_user = self.outcomes.index(outcome), np.zeros(len(self.rows), int)
        labels, pages = self.log.outcomes(self.rows)[:, at], self.log.pages(self.rows)
        found = ClickMetrics(one_user, labels, scores[:, at], True, pages)(np.ones(1))
        return {name: found[name] for name in FIGURES if name in found}


def split(sources: Sources, test: Path | None, validate: bool, folder: Path) -> Split:
    """With `validate`, the test's pages are left out, and those just before them take their place."""
    features = (*sources.context, *sources.candidate_features, *sources.item_features, *sources.user_features)
    used = declared_columns((*features, *sources.text))
    with files.connect() as db:
        tables = [files.read_events(db, path, sources.layout, used) for path in find_files(sources.events)]
        times, stop = _impression_times(db, tables, "--events"), NEVER
        if not test:
            start = int(np.quantile(times, 1 - TEST_SHARE))
        elif validate:
            start = times.max() + 1
        else:
            tables.append(files.read_events(db, test, sources.layout, used))
            if (start := _impression_times(db, tables[-1:], "--test").min()) < times.max():
                raise UserError(f"{test} must begin after --events ends, or the store would know its future")
        if validate:
            start, stop = int(np.quantile(times[times < start], 1 - VALIDATION_SHARE)), start
        past, later = (
            [
                path
                for at, table in enumerate(tables)
                for path in _write(db, table, folder / f"{name}-{at}", rows)
            ]
            for name, rows in (
                ("past", f"timestamp < {start}"),
                ("later", f"timestamp >= {start} AND timestamp < {stop}"),
            )
        )
        items, users = (
            _write(db, read(db, paths, sources.layout, used), folder / name) if paths else None
            for name, read, paths in (
                ("items", files.read_items, sources.items),
                ("users", files.read_users, sources.users),
            )
        )
    plain = replace(sources, events=past, items=items, users=users, layout=files.Layout())
    log = load_dataset(replace(plain, events=past + later))
    return Split(plain, log, log.timestamp >= start)


def _impression_times(db: Database, tables: list[files.LoadedTable], flag: str) -> np.ndarray:
    labelled = (f"SELECT timestamp FROM {table.name} WHERE label IS NOT NULL" for table in tables)
    times = db.sql(" UNION ALL ".join(labelled)).fetchnumpy()["timestamp"]
    if not len(times):
        raise UserError(f"{flag} must hold impressions, with a label of 1 or 0")
    return times


def _write(db: Database, table: files.LoadedTable, stem: Path, rows: str = "true") -> list[Path]:
    """One file, or none if no row is chosen. Events that came without labels go without them."""
    chosen, path = db.table(table.name).filter(rows), stem.with_suffix(".parquet")
    if not len(chosen):
        return []
    kept = [
        name for name in chosen.columns if name != "label" or has_row(db, table.name, "label IS NOT NULL")
    ]
    chosen.select(*map(files.quoted, kept)).to_parquet(str(path))
    return [path]
