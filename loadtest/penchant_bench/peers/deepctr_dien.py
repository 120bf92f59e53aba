"""The DIEN that `penchant_bench.deepctr_race` trains against, with its tuned settings."""

import io
import sys
from contextlib import redirect_stdout
from time import process_time
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from penchant.catalogue.vocabulary import PADDING
from penchant_train.data.dataset import Dataset
from penchant_train.data.negatives import Negatives
from penchant_train.evaluation.cases import GIVEN, Case
from penchant_train.evaluation.metrics import ClickMetrics

STEPS, WIDTH, INITIAL_SPREAD, LEARNING_RATE, BATCH = 20, 16, 0.05, 4e-3, 512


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
