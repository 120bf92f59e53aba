"""The signals of a log's pages, each from strictly earlier rows: what a server would have measured."""

from typing import NamedTuple

import numpy as np
from numba import typeof

from penchant.signals import EVENT_WINDOW, IMPRESSION_WINDOW
from penchant.signals.audience import Audiences, Steps, Walk, take_steps
from penchant.signals.counters import add_credits, empty_records
from penchant.signals.credits import Additions, Credits
from penchant.signals.measure import Moment, flows, measure
from penchant.signals.tastes import MATCHES, Clicks, liked_among, match, tastes_of
from penchant.signals.units import COUNT
from penchant.signals.window import Rows
from penchant.system.compiling import compile_kernel


class Stream(NamedTuple):
    """All impressions, or all events, by user and time."""

    items: np.ndarray  # [N] int64 rows
    times: np.ndarray  # [N] float64
    marks: np.ndarray  # [N] uint8


class Pages(NamedTuple):
    """P requests in order of time. Each range is a start and a stop, [P, 2] int64."""

    times: np.ndarray  # [P] float64: the items' counters hold what came before this
    now: np.ndarray  # [P] float64
    candidates: np.ndarray
    shown: np.ndarray
    events: np.ndarray
    withheld: np.ndarray  # [P, 4] bool: the user's impressions, their events' times, and the two flows


def replay(
    pages: Pages,
    candidates: np.ndarray,
    shown: Stream,
    events: Stream,
    credits: Additions,
    keys: np.ndarray,
    categories: np.ndarray,
    floors: np.ndarray,
    attribution: float,
    base_rate: float,
) -> np.ndarray:
    """candidates, [C], and `credits.rows` are item rows, which index keys and categories -> [C, COUNT]"""
    signals = np.empty((len(candidates), COUNT), np.float32)
    records = empty_records(len(keys) + 1, credits)
    arguments = signals, records, pages, candidates, shown, events, credits, keys, categories, floors
    settings = float(attribution), float(base_rate)
    compile_kernel(_replay, *map(typeof, (*arguments, *settings)))(*arguments, *settings)
    return signals


def replay_audience(
    pages: Pages, candidates: np.ndarray, events: Stream, credits: Credits, keys: np.ndarray
) -> np.ndarray:
    """As `replay`, with nothing withheld -> [C, MATCHES]"""
    audiences, matches = Audiences(), np.full((len(candidates), MATCHES), np.nan, np.float32)
    walk = Walk(audiences, credits)
    sums, places = audiences.find(keys)
    arguments = matches, sums, walk.steps, walk.clicks, pages, places[candidates], events, keys, places
    compile_kernel(_replay_audience, *map(typeof, arguments))(*arguments)
    return matches


def _replay_audience(
    matches: np.ndarray,
    sums: np.ndarray,
    steps: Steps,
    clicks: Clicks,
    pages: Pages,
    candidates: np.ndarray,
    events: Stream,
    keys: np.ndarray,
    places: np.ndarray,
) -> None:
    done = 0
    for page, time in enumerate(pages.times):
        done = take_steps(sums, sums, steps, clicks, done, time)
        first, last = pages.events[page]
        liked = first + liked_among(events.times[first:last], events.marks[first:last])
        if len(liked):
            items, (start, stop) = events.items[liked], pages.candidates[page]
            tastes = tastes_of(sums, Clicks(keys[items], places[items], events.times[liked]))
            match(matches[start:stop], sums, tastes, candidates[start:stop])


def _replay(
    signals: np.ndarray,
    records: np.ndarray,
    pages: Pages,
    candidates: np.ndarray,
    shown: Stream,
    events: Stream,
    credits: Additions,
    keys: np.ndarray,
    categories: np.ndarray,
    floors: np.ndarray,
    attribution: float,
    base_rate: float,
) -> None:
    def newest(stream: Stream, span: np.ndarray, window: int) -> Rows:
        start, stop = max(span[0], span[1] - window), span[1]
        items = stream.items[start:stop]
        return Rows(keys[items], stream.times[start:stop].copy(), categories[items], stream.marks[start:stop])

    done = 0
    for page, time in enumerate(pages.times):
        until = done
        while until < len(credits.times) and credits.times[until] < time:
            until += 1
        add_credits(records, credits.rows[done:until], credits.times[done:until], credits.amounts[done:until])
        done = until

        no_shown, no_times, no_impressions_flow, no_events_flow = pages.withheld[page]
        own_events = newest(events, pages.events[page], EVENT_WINDOW)
        if no_times:
            own_events.times[:] = np.nan
        impressions_flow, events_flow = flows(records[-1], pages.now[page], floors)
        start, stop = pages.candidates[page]
        rows = candidates[start:stop]
        measure(
            signals[start:stop],
            keys[rows],
            categories[rows],
            records[rows],
            records[-1],
            newest(shown, pages.shown[page], 0 if no_shown else IMPRESSION_WINDOW),
            own_events,
            Moment(
                pages.now[page],
                attribution,
                base_rate,
                len(shown.items) > 0 and not no_shown,
                len(shown.items) > 0 and impressions_flow > 0 and not no_impressions_flow,
                events_flow > 0 and not no_events_flow,
            ),
        )
