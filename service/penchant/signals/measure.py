"""The signals of a request's candidates. Each is a logarithm, or NaN where there is nothing to tell."""

from typing import NamedTuple

import numpy as np
from numba import njit, types

from penchant.signals import counters, window
from penchant.signals.counters import HALF_LIVES, IDLE_LIMIT, RECORDS, SPANS, kept_share
from penchant.signals.window import NOTHING, ROWS, USER, Rows, tally, tally_of
from penchant.system.compiling import compile_kernel

subroutine = njit(forceinline=True)  # by LLVM, since Numba cannot inline these several levels deep

PRIOR_IMPRESSIONS = 5  # a rate starts as this many impressions at the rate of the group above it

# In the order in which `_measure` writes them. The user's are the same for every candidate.
GROUPS = {
    "user": (
        *("shown", "shown_1h", "rate", "rate_1h", "last_shown", "first_shown"),
        *("events", "events_1h", "visits", "last_event"),
    ),
    "pair": (
        *("shown", "shown_1h", "rate", "last_shown", "first_shown"),
        *("events", "events_30d", "targets", "last_event"),
    ),
    "category": ("shown", "lift", "share", "last_event"),
    "item": ("age", *(f"{what}_{span}" for span in HALF_LIVES for what in ("shown", "rate", "share"))),
}
NAMES = tuple(f"{group}_{name}" for group, names in GROUPS.items() for name in names)
COUNT = len(NAMES)
USER_EVENTS, PAIR, PAIR_EVENTS, CATEGORY, ITEM = map(
    NAMES.index, ("user_events", "pair_shown", "pair_events", "category_shown", "item_age")
)


def is_repeat(signals: np.ndarray) -> np.ndarray:
    """[..., COUNT] -> [...], whether the user has had the item."""
    return signals[..., PAIR_EVENTS] >= 0


class Moment(NamedTuple):
    """When a request is made, and what can be trusted then."""

    now: float
    attribution: float
    base_rate: float  # the click rate in training, or 0 for a log of clicks alone
    knows_shown: bool  # False if the user's impressions were not read, which differs from having none
    impressions_flow: bool  # False if so few are arriving that the items' rates mean nothing
    events_flow: bool


@subroutine
def _log_age(now: float, time: float) -> float:
    """Of seconds. A row from after `now` is brand new."""
    return np.log1p(np.float32(0.0 if time > now else (now - time) / 1000))


@subroutine
def _log(value: float) -> float:
    return np.log(np.float32(value))


@subroutine
def _log_odds(rate: float) -> float:
    return _log(rate / max(1 - rate, 1e-3))


@subroutine
def _write(signals: np.ndarray, first: int, values: tuple[float, ...]) -> None:
    for offset, value in enumerate(values):
        signals[first + offset] = value


@subroutine
def _rate(clicked: float, shown: float, prior: float) -> float:
    return (max(clicked, 0.0) + PRIOR_IMPRESSIONS * prior) / (max(shown, 0.0) + PRIOR_IMPRESSIONS)


def _faded(record: np.ndarray, now: float) -> np.ndarray:
    """A record's sums as of `now`, [3, SPANS]: shown, clicked and events."""
    sums = np.empty((3, SPANS))
    for span in range(SPANS):
        for kind in range(3):
            share = kept_share(now - record[counters.NEWEST], span)
            sums[kind, span] = max(record[counters.SHOWN + kind * SPANS + span], 0.0) * share
    return sums


def _flows(overall: np.ndarray, now: float, floors: np.ndarray) -> tuple[bool, bool]:
    """Whether impressions with their clicks, and events, arrive in numbers that training has seen.

    They do not on an old export, or where a caller posts only one of them. floors: [3, SPANS]
    """
    sums, enough = faded(overall, now), [True, True, True]
    for kind in range(3):
        for span in range(SPANS):
            enough[kind] &= sums[kind, span] >= floors[kind, span]
    return enough[0] and enough[1], enough[2]


def _measure(
    signals: np.ndarray,
    keys: np.ndarray,
    categories: np.ndarray,
    records: np.ndarray,
    overall: np.ndarray,
    shown: Rows,
    events: Rows,
    moment: Moment,
) -> None:
    """Fill signals [C, COUNT], from the candidates' keys [C], categories [C, K] and records [C, FIELDS]."""
    now, base_rate = moment.now, max(moment.base_rate, 1e-6)
    table, tallies = tally(shown, events, now, moment.attribution)
    user, totals = tallies[USER], faded(overall, now)
    user_rate = _rate(user[window.CLICKED], user[window.SHOWN], base_rate)
    common = np.full(COUNT, np.nan, np.float32)
    _of_user(common, user, user_rate, moment)
    for at, key in enumerate(keys):
        own = signals[at]
        for signal in range(COUNT):
            own[signal] = common[signal]
        pair = tally_of(table, key)
        if pair != NOTHING:
            _of_pair(own, tallies[pair], user_rate, now)
        if categories[at, 0]:
            _of_categories(own, categories[at], table, tallies, user_rate, now)
        if moment.impressions_flow or moment.events_flow:
            _of_item(own, records[at], totals, base_rate, moment)


@subroutine
def _of_user(signals: np.ndarray, user: np.ndarray, rate: float, moment: Moment) -> None:
    if moment.knows_shown:
        of_impressions = (
            _log(1 + user[window.SHOWN]),
            _log(1 + user[window.SHOWN_HOUR]),
            _log_odds(rate),
            _log_odds(_rate(user[window.CLICKED_HOUR], user[window.SHOWN_HOUR], rate)),
            _log_age(moment.now, user[window.LAST_SHOWN]),
            _log_age(moment.now, user[window.FIRST_SHOWN]),
        )
        _write(signals, 0, of_impressions)
    of_events = (
        _log(1 + user[window.EVENTS]),
        _log(1 + user[window.EVENTS_HOUR]),
        _log(1 + user[window.VISITS]),
        _log_age(moment.now, user[window.LAST_EVENT]),
    )
    _write(signals, USER_EVENTS, of_events)


@subroutine
def _of_pair(signals: np.ndarray, pair: np.ndarray, user_rate: float, now: float) -> None:
    if pair[window.SHOWN]:
        of_impressions = (
            _log(pair[window.SHOWN]),
            _log(1 + pair[window.SHOWN_HOUR]),
            _log_odds((pair[window.CLICKED] + user_rate) / (pair[window.SHOWN] + 1)),
            _log_age(now, pair[window.LAST_SHOWN]),
            _log_age(now, pair[window.FIRST_SHOWN]),
        )
        _write(signals, PAIR, of_impressions)
    if pair[window.EVENTS]:
        of_events = (
            _log(pair[window.EVENTS]),
            _log(0.01 + pair[window.EVENTS_MONTH]),
            _log(1 + pair[window.TARGETS]),
            _log_age(now, pair[window.LAST_EVENT]),
        )
        _write(signals, PAIR_EVENTS, of_events)


@subroutine
def _of_categories(
    signals: np.ndarray,
    categories: np.ndarray,
    table: np.ndarray,
    tallies: np.ndarray,
    user_rate: float,
    now: float,
) -> None:
    """An item with several gets their mean."""
    count, shown, clicked, events, last_event = 0, 0.0, 0.0, 0.0, -np.inf
    while count < len(categories) and categories[count]:
        place = tally_of(table, np.int64(categories[count]))
        count += 1
        shown += tallies[place, window.SHOWN]
        clicked += tallies[place, window.CLICKED]
        events += tallies[place, window.EVENTS]
        if tallies[place, window.LAST_EVENT] > last_event:
            last_event = tallies[place, window.LAST_EVENT]
    if shown:
        lift = _log_odds(_rate(clicked / count, shown / count, user_rate)) - _log_odds(user_rate)
        _write(signals, CATEGORY, (_log(shown / count), lift))
    if events:
        signals[CATEGORY + 2] = _log(events / count / (1 + tallies[USER, window.EVENTS]))
    if last_event > -np.inf:
        signals[CATEGORY + 3] = _log_age(now, last_event)


@subroutine
def _of_item(
    signals: np.ndarray, record: np.ndarray, totals: np.ndarray, base_rate: float, moment: Moment
) -> None:
    idle = moment.now - record[counters.NEWEST]
    if idle <= IDLE_LIMIT:
        signals[ITEM] = _log_age(moment.now, record[counters.FIRST])
    for span in range(SPANS):
        kept, first = kept_share(idle, span), ITEM + 1 + 3 * span
        if moment.impressions_flow:
            shown = max(record[counters.SHOWN + span], 0.0) * kept
            signals[first] = _log(1 + shown)
            signals[first + 1] = _log_odds(_rate(record[counters.CLICKED + span] * kept, shown, base_rate))
        if moment.events_flow:
            events = max(record[counters.EVENTS + span], 0.0) * kept
            signals[first + 2] = _log((events + 0.1) / (totals[2, span] + 10))


MOMENT = types.NamedTuple((types.float64,) * 3 + (types.boolean,) * 3, Moment)
faded = compile_kernel(_faded, types.float64[::1], types.float64)
flows = compile_kernel(_flows, types.float64[::1], types.float64, types.float64[:, ::1])
measure = compile_kernel(
    _measure,
    *(types.float32[:, ::1], types.int64[::1], types.int32[:, ::1], RECORDS, types.float64[::1]),
    *(ROWS, ROWS, MOMENT),
)
