"""What a history's step carries beside its item: its behaviour, and the time since the step before it.

Gaps, unlike ages, are the same whenever a history is read, so training reads a window once for many targets.
"""

import zlib
from collections.abc import Sequence

import numpy as np

from penchant.bundles.bundle import Card
from penchant.records.history import Activity
from penchant.system.keyed_ids import places_among_names

# In milliseconds, by factors of four from a second to half a year. A tie has a code of its own.
GAP_EDGES = np.r_[0.0, 1000 * 4.0 ** np.arange(13)]
GAP_CODES = len(GAP_EDGES) + 2
NOT_GIVEN = 0  # the code of an unknown gap, and of a blank or unknown behaviour


def tie_ranks(ids: Sequence[str]) -> np.ndarray:
    """Events of one time are a set. They are read in this order, which the items' names do not bias."""
    return np.fromiter((zlib.crc32(id_.encode(errors="surrogatepass")) for id_ in ids), np.int64, len(ids))


def gap_codes(gaps: np.ndarray) -> np.ndarray:
    """Infinite for a user's first event, and NaN where a time is unknown."""
    return (GAP_EDGES.searchsorted(gaps) + 1) * (gaps >= 0)


def steps_of(
    history: Sequence[str], activity: Activity | None, card: Card
) -> tuple[Sequence[str], np.ndarray | None]:
    """The items that a model reads, and if it tells steps apart, each one's row in its table of steps."""
    rule, known = card.history, card.step_behaviors
    first = max(0, len(history) - rule.length)
    if not (rule.window and activity and history):
        return history[first:], None if known is None else np.zeros(len(history) - first, np.intp)
    times = np.asarray(activity.times, float)
    gaps = times - np.concatenate([[-np.inf], times[:-1]])
    items, behaviors = history[first:], activity.behaviors[first:]
    if not gaps[first:].all():
        visits = np.cumsum(gaps != 0)
        start = visits.searchsorted(visits[first])
        places = (start + np.lexsort((tie_ranks(history[start:]), visits[start:])))[-rule.length :].tolist()
        items, behaviors = [history[at] for at in places], [activity.behaviors[at] for at in places]
    if known is None:
        return items, None
    codes = gap_codes(gaps[first:]) if card.step_gaps else np.zeros(len(items), np.intp)
    return items, codes + behavior_codes(behaviors, known) if known else codes


def behavior_codes(behaviors: Sequence[str], known: Sequence[str]) -> np.ndarray:
    return (places_among_names(behaviors, tuple(known)) + 1) * GAP_CODES
