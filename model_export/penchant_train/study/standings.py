"""Contenders' figures as means over their seeds, with intervals, and the gaps between them."""

from collections.abc import Mapping, Sequence

import numpy as np

from penchant.reports.report import Row
from penchant_train.evaluation.metrics import interval
from penchant_train.evaluation.results import Estimate
from penchant_train.study.runs import Measurement


class Standings:
    """`main` is the figure that was resampled. Each contender has measurements for each of its seeds."""

    def __init__(self, main: str, measurements: Mapping[str, Sequence[Measurement]]) -> None:
        self.main, self._seeds = main, max(map(len, measurements.values()))
        self.means = {
            name: {
                figure: float(np.mean([one.figures[figure] for one in each])) for figure in each[0].figures
            }
            for name, each in measurements.items()
        }
        random = np.random.default_rng(0)
        self._draws = {name: _with_resampled_seeds(each, random) for name, each in measurements.items()}

    def best(self, among: Sequence[str]) -> str:
        return max(among, key=self.figure)

    def figure(self, name: str) -> float:
        return self.means[name][self.main]

    def gap(self, name: str, other: str) -> Estimate:
        """Both are judged on the same users, so its interval is narrower than their own suggest."""
        return Estimate(
            self.figure(name) - self.figure(other), *interval(self._draws[name] - self._draws[other])
        )

    def row(self, name: str, figures: Sequence[str] | None = None) -> Row:
        low, high = interval(self._draws[name])
        others = {figure: self.means[name].get(figure) for figure in figures or self.means[name]}
        return {"model": name, self.main: self.figure(name), "95% interval": f"{low:.4f}-{high:.4f}"} | others

    @property
    def note(self) -> str:
        if self._seeds == 1:
            return "Intervals come from resampling users. With one seed they leave out the luck of training."
        return f"Means over {self._seeds} seeds. Intervals come from resampling both users and seeds."


def _with_resampled_seeds(measurements: Sequence[Measurement], random: np.random.Generator) -> np.ndarray:
    draws = np.array([one.draws for one in measurements])  # [seeds, resamples]
    return np.take_along_axis(draws, random.integers(len(draws), size=draws.shape), 0).mean(0)
