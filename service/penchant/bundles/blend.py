"""The final score: one table of weights, with the calibration folded in."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

Situation = Literal[
    "complete",
    "clicks_only",  # impressions have stopped arriving
    "plain_ids",  # the caller gives the history, and nothing else is known of the user
    "stale",  # the items' counters are too quiet to be read at all
    "no_store",  # stale, and with plain ids
]
COMPLETE: Mapping[Situation, float] = {"complete": 1.0}


class Terms(NamedTuple):
    """The weights of a logit's parts."""

    signals: float = 1.0
    sequence: float = 1.0
    prior: float = 1.0
    constant: float = 0.0


#: For items that are new to the user, and for repeats, which the signals predict far better.
BlendRow = tuple[Terms, Terms]


class Blend(BaseModel):
    """A row for each situation, as validation found it. A model without signals has only the first."""

    rows: dict[Situation, BlendRow] = {"complete": (Terms(), Terms())}
    goals: list[tuple[float, float]] = [(0.0, 0.0)]  # for each: how far it follows the score, and a constant

    @classmethod
    def of_sequence(cls, scale: float, shift: float) -> "Blend":
        terms = Terms(0.0, scale, scale, shift)
        return cls(rows={"complete": (terms, terms)})

    def __call__(
        self,
        sequence: np.ndarray,
        prior: np.ndarray,
        signals: np.ndarray | float = 0.0,
        is_repeat: np.ndarray | bool = False,
        situations: Mapping[Situation, float] = COMPLETE,
    ) -> np.ndarray:
        """The parts' logits, all of one shape -> log-odds. situations: each one's share, in all 1"""
        weights = _mixed(self._shares(situations)).take(is_repeat, axis=1)
        return weights[0] * signals + weights[3] + weights[1] * sequence + weights[2] * prior

    def reads_sequence(self, situations: Mapping[Situation, float] = COMPLETE) -> bool:
        """Where validation gave the sequence model no weight, a request need not run it."""
        return any(new.sequence or repeat.sequence for _, (new, repeat) in self._shares(situations))

    def of_goals(self, network: np.ndarray, logits: np.ndarray) -> np.ndarray:
        """The signals' network's outputs [..., 1 + goals], and the blended logits [...] -> [..., goals]

        That network alone gives the goals, so they take their share of what the other parts add to the score.
        """
        follows, constants = np.array(self.goals, np.float32).T
        return network[..., 1:] + follows * (logits - network[..., 0])[..., None] + constants

    def shift(self, by: float, only: Situation | None = None) -> None:
        for name in [only] if only else self.rows:
            new, repeat = (terms._replace(constant=terms.constant + by) for terms in self.rows[name])
            self.rows[name] = new, repeat

    def _shares(self, situations: Mapping[Situation, float]) -> tuple[tuple[float, BlendRow], ...]:
        rows, usual = self.rows, self.rows["complete"]
        return tuple([(share, rows.get(name, usual)) for name, share in situations.items() if share])


@lru_cache(64)  # the shares change only while signals fade
def _mixed(shares: tuple[tuple[float, BlendRow], ...]) -> np.ndarray:
    """[terms, 2], for new items and for repeats"""
    return np.array([share * np.array(row) for share, row in shares], np.float32).sum(0).T


def blend_of_format_2(card: Mapping[str, Any]) -> Blend:
    """Until format 3, the signals' settings held the rows, and a scale and a shift were applied last."""
    scale, shift, settings = card["scale"], card["shift"], card.get("signals")
    if not settings:
        return Blend.of_sequence(scale, shift)
    rows = {name: settings[name] for name in ("complete", "clicks_only", "plain_ids", "stale")}
    rows["no_store"] = settings.get("no_store") or rows["stale"]
    scaled = {name: (scale * np.array([row["new"], row["repeat"]])).tolist() for name, row in rows.items()}
    blend = Blend.model_validate({"rows": scaled})
    blend.shift(shift)
    return blend
