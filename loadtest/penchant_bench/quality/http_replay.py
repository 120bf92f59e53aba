"""Play a log's later pages through real servers, as a site would."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from penchant.files.reading.paths import find_files
from penchant.reports.timing import usable_cores
from penchant_bench.processes import link_models, penchant, run_to_end, serve
from penchant_bench.quality.split import Scores, Split
from penchant_bench.speed.generator import Generator, Target, post
from penchant_train.evaluation.replay import Visit, item_ids, requests

PATIENCE_SECONDS = 60  # on a busy machine, wait rather than score without history
LATE_CLICK = 2000  # milliseconds of the log's time


def over_http(split: Split, bundle: Path, wait: bool, folder: Path) -> Scores:
    """Without `wait`, two servers take turns, no write is waited for, and events are posted late."""
    store, cores = f"sqlite:///{folder / 'store.db'}", usable_cores()
    run_to_end(
        penchant(
            "ingest",
            *find_files(split.past.events),
            items=split.past.items,
            store=store,
            **split.feedback_flags,
        ),
        cores,
    )
    models = link_models(folder / "served", bundle)
    with ExitStack() as stack:
        servers = [
            stack.enter_context(serve(models, cores, store=store, store_timeout=PATIENCE_SECONDS))
            for _ in range(1 if wait else 2)
        ]
        connections = cycle([stack.enter_context(Generator(Target(server.port, []))) for server in servers])
        return _play(split, connections, wait)


def _play(split: Split, connections: Iterator[Generator], wait: bool) -> Scores:
    """Score all the pages of one time, then post their impressions, and then their events."""

    def send(path: str, body: dict[str, Any]) -> dict[str, Any]:
        return orjson.loads(next(connections).exchange(post(path, body)))

    log, rows, ids = split.log, split.rows, item_ids(split.log)
    scores = np.empty((len(rows), len(split.outcomes)))
    pages, events = defaultdict[int, list[slice]](list), _events_by_time(split, 0 if wait else LATE_CLICK)
    for page in requests(log, rows):
        pages[int(log.timestamp[rows[page.start]])].append(page)
    for moment in sorted({*pages, *events}):
        impressions = []
        for page in pages[moment]:
            visit, items = Visit.of(log, rows[page])._asdict(), ids[log.item[rows[page]]].tolist()
            reply = send("/v1/score", visit | {"candidates": items})
            scores[page] = np.transpose([reply["scores"], *(reply["goals"][goal] for goal in log.goals)])
            impressions.append(visit | {"items": items})
        writes: dict[str, Sequence[object]] = {"impressions": impressions, "events": events[moment]}
        routes = [route for route in writes if writes[route]]
        for route in routes:
            send(f"/v1/{route}" + "?wait=true" * (wait and route == routes[-1]), {route: writes[route]})
    return scores


def _events_by_time(split: Split, delay: int) -> defaultdict[int, list[dict[str, object]]]:
    log, ids, events = split.log, item_ids(split.log), defaultdict[int, list[dict[str, object]]](list)
    for row in np.flatnonzero(split.later & log.in_history).tolist():
        user_id, timestamp, *_ = Visit.of(log, row)
        what = {"item_id": ids[log.item[row]], "behavior": log.behavior.values[log.behavior.codes[row]]}
        events[timestamp + delay].append({"user_id": user_id, "timestamp": timestamp} | what)
    return events
