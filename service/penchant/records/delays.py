"""How long after its showing an outcome comes, so that those still to come can be allowed for."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

QUANTILES = 100


@dataclass(frozen=True)
class Delays:
    quantiles: tuple[float, ...] = (0.0,)  # evenly spaced, in milliseconds. By default nothing is late

    @classmethod
    def fit(cls, delays: np.ndarray, ages: np.ndarray) -> Self:
        """[N] each outcome that has come: its delay, and the age of its showing when the log ends.

        Young showings have had only their quick outcomes, so the delays that were seen are too short.
        Lynden-Bell's estimate sets each delay only against the showings that are old enough to have it.
        """
        if not len(delays):
            return cls()
        steps, counts = np.unique(delays, return_counts=True)
        too_young = np.searchsorted(np.sort(np.maximum(ages, delays)), steps)
        comparable = counts.cumsum() - too_young
        # With one added, a lone old outcome cannot make all the quicker ones count for nothing.
        quicker = 1 - counts / (comparable + 1)
        arrived = np.append(quicker[:0:-1].cumprod()[::-1], 1.0)
        middles = (np.arange(QUANTILES) + 0.5) / QUANTILES
        return cls(tuple(steps[np.searchsorted(arrived, middles)].astype(float).tolist()))

    def arrived_share(self, ages: ArrayLike) -> np.ndarray:
        """Of the outcomes that showings of these ages will have in the end, the share that has come."""
        return np.searchsorted(self.quantiles, np.asarray(ages), side="right") / len(self.quantiles)
