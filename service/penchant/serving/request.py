"""What scoring is asked, and by whom. /v1, /v2 and `penchant score` all translate to these."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from penchant.scoring.query import Past, Query
from penchant.serving import metrics


@dataclass(slots=True)
class ScoringRequest(Query):
    """A query, and what only a server acts on. Whoever builds one has checked its ids and its lengths."""

    model: str | None = None  # None leaves it to the default or the A/B split
    split_key: str | None = None  # decides the A/B arm in the user's place
    test: str | None = None  # with `arm`, from a caller who divides users itself
    arm: str | None = None
    past: Past | None = None  # None reads it from the store
    record: bool = False
    first_position: int = 0  # of the page that is recorded


class Caller:
    may_read_history = True
    model = metrics.NO_MODEL  # scoring sets it to the metric label of the chosen model
    afterwards: Callable[[], None] | None = None  # scoring sets it to work that should follow the reply

    def __init__(self, arrived: float) -> None:
        self.arrived = arrived  # on the clock of perf_counter

    async def gone(self) -> None:
        """Returns when nobody waits for the answer any more."""
        await asyncio.Event().wait()
