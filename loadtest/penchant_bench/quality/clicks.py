"""`penchant bench clicks`: Penchant beside LightGBM, on the later part of a log of impressions."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
import orjson

from penchant import Model
from penchant.errors import UserError
from penchant.records.feedback import CLICK, DAY
from penchant.reports.report import Row, Section, Table
from penchant.scoring.query import Query
from penchant_bench.processes import childrens_cpu_seconds, penchant
from penchant_bench.quality.http_replay import over_http
from penchant_bench.quality.split import FIGURES, Scores, Split, split
from penchant_bench.speed.workloads import load
from penchant_train.data.dataset import Sources
from penchant_train.evaluation.evaluate import add_new_items, as_trained
from penchant_train.evaluation.replay import ServedModel, Visit, item_ids, requests

EXPORT_AGE = 90 * DAY
OURS, SERVED, PEER = "Penchant", "Penchant, over HTTP", "LightGBM"


@dataclass
class Contest:
    """The flags of `penchant bench clicks`."""

    sources: Sources
    test: Path | None
    validate: bool
    side: str
    goals: Sequence[str]
    training: Mapping[str, object]  # further flags of `penchant train`
    bundle: Path | None
    reference: Path | None
    http: bool
    wait: bool
    callers: bool


def run(contest: Contest) -> Section:
    with tempfile.TemporaryDirectory(prefix="penchant-") as scratch:
        sources = (
            _with_columns_of(load(contest.bundle), contest.sources) if contest.bundle else contest.sources
        )
        parts = split(sources, contest.test, contest.validate, Path(scratch))
        if missing := [goal for goal in contest.goals if not parts.labels(goal).any()]:
            raise UserError(f"--goal {missing[0]}: no impression led to it. Give its events with --events")
        scores: dict[str, Scores] = {}
        seconds: dict[str, float] = {}
        note, callers = "Both sides read the same columns, except that LightGBM reads no text.", []
        if contest.side != "lightgbm":
            bundle = contest.bundle
            if bundle is None:
                bundle, seconds[OURS] = _train(parts.past, goal=contest.goals, **contest.training)
            _say("Replaying in this process.")
            scores[OURS] = _in_process(parts, load(bundle), contest.goals)
            if contest.http:
                _say("Replaying over HTTP.")
                scores = {
                    SERVED: over_http(parts, bundle, contest.goals, contest.wait, Path(scratch))
                } | scores
                gap = max(np.abs(scores[SERVED][name] - found).max() for name, found in scores[OURS].items())
                note += f" A score over HTTP is at most {gap:.1e} from that in the process."
                note += " Two servers took turns, with late clicks and no waiting." * (not contest.wait)
            if contest.callers:
                plain = {
                    **contest.training,
                    "out": Path(scratch, "reference"),
                    "text": None,
                    "text_model": None,
                }
                reference = contest.reference or _train(parts.past, "--no-signals", **plain)[0]
                _say("Replaying callers who send less.")
                callers = list(_callers(parts, {"this": bundle, "reference": reference}))
        if contest.side != "penchant":
            _say("Fitting LightGBM.")
            started = process_time()
            scores[PEER] = _by_lightgbm(parts, contest.goals)
            seconds[PEER] = process_time() - started
    rows: list[Row] = [
        {"outcome": outcome, "side": side, **parts.figures(scores[side][outcome], outcome)}
        | {"CPU seconds to train": seconds.get(side) if outcome == CLICK else None}
        for outcome in (CLICK, *contest.goals)
        for side in scores
    ]
    title = f"{len(parts.rows):,} {'validation' if contest.validate else 'test'} impressions"
    tables = [Table(title, rows, note, digits=4, names=2)]
    tables += [Table("Callers who send less", callers, digits=4, names=2)] * bool(callers)
    return Section("Clicks", tables, conclusion=_leads(rows) if contest.side == "both" else "")


def _leads(rows: Sequence[Row]) -> str:
    leads = []
    for theirs in (row for row in rows if row["side"] == PEER):
        ours = next(row for row in rows if row["outcome"] == theirs["outcome"])
        gaps = " and ".join(
            f"{ours[name] - theirs[name]:+.4f} in {name}" for name in FIGURES[:2] if name in ours
        )
        leads.append(f"{theirs['outcome']}, {gaps}")
    return f"Penchant less LightGBM: {'; '.join(leads)}."


def _train(past: Sources, *switches: str, **flags: object) -> tuple[Path, float]:
    """The bundle, and the CPU seconds of the whole command."""
    flags |= {"events": past.events, "items": past.items, "users": past.users, "context": past.context}
    flags |= {"item_feature": past.item_features, "user_feature": past.user_features}
    started, command = childrens_cpu_seconds(), penchant("train", "--force", *switches, device="cpu", **flags)
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)  # it has said why
    bundle = Path(orjson.loads(done.stdout)["bundle"])
    _say(f"To replay this model again, pass --model {bundle}")
    return bundle, childrens_cpu_seconds() - started


def _by_lightgbm(parts: Split, goals: Sequence[str]) -> Scores:
    peer = parts.peer(goals)
    trees = {outcome: peer.fit(parts.labels(outcome)) for outcome in (CLICK, *goals)}
    return {name: np.asarray(trees[name].predict(peer.table[parts.rows], num_threads=1)) for name in trees}


def _in_process(
    parts: Split,
    model: Model,
    goals: Sequence[str] = (),
    caller: type[ServedModel] = ServedModel,
    **stored: Any,
) -> Scores:
    """stored: `shown` and `acted`, [N] bool, if the store holds less than the log."""
    log, rows = parts.log, parts.rows
    if parts.past.items:
        add_new_items(model, log)
    served, ids = caller(model, replace(log, **stored)), item_ids(log)[log.item[rows]].tolist()
    scores = {outcome: np.empty(len(rows)) for outcome in (CLICK, *goals)}
    for page in requests(log, rows):
        answer = model.answer(served.query(Visit.of(log, rows[page.start]), ids[page]))
        for outcome, found in scores.items():
            found[page] = answer.scores if outcome == CLICK else answer.goals[outcome]
    return scores


def _callers(parts: Split, bundles: Mapping[str, Path]) -> Iterator[Row]:
    past = {"shown": parts.log.shown & ~parts.later, "acted": parts.log.acted & ~parts.later}
    ways: dict[str, tuple[type[ServedModel], dict[str, np.ndarray]]] = {
        "has only ever stored clicks": (ServedModel, {"shown": np.zeros_like(parts.later)}),
        "ingested the log, then posts only clicks": (ServedModel, {"shown": past["shown"]}),
        "passes plain ids as history": (_PlainIds, {}),
        f"posts nothing, {EXPORT_AGE // DAY} days after the export": (_MonthsLater, past),
    }
    for way, (caller, stored) in ways.items():
        for name, bundle in bundles.items():
            scores = _in_process(parts, load(bundle), (), caller, **stored)[CLICK]
            yield {"caller": way, "model": name} | parts.figures(scores)


class _PlainIds(ServedModel):
    def query(self, visit: Visit, candidates: Sequence[str] | None) -> Query:
        return replace(super().query(visit, candidates), activity=None)


class _MonthsLater(ServedModel):
    def query(self, visit: Visit, candidates: Sequence[str] | None) -> Query:
        return super().query(visit._replace(timestamp=visit.timestamp + EXPORT_AGE), candidates)


def _with_columns_of(model: Model, sources: Sources) -> Sources:
    """So that the peer reads just what the model does."""
    card = model.manifest
    context, of_items, of_users = (
        [f"{feature.name}:{feature.kind}" for feature in features]
        for features in (card.context_features, card.given_item_features, card.user_features)
    )
    return replace(
        as_trained(sources, [model]), context=context, item_features=of_items, user_features=of_users
    )


def _say(line: str) -> None:
    print(line, file=sys.stderr)
