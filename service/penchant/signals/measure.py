"""The signals of a request's candidates. Each is a logarithm, or NaN where there is nothing to tell."""

from typing import NamedTuple

import numpy as np
from numba import types

from penchant.compiling import compile_kernel, inline
from penchant.signals import counters, window
from penchant.signals.counters import HALF_LIVES, IDLE_LIMIT, RECORDS, SPANS, kept_share
from penchant.signals.window import NOTHING, ROWS, USER, Rows, category_key, tally, tally_of

PRIOR_IMPRESSIONS = 5  # a rate starts as this many impressions at the rate of the group above it

USER_SIGNALS = (  # the same for every candidate
    *("user_shown", "user_shown_1h", "user_rate", "user_rate_1h", "user_last_shown", "user_first_shown"),
    *("user_events", "user_events_1h", "user_visits", "user_last_event", "overall_rate_2h"),
)
PAIR_SIGNALS = (
    *("pair_shown", "pair_shown_1h", "pair_rate", "pair_last_shown", "pair_first_shown"),
    *("pair_events", "pair_events_30d", "pair_targets", "pair_last_event"),
)
CATEGORY_SIGNALS = ("category_shown", "category_lift", "category_share", "category_last_event")
ITEM_SIGNALS = (
    *(f"item_{what}_{span}" for span in HALF_LIVES for what in ("shown", "lift", "share")),
    "item_age",
)
NAMES = USER_SIGNALS + PAIR_SIGNALS + CATEGORY_SIGNALS + ITEM_SIGNALS
COUNT, PAIR, CATEGORY, ITEM = len(NAMES), *map(NAMES.index, ("pair_shown", "category_shown", ITEM_SIGNALS[0]))


class Moment(NamedTuple):
    """When a request is made, and what can be trusted then."""

    now: float
    attribution: float
    base_rate: float  # the click rate in training, or 0 for a log of clicks alone
    knows_shown: bool  # False if the user's impressions were not read, which differs from having none
    impressions_flow: bool  # False if so few are arriving that the items' rates mean nothing
    events_flow: bool


@inline
def _log_age(now: float, time: float) -> float:
    """Of seconds. A row from after `now` is brand new."""
    return np.log1p(np.float32(0.0 if time > now else (now - time) / 1000))


@inline
def _log(value: float) -> float:
    return np.log(np.float32(value))


@inline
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
    now = moment.now
    table, tallies = tally(shown, events, now, moment.attribution)
    user, totals = tallies[USER], faded(overall, now)
    base_rate = max(moment.base_rate, 1e-6)
    user_rate = _rate(user[window.CLICKED], user[window.SHOWN], base_rate)
    rates = np.empty(SPANS)
    for span in range(SPANS):
        rates[span] = _rate(totals[1, span], totals[0, span], base_rate)

    common = np.full(COUNT, np.nan, np.float32)
    if moment.knows_shown:
        common[0], common[1] = _log(1 + user[window.SHOWN]), _log(1 + user[window.SHOWN_HOUR])
        common[2] = _log(user_rate)
        common[3] = _log(_rate(user[window.CLICKED_HOUR], user[window.SHOWN_HOUR], user_rate))
        common[4], common[5] = _log_age(now, user[window.LAST_SHOWN]), _log_age(now, user[window.FIRST_SHOWN])
    common[6], common[7] = _log(1 + user[window.EVENTS]), _log(1 + user[window.EVENTS_HOUR])
    common[8], common[9] = _log(1 + user[window.VISITS]), _log_age(now, user[window.LAST_EVENT])
    if moment.impressions_flow:
        common[10] = _log(rates[1])

    for at, key in enumerate(keys):
        for signal in range(COUNT):
            signals[at, signal] = common[signal]

        pair = tally_of(table, key)
        if tallies[pair, window.SHOWN]:
            times_shown = tallies[pair, window.SHOWN]
            signals[at, PAIR] = _log(times_shown)
            signals[at, PAIR + 1] = _log(1 + tallies[pair, window.SHOWN_HOUR])
            signals[at, PAIR + 2] = _log((tallies[pair, window.CLICKED] + user_rate) / (times_shown + 1))
            signals[at, PAIR + 3] = _log_age(now, tallies[pair, window.LAST_SHOWN])
            signals[at, PAIR + 4] = _log_age(now, tallies[pair, window.FIRST_SHOWN])
        if tallies[pair, window.EVENTS]:
            signals[at, PAIR + 5] = _log(tallies[pair, window.EVENTS])
            signals[at, PAIR + 6] = _log(0.01 + tallies[pair, window.EVENTS_MONTH])
            signals[at, PAIR + 7] = _log(1 + tallies[pair, window.TARGETS])
            signals[at, PAIR + 8] = _log_age(now, tallies[pair, window.LAST_EVENT])

        # An item with several categories gets their mean.
        count, times_shown, clicked, acted, last_event = 0, 0.0, 0.0, 0.0, -np.inf
        while count < categories.shape[1] and categories[at, count]:
            place = tally_of(table, category_key(categories[at, count]))
            count += 1
            if place != NOTHING:
                times_shown += tallies[place, window.SHOWN]
                clicked += tallies[place, window.CLICKED]
                acted += tallies[place, window.EVENTS]
                if tallies[place, window.LAST_EVENT] > last_event:
                    last_event = tallies[place, window.LAST_EVENT]
        if times_shown:
            signals[at, CATEGORY] = _log(times_shown / count)
            signals[at, CATEGORY + 1] = _log(
                _rate(clicked / count, times_shown / count, user_rate) / user_rate
            )
        if acted:
            signals[at, CATEGORY + 2] = _log(acted / count / (1 + user[window.EVENTS]))
        if last_event > -np.inf:
            signals[at, CATEGORY + 3] = _log_age(now, last_event)

        idle = now - records[at, counters.NEWEST]
        if not (moment.impressions_flow or moment.events_flow):
            continue
        for span in range(SPANS):
            share, first = kept_share(idle, span), ITEM + 3 * span
            if moment.impressions_flow:
                times_shown = max(records[at, counters.SHOWN + span], 0.0) * share
                clicked = records[at, counters.CLICKED + span] * share
                signals[at, first] = _log(1 + times_shown)
                signals[at, first + 1] = _log(_rate(clicked, times_shown, rates[span]) / rates[span])
            if moment.events_flow:
                acted = max(records[at, counters.EVENTS + span], 0.0) * share
                signals[at, first + 2] = _log((acted + 0.1) / (totals[2, span] + 10))
        if idle <= IDLE_LIMIT:
            signals[at, COUNT - 1] = _log_age(now, records[at, counters.FIRST])


MOMENT = types.NamedTuple((types.float64,) * 3 + (types.boolean,) * 3, Moment)
faded = compile_kernel(_faded, types.float64[::1], types.float64)
flows = compile_kernel(_flows, types.float64[::1], types.float64, types.float64[:, ::1])
measure = compile_kernel(
    _measure,
    *(types.float32[:, ::1], types.int64[::1], types.int32[:, ::1], RECORDS, types.float64[::1]),
    *(ROWS, ROWS, MOMENT),
)
