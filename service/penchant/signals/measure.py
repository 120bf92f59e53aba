"""The signals of a request's candidates. Each is a logarithm, or NaN where there is nothing to tell."""

from typing import NamedTuple

import numpy as np
from numba import types

from penchant.signals import EVENT_WINDOW, counters, window
from penchant.signals.counters import IDLE_LIMIT, RECORDS, SPANS, kept_shares
from penchant.signals.units import AT, COUNT, odds, put, subroutine, take_logarithms
from penchant.signals.window import FIRST_GOAL, NOTHING, ROWS, USER, Rows, first_kept, tally, tally_of
from penchant.system.compiling import compile_kernel

PRIOR_IMPRESSIONS = 5  # a rate starts as this many impressions at the rate of the group above it
OF_GOAL = AT.goal_2_item_rate - AT.goal_1_item_rate
FADE = 3  # the items' counters fade out while traffic halves this many times below the floor


class Moment(NamedTuple):
    """When a request is made, and what can be trusted then."""

    now: float
    attribution: float
    base_rate: float  # the click rate in training
    knows_shown: bool  # False if the user's impressions were not read, which differs from having none
    impressions_flow: bool  # False if so few are arriving that the items' rates mean nothing
    events_flow: bool


@subroutine
def _age(now: float, time: float) -> float:
    """In seconds. A row from after `now` is brand new."""
    return 0.0 if time > now else (now - time) / 1000


@subroutine
def _rate(clicked: float, shown: float, prior: float) -> float:
    return (max(clicked, 0.0) + PRIOR_IMPRESSIONS * prior) / (max(shown, 0.0) + PRIOR_IMPRESSIONS)


def _faded(record: np.ndarray, now: float) -> np.ndarray:
    """A record's sums as of `now`, [kinds, SPANS]: shown, clicked, events, and any goals."""
    sums = np.empty(((len(record) - counters.SHOWN) // SPANS, SPANS))
    for span, share in enumerate(kept_shares(now - record[counters.NEWEST])):
        for kind in range(len(sums)):
            sums[kind, span] = max(record[counters.SHOWN + kind * SPANS + span], 0.0) * share
    return sums


def _flows(overall: np.ndarray, now: float, floors: np.ndarray) -> tuple[float, float]:
    """From 0 to 1, how far impressions with their clicks, and events, arrive in numbers that training saw.

    They do not on an old export, or where a caller posts only one of them. floors: [3, SPANS]
    """
    sums, trust = faded(overall, now), np.ones(3)
    for kind in range(3):
        for span in range(SPANS):
            if sums[kind, span] < floors[kind, span]:
                halvings = np.log2(floors[kind, span] / max(sums[kind, span], 1e-30))
                trust[kind] = min(trust[kind], max(1 - halvings / FADE, 0.0))
    return min(trust[0], trust[1]), trust[2]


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
    marks = events.marks[first_kept(events.times, EVENT_WINDOW) :]
    for goal in range(len(totals) - 3):
        share = (np.count_nonzero(marks & FIRST_GOAL << goal) + 0.1) / (len(marks) + 1)
        put(common, AT.goal_1_user_share + goal * OF_GOAL, share)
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
    take_logarithms(signals)


@subroutine
def _of_user(signals: np.ndarray, user: np.ndarray, rate: float, moment: Moment) -> None:
    if moment.knows_shown:
        put(signals, AT.user_shown, user[window.SHOWN])
        put(signals, AT.user_shown_1h, user[window.SHOWN_HOUR])
        put(signals, AT.user_rate, rate)
        put(signals, AT.user_rate_1h, _rate(user[window.CLICKED_HOUR], user[window.SHOWN_HOUR], rate))
        put(signals, AT.user_last_shown, _age(moment.now, user[window.LAST_SHOWN]))
        put(signals, AT.user_first_shown, _age(moment.now, user[window.FIRST_SHOWN]))
    put(signals, AT.user_events, user[window.EVENTS])
    put(signals, AT.user_events_1h, user[window.EVENTS_HOUR])
    put(signals, AT.user_visits, user[window.VISITS])
    put(signals, AT.user_last_event, _age(moment.now, user[window.LAST_EVENT]))


@subroutine
def _of_pair(signals: np.ndarray, pair: np.ndarray, user_rate: float, now: float) -> None:
    if pair[window.SHOWN]:
        put(signals, AT.pair_shown, pair[window.SHOWN])
        put(signals, AT.pair_shown_1h, pair[window.SHOWN_HOUR])
        put(signals, AT.pair_rate, (pair[window.CLICKED] + user_rate) / (pair[window.SHOWN] + 1))
        put(signals, AT.pair_last_shown, _age(now, pair[window.LAST_SHOWN]))
        put(signals, AT.pair_first_shown, _age(now, pair[window.FIRST_SHOWN]))
    if pair[window.EVENTS]:
        put(signals, AT.pair_events, pair[window.EVENTS])
        put(signals, AT.pair_events_30d, pair[window.EVENTS_MONTH])
        put(signals, AT.pair_targets, pair[window.TARGETS])
        put(signals, AT.pair_last_event, _age(now, pair[window.LAST_EVENT]))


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
        put(signals, AT.category_shown, shown / count)
        rate = _rate(clicked / count, shown / count, user_rate)
        put(signals, AT.category_lift, odds(rate) / odds(user_rate))
    if events:
        put(signals, AT.category_share, events / count / (1 + tallies[USER, window.EVENTS]))
    if last_event > -np.inf:
        put(signals, AT.category_last_event, _age(now, last_event))


@subroutine
def _of_item(
    signals: np.ndarray, record: np.ndarray, totals: np.ndarray, base_rate: float, moment: Moment
) -> None:
    idle = moment.now - record[counters.NEWEST]
    if idle <= IDLE_LIMIT:
        put(signals, AT.item_age, _age(moment.now, record[counters.FIRST]))
    kept = shown = 0.0
    for span, kept in enumerate(kept_shares(idle)):
        later = span * (AT.item_shown_2h - AT.item_shown_15m)
        if moment.impressions_flow:
            shown, clicked = max(record[counters.SHOWN + span], 0.0) * kept, record[counters.CLICKED + span]
            put(signals, AT.item_shown_15m + later, shown)
            put(signals, AT.item_rate_15m + later, _rate(clicked * kept, shown, base_rate))
        if moment.events_flow:
            events = max(record[counters.EVENTS + span], 0.0) * kept
            put(signals, AT.item_share_15m + later, (events + 0.1) / (totals[2, span] + 10))
    for goal in range(len(totals) - 3 if moment.impressions_flow else 0):  # over the longest half-life
        usual = (totals[3 + goal, -1] + 1) / (totals[0, -1] + 10)
        reached = record[counters.FIELDS + (goal + 1) * SPANS - 1] * kept
        put(signals, AT.goal_1_item_rate + goal * OF_GOAL, _rate(reached, shown, usual))


MOMENT = types.NamedTuple((types.float64,) * 3 + (types.boolean,) * 3, Moment)
faded = compile_kernel(_faded, types.float64[::1], types.float64)
flows = compile_kernel(_flows, types.float64[::1], types.float64, types.float64[:, ::1])
measure = compile_kernel(
    _measure,
    *(types.float32[:, ::1], types.int64[::1], types.int32[:, ::1], RECORDS, types.float64[::1]),
    *(ROWS, ROWS, MOMENT),
)
