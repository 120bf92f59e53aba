"""What scoring is asked, and by whom. /v1, /v2 and `penchant score` all translate to these."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from penchant.catalogue.filters import Condition
from penchant.records.history import Activity, Attributes
from penchant.serving import metrics


@dataclass(slots=True)
class ScoringRequest:
    """Whoever builds one has checked its ids and the lengths of its lists."""

    user_id: str
    candidates: Sequence[str] | None  # None ranks the whole catalogue
    model: str | None = None  # None leaves it to the default or the A/B split
    history: Sequence[str] | None = None  # None reads it from the store
    context: Attributes | None = None
    explain: bool = False
    k: int | None = None  # set to rank
    exclude: Sequence[str] = ()
    exclude_seen: bool = False
    filter: Sequence[Condition] = ()
    similar_to: Sequence[str] | None = None
    activity: Activity | None = None  # of `history`, if that has behaviours or times
    timestamp: int | None = None
    split_key: str | None = None  # decides the A/B arm in the user's place


class Caller:
    may_read_history = True
    model = metrics.NO_MODEL  # scoring sets it to the metric label of the chosen model
    afterwards: Callable[[], None] | None = None  # scoring sets it to work that should follow the reply

    def __init__(self, arrived: float) -> None:
        self.arrived = arrived  # on the clock of perf_counter

    async def gone(self) -> None:
        """Returns when nobody waits for the answer any more."""
        await asyncio.Event().wait()
