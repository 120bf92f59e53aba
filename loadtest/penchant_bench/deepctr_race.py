"""How much CPU time Penchant's DIEN needs to pass the best AUC of a tuned DeepCTR-Torch DIEN.

    python -m penchant_bench.deepctr_race --events events.csv --items items.csv --pairs test_pairs.csv

Both train in this process, on one thread, and are evaluated on the same pairs by the same code. Neither is
charged for reading the files or for scoring the pairs. DeepCTR-Torch is not charged for building its samples,
nor for the epochs after its best. Penchant is charged for all of `fit`, validation and calibration included.
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from time import process_time
from typing import Annotated, NamedTuple

import numpy as np
import sklearn.linear_model  # noqa: F401  # now, or the first timed `fit` would import it
import torch
import typer
from threadpoolctl import threadpool_limits

from penchant.errors import UserError
from penchant.reports.report import Row, Table
from penchant_bench.command import run
from penchant_bench.peers.deepctr_dien import DeepCtrPeer
from penchant_bench.speed.workloads import load
from penchant_train.data.dataset import Dataset
from penchant_train.data.loading import Sources
from penchant_train.evaluation.cases import GIVEN, Case, draw_cases
from penchant_train.evaluation.holdout import Holdout, load_holdout
from penchant_train.evaluation.measuring import measure_clicks
from penchant_train.evaluation.replay import ServedModel
from penchant_train.export.publishing import export
from penchant_train.models.recipe import recipe_for_log
from penchant_train.training.trainer import fit

PATIENCE = 2


class TrainingResult(NamedTuple):
    epochs: int
    auc: float
    cpu_seconds: float


def train_peer(
    past: Dataset, cases: list[Case], most_epochs: int, seed: int, alpha: float
) -> Iterator[TrainingResult]:
    """One training, until it stops improving. Its seconds add up."""
    peer, seconds, best = DeepCtrPeer(past, seed, alpha), 0.0, TrainingResult(0, 0, 0)
    for epoch in range(1, most_epochs + 1):
        seconds += peer.epoch()
        result = TrainingResult(epoch, peer.auc(cases), seconds)
        yield result
        best = result if result.auc > best.auc else best
        if epoch - best.epochs >= PATIENCE:
            return


def train_penchant(holdout: Holdout, cases: list[Case], seed: int) -> Iterator[TrainingResult]:
    """Each a training from scratch, because the learning rate's schedule spans the epochs."""
    for epochs in count(1):
        recipe = recipe_for_log("dien", holdout.past, popularity_prior=False, epochs=epochs, seed=seed)
        started = process_time()
        scorer = fit(holdout.past, recipe)
        seconds = process_time() - started
        with tempfile.TemporaryDirectory(prefix="penchant-") as models:
            served = ServedModel(load(export(scorer, Path(models))), holdout.log)
            auc = measure_clicks(served, holdout, cases)[GIVEN](np.ones(len(cases)))["AUC"]
        yield TrainingResult(epochs, auc, seconds)


def verdict(theirs: list[TrainingResult], ours: list[TrainingResult]) -> str:
    best, last = max(theirs, key=lambda result: result.auc), ours[-1]
    lines = [f"DeepCTR-Torch's best AUC was {best.auc:.4f}, after {best.cpu_seconds:.1f} CPU seconds."]
    if theirs[-1].epochs - best.epochs < PATIENCE:
        lines.append("It may still have been improving when --peer-epochs stopped it.")
    if last.auc <= best.auc:
        return "\n".join([*lines, f"Penchant did not pass it in {last.epochs} epochs."])
    spent = sum(result.cpu_seconds for result in ours)
    lines += [
        f"Penchant passed it with {last.auc:.4f}, in a training of {last.cpu_seconds:.1f} CPU seconds.",
        f"Ratio: {best.cpu_seconds / last.cpu_seconds:.1f}. "
        f"With Penchant's shorter trainings counted too: {best.cpu_seconds / spent:.1f}.",
    ]
    return "\n".join(lines)


def race(
    events: Annotated[Path, typer.Option(help="The log to train on, without labels.")],
    pairs: Annotated[Path, typer.Option(help="user_id, positive, negative.")],
    items: Annotated[Path | None, typer.Option(help="item_id and category.")] = None,
    peer_epochs: Annotated[int, typer.Option(min=1, help="At most, for DeepCTR-Torch.")] = 12,
    peer_alpha: Annotated[float, typer.Option(min=0, help="The weight of its auxiliary loss.")] = 1.0,
    epochs: Annotated[int, typer.Option(min=1, help="At most, for Penchant.")] = 8,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Race Penchant's default DIEN to the best AUC of DeepCTR-Torch's."""
    holdout = load_holdout(Sources(events, items), pairs=pairs)
    if holdout.past.has_impressions:
        raise UserError(f"the race samples its own negatives. Remove the rows with label 0 from {events}")
    past, cases = holdout.past, draw_cases(holdout).asked
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    theirs: list[TrainingResult] = []
    ours: list[TrainingResult] = []
    with threadpool_limits(1):
        for result in train_peer(past, cases, peer_epochs, seed, peer_alpha):
            print(f"DeepCTR-Torch: {result}", file=sys.stderr)
            theirs.append(result)
        for result in train_penchant(holdout, cases, seed):
            print(f"Penchant: {result}", file=sys.stderr)
            ours.append(result)
            if result.auc > max(each.auc for each in theirs) or result.epochs == epochs:
                break
    rows: list[Row] = [
        {"library": name, "epochs": result.epochs, "AUC": result.auc, "CPU seconds": result.cpu_seconds}
        for name, results in (("DeepCTR-Torch", theirs), ("Penchant", ours))
        for result in results
    ]
    print(Table(f"DIEN on {len(cases):,} pairs, on one thread", rows, verdict(theirs, ours), digits=4).text())


if __name__ == "__main__":
    run(race)
