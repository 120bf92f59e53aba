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
from penchant.records.feedback import CLICK, DAY
from penchant.reports.report import Row, Section, Table
from penchant.scoring.query import Query
from penchant_bench.processes import childrens_cpu_seconds, penchant
from penchant_bench.quality.http_replay import over_http
from penchant_bench.quality.split import FIGURES, Scores, Split, split
from penchant_bench.speed.workloads import load
from penchant_train.data.loading import Sources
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
        scores: dict[str, Scores] = {}
        seconds: dict[str, float] = {}
        note, callers = "Both sides read the same columns, except that LightGBM reads no text.", []
        if contest.side != "lightgbm":
            bundle = contest.bundle
            if bundle is None:
                bundle, seconds[OURS] = _train(parts, **contest.training)
            _say("Replaying in this process.")
            scores[OURS] = _in_process(parts, load(bundle))
            if contest.http:
                _say("Replaying over HTTP.")
                scores = {SERVED: over_http(parts, bundle, contest.wait, Path(scratch))} | scores
                gap = np.abs(scores[SERVED] - scores[OURS]).max()
                note += f" A score over HTTP is at most {gap:.1e} from that in the process."
                note += " Two servers took turns, with late clicks and late counting." * (not contest.wait)
            if contest.callers:
                plain = {
                    **contest.training,
                    "out": Path(scratch, "reference"),
                    "goal": None,
                    "text": None,
                    "candidate_feature": None,
                }
                reference = contest.reference or _train(parts, "--no-signals", **plain)[0]
                _say("Replaying callers who send less.")
                callers = list(_callers(parts, {"this": bundle, "reference": reference}))
        if contest.side != "penchant":
            _say("Fitting LightGBM.")
            started = process_time()
            scores[PEER] = _by_lightgbm(parts)
            seconds[PEER] = process_time() - started
    rows: list[Row] = [
        {"outcome": outcome, "side": side, **parts.figures(scores[side], outcome)}
        | {"CPU seconds to train": seconds.get(side) if outcome == CLICK else None}
        for outcome in parts.outcomes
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


def _train(parts: Split, *switches: str, **flags: Any) -> tuple[Path, float]:
    """The bundle, and the CPU seconds of the whole command."""
    past = parts.past
    flags = (
        {"events": past.events, "items": past.items, "users": past.users, "context": past.context}
        | {"item_feature": past.item_features, "user_feature": past.user_features, "goal": past.goals}
        | {"candidate_feature": past.candidate_features, "text": past.text, "text_model": past.text_model}
        | parts.feedback_flags
        | flags
    )
    started, command = childrens_cpu_seconds(), penchant("train", "--force", *switches, device="cpu", **flags)
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)  # it has said why
    bundle = Path(orjson.loads(done.stdout)["bundle"])
    _say(f"To replay this model again, pass --model {bundle}")
    return bundle, childrens_cpu_seconds() - started


def _by_lightgbm(parts: Split) -> Scores:
    peer, outcomes = parts.peer(), parts.log.outcomes(np.arange(len(parts.later))).T
    return np.transpose(
        [peer.fit(labels).predict(peer.table[parts.rows], num_threads=1) for labels in outcomes]
    )


def _in_process(
    parts: Split,
    model: Model,
    caller: type[ServedModel] = ServedModel,
    **stored: Any,
) -> Scores:
    """stored: `shown` and `acted`, [N] bool, if the store holds less than the log."""
    log, rows = parts.log, parts.rows
    if parts.past.items:
        add_new_items(model, log)
    served, ids = caller(model, replace(log, **stored)), item_ids(log)[log.item[rows]].tolist()
    goals = [goal for goal in log.goals if goal in model.manifest.goals]  # a reference has none
    scores = np.empty((len(rows), 1 + len(goals)))
    for page in requests(log, rows):
        answer = model.answer(served.query(Visit.of(log, rows[page]), ids[page]))
        scores[page] = np.transpose([answer.scores, *(answer.goals[goal] for goal in goals)])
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
            scores = _in_process(parts, load(bundle), caller, **stored)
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
    features = {
        "context": card.context_features,
        "item_features": card.given_item_features,
        "user_features": card.user_features,
        "candidate_features": card.candidate_features,
    }
    declared: Row = {what: [f"{each.name}:{each.kind}" for each in features[what]] for what in features}
    return replace(as_trained(sources, [model]), **declared)


def _say(line: str) -> None:
    print(line, file=sys.stderr)
