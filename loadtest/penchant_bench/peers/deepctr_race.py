"""How much CPU time Penchant's DIEN needs to pass the best AUC of a tuned DeepCTR-Torch DIEN.

    python -m penchant_bench.peers.deepctr_race --events events.csv --items items.csv --pairs test_pairs.csv

Both train in this process, on one thread, and are evaluated on the same pairs by the same code. Neither is
charged for reading the files or for scoring the pairs. DeepCTR-Torch is not charged for building its samples,
nor for the epochs after its best. Penchant is charged for all of `fit`, validation and calibration included.
"""

import io
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path
from time import process_time
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple

import numpy as np
import sklearn.linear_model  # noqa: F401  # now, or the first timed `fit` would import it
import torch
import typer
from threadpoolctl import threadpool_limits

from penchant.errors import UserError
from penchant.model import Model
from penchant.reporting.report import Row, Table
from penchant.vocabulary import PADDING
from penchant_train.data.dataset import Dataset, Sources
from penchant_train.data.negatives import Negatives
from penchant_train.evaluation.cases import GIVEN, Case, draw_cases
from penchant_train.evaluation.holdout import Holdout, load_holdout
from penchant_train.evaluation.measuring import measure_clicks
from penchant_train.evaluation.metrics import ClickMetrics
from penchant_train.evaluation.replay import ServedModel
from penchant_train.export.publishing import export
from penchant_train.models.recipe import recipe_for_log
from penchant_train.training.trainer import fit

STEPS, WIDTH, INITIAL_SPREAD, LEARNING_RATE, BATCH = 20, 16, 0.05, 4e-3, 512
PATIENCE = 2


class TrainingResult(NamedTuple):
    epochs: int
    auc: float
    cpu_seconds: float


class DeepCtrPeer:
    """DeepCTR-Torch's DIEN with the AUGRU and the auxiliary loss, over item ids and categories."""

    def __init__(self, past: Dataset, seed: int, alpha: float) -> None:
        # Importing the library would ask the network for its newest version, through this module.
        sys.modules["deepctr_torch.utils"] = SimpleNamespace(check_version=lambda version: None)  # type: ignore[assignment]
        from deepctr_torch.inputs import SparseFeat, VarLenSparseFeat
        from deepctr_torch.models import DIEN

        self._past, self._random = past, np.random.default_rng(seed)
        self._codes = {"item": np.arange(past.items.vocabulary.size, dtype=np.int32)}
        if "category" in past.items.attributes:
            self._codes["category"] = past.items.attributes["category"].codes
        self._negatives = Negatives(past, np.bincount(past.history, minlength=past.items.vocabulary.size))
        columns = []
        for name, codes in self._codes.items():
            size = int(codes.max()) + 1
            columns.append(SparseFeat(name, size, WIDTH))
            for prefix in ("hist", "neg_hist"):
                steps = SparseFeat(f"{prefix}_{name}", size, WIDTH, embedding_name=name)
                columns.append(VarLenSparseFeat(steps, STEPS, length_name="length"))
        self._model = DIEN(
            columns, list(self._codes), "AUGRU", True, alpha, init_std=INITIAL_SPREAD, seed=seed
        )
        self._model.compile(torch.optim.Adam(self._model.parameters(), LEARNING_RATE), "binary_crossentropy")

    def epoch(self) -> float:
        """Every event that has a history, against a fresh negative drawn by popularity -> CPU seconds"""
        past = self._past
        targets = np.flatnonzero(past.end > past.start)
        first = np.maximum(past.start[targets], past.end[targets] - STEPS)
        live = np.arange(STEPS) < (past.end[targets] - first)[:, None]
        history = np.where(live, past.history.take(first[:, None] + np.arange(STEPS), mode="clip"), PADDING)
        drawn, _ = self._negatives.for_each(targets, 1 + STEPS, self._random)
        inputs = self._inputs(past.item[targets], drawn[:, 0], history, drawn[:, 1:] * live)
        labels = np.repeat(np.array([1, 0], np.float32), len(targets))
        started = process_time()
        with redirect_stdout(io.StringIO()):
            self._model.fit(inputs, labels, BATCH, verbose=0)
        return process_time() - started

    def auc(self, cases: list[Case]) -> float:
        rows, history = self._past.items.vocabulary.rows, np.full((len(cases), STEPS), PADDING)
        for steps, case in zip(history, cases, strict=True):
            recent = rows(case.seen[-STEPS:])
            steps[: len(recent)] = recent
        positives = rows([case.positive for case in cases])
        negatives = rows([case.negatives[GIVEN] for case in cases])
        scores = self._model.predict(self._inputs(positives, negatives, history, history), 4096).ravel()
        user, clicked = np.tile(np.arange(len(cases)), 2), np.repeat([True, False], len(cases))
        return ClickMetrics(user, clicked, scores, True)(np.ones(len(cases)))["AUC"]

    def _inputs(
        self, positives: np.ndarray, negatives: np.ndarray, history: np.ndarray, not_clicked: np.ndarray
    ) -> dict[str, Any]:
        """Rows: [N], [N], [N, T], [N, T] -> the library's columns for 2N samples, the positives first"""
        history, not_clicked = np.tile(history, (2, 1)), np.tile(not_clicked, (2, 1))
        parts = {"": np.r_[positives, negatives], "hist_": history, "neg_hist_": not_clicked}
        inputs = {
            prefix + name: codes[rows]
            for name, codes in self._codes.items()
            for prefix, rows in parts.items()
        }
        return inputs | {"length": (history != PADDING).sum(1, dtype=np.int32)}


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
            served = Model.load(export(scorer, Path(models)), device="cpu", threads=1)
            auc = measure_clicks(ServedModel(served, holdout.log), holdout, cases)[GIVEN](
                np.ones(len(cases))
            )["AUC"]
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
    try:
        typer.run(race)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
