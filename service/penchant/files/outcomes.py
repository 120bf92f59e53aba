"""Which of a log's events are clicks, and which showing each belongs to. For files and stores alike."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from penchant.errors import UserError
from penchant.files.database import Database
from penchant.records.feedback import FeedbackRule
from penchant.signals.attribution import CLICKED, NO_SHOWING, OTHER, SHOWING, attribute

USUAL_CLICKS = FeedbackRule().clicks
FEW_CLICKS = 0.01  # of the events
MOST_LISTED = 12

Warn = Callable[[str], None]


def count_behaviors(db: Database, events: str = "events") -> dict[str, int]:
    """The commonest first."""
    return dict(
        db.execute(f"SELECT behavior, count(*) FROM {events} GROUP BY 1 ORDER BY 2 DESC, 1").fetchall()
    )


def settle_clicks(rule: FeedbackRule, counts: dict[str, int], warn: Warn | None) -> FeedbackRule:
    """Where nobody named the clicks and the log has none by the usual names, a lone behaviour is the click.

    warn: None for a dump, which must neither fail nor complain over names.
    """
    listed = ", ".join(f"{name or 'none'!r} ({n:,})" for name, n in list(counts.items())[:MOST_LISTED])
    if rule.clicks == USUAL_CLICKS and counts.keys().isdisjoint(USUAL_CLICKS):
        if len(counts) <= 1:
            return replace(rule, clicks=(*USUAL_CLICKS, *counts))
        if warn:
            raise UserError(
                f"which behaviours are clicks? The log has {listed}. "
                f"Name them with --clicks, as in --clicks {next(iter(counts))}"
            )
    clicks, events = sum(counts.get(name, 0) for name in rule.clicks), sum(counts.values())
    if warn and clicks < FEW_CLICKS * events:
        warn(f"only {clicks:,} of {events:,} events are clicks. Check --clicks: the log has {listed}")
    return rule


def find_owners(db: Database, showings: str, events: str, rule: FeedbackRule) -> None:
    """Leaves the table `owners` (event, showing, shown_at), for the events that belong to a showing.

    Both queries give id, user_id, item_id, timestamp, request_id, and a `tie` that orders rows of one time.
    Showings also give `position`, which comes before that, and events give `is_click`.
    """
    arrays = db.execute(f"""
        WITH acts AS ({events}),
        pairs AS (SELECT *, row_number() OVER () AS pair FROM (SELECT DISTINCT user_id, item_id FROM acts))
        SELECT id, pair, timestamp, kind,
            if(request_id IS NULL, 0, (hash(request_id) >> 1)::BIGINT | 1) AS request
        FROM (
            SELECT *, {SHOWING} AS kind FROM ({showings})
            UNION ALL BY NAME SELECT *, if(is_click, {CLICKED}, {OTHER}) AS kind FROM acts
        ) JOIN pairs USING (user_id, item_id) ORDER BY position, tie""").fetchnumpy()
    ids, pairs, times, kinds, requests = map(np.asarray, arrays.values())
    owners = attribute(pairs, times, kinds, requests, rule)
    owned = np.flatnonzero(owners != NO_SHOWING)
    db.register(
        "found", {"event": ids[owned], "showing": ids[owners[owned]], "shown_at": times[owners[owned]]}
    )
    db.execute("CREATE OR REPLACE TABLE owners AS FROM found")
    db.unregister("found")
