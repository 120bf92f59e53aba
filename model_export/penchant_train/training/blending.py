"""Fits on held-out rows: the weights with which a score's parts are added, and its calibration."""

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import expit, logsumexp, softmax

from penchant.bundles.blend import BlendRow, Terms

PULL = np.array([2.0, 2.0, 2.0, 0.5])  # a few rows can suggest any weights, so they are drawn to an even mean
LEAST_SCALE = 0.05  # a few rows can give a slope that would flatten or reverse the order
# Neither network may reverse its own order.
BOUNDS = [(LEAST_SCALE, None), (0.0, None), (None, None), (None, None)]


def fit_blend(
    parts: np.ndarray, is_repeat: np.ndarray, labels: np.ndarray, offsets: np.ndarray, shift: float
) -> BlendRow:
    """parts: [M, K, 3], the logits of the signals, the sequence and the prior; the others: [M, K]

    With drawn negatives, K > 1, only the order within a row is fitted, and the level is set afterwards.
    """
    terms = np.concatenate([parts, np.ones_like(parts[..., :1])], 2).astype(float)
    design = np.concatenate([terms * ~is_repeat[..., None], terms * is_repeat[..., None]], 2)
    even, ranks = np.array([0.5, 0.5, 0.5, shift]), labels.shape[1] > 1

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits, (new, repeat) = design @ weights + offsets, weights.reshape(2, 4)
        total = (logsumexp(logits, 1) if ranks else np.logaddexp(0, logits)).sum() - logits[labels].sum()
        errors = (softmax(logits, 1) if ranks else expit(logits)) - labels
        gap, step = new - even, repeat - new  # repeats, which may be few, are drawn to the new items
        pull = 2 * np.r_[PULL * (gap - step), PULL * step]
        return total + PULL @ (gap**2 + step**2), np.tensordot(errors, design, 2) + pull

    weights = minimize(loss, np.r_[even, even], jac=True, bounds=2 * BOUNDS, tol=1e-10).x
    if labels.any() and not labels.all():
        weights[3::4] += shift_for(labels.mean(), design @ weights + offsets)
    return Terms(*weights[:4].tolist()), Terms(*weights[4:].tolist())


def fit_line(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Both [M, K] -> the scale and shift that make the logits log-odds. A row's negatives count as one."""
    counts = np.where(labels, 1, 1 / max(labels.shape[1] - 1, 1))

    def loss(line: np.ndarray) -> float:
        fitted = line[0] * logits + line[1]
        return (counts * np.logaddexp(0, np.where(labels, -fitted, fitted))).sum() + line[0] ** 2 / 2

    return tuple(minimize(loss, np.array([1.0, 0.0]), bounds=BOUNDS[::2]).x.tolist())


def thinned_shift(
    rate: float, logits: np.ndarray, clicked: np.ndarray, kept: float, observed: np.ndarray | float = 1.0
) -> float:
    """As `shift_for`, in a log that kept a share of the non-clicks. Adding log(kept) gives the true rate."""
    weights = np.where(clicked, 1, 1 / kept).reshape(logits.shape) * observed
    return shift_for(rate / (rate + (1 - rate) / kept), logits, weights) - float(np.log(kept))


def shift_for(rate: float, logits: np.ndarray, weights: np.ndarray | None = None) -> float:
    """What to add to the logits for their mean probability, under these weights, to be `rate`."""
    reach = np.abs(logits).max() + 50
    return brentq(lambda shift: np.average(expit(logits + shift), weights=weights) - rate, -reach, reach)
