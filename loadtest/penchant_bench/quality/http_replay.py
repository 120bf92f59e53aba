"""Play a log's later pages through real servers, as a site would."""

from collections import defaultdict
from collections.abc import Iterator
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
from penchant_train.data.dataset import Dataset
from penchant_train.evaluation.replay import Visit, item_ids, requests

PATIENCE_SECONDS = 60  # on a busy machine, wait rather than score without history
LATE_CLICK = LAG = 2000  # milliseconds of the log's time


def over_http(split: Split, bundle: Path, wait: bool, folder: Path) -> Scores:
    """Without `wait`, two servers take turns, their counters lag, and events are posted late."""
    store, cores = f"sqlite:///{folder / 'store.db'}", usable_cores()
    past = split.past
    kept: dict[str, Any] = {
        "items": past.items,
        "context": past.context,
        "candidate_feature": past.candidate_features,
    }
    run_to_end(
        penchant("ingest", *find_files(past.events), store=store, **kept, **split.feedback_flags), cores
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
    pages = defaultdict[int, list[slice]](list)
    for page in requests(log, rows):
        pages[int(log.timestamp[rows[page.start]])].append(page)
    # An event goes out with the last pages before it, so that one wait serves both.
    acts = np.flatnonzero(split.later & log.in_history)
    acts = acts[log.timestamp[acts].argsort(kind="stable")]
    batches = np.split(acts, (log.timestamp[acts] + (0 if wait else LATE_CLICK)).searchsorted([*pages][1:]))
    for together, events, pause in zip(
        pages.values(), batches, np.diff([*pages], append=np.inf), strict=True
    ):
        for page in together:
            visit = Visit.of(log, rows[page])._asdict()
            reply = send("/v1/score", visit | {"candidates": ids[log.item[rows[page]]].tolist()})
            scores[page] = np.transpose([reply["scores"], *(reply["goals"][goal] for goal in log.goals)])
        shown = [each for page in together for each in _impressions(log, ids, rows[page])]
        last = "events" if len(events) else "impressions"
        bodies = {"impressions": shown, "events": [_event(log, ids, row) for row in events]}
        if last == "events":
            send("/v1/impressions", {"impressions": shown})
        # A replay runs far faster than the log did, so both servers are given the pauses that they had.
        is_waited_for = wait or pause > LAG
        for _ in range(2 if is_waited_for and not wait else 1):
            send(f"/v1/{last}" + "?wait=true" * bool(is_waited_for), {last: bodies[last]})
    return scores


def _impressions(log: Dataset, ids: np.ndarray, page: np.ndarray) -> Iterator[dict[str, object]]:
    for request in dict.fromkeys(log.request[page].tolist()):
        rows = page[log.request[page] == request]
        yield Visit.of(log, rows)._asdict() | {"items": ids[log.item[rows]].tolist()} | _named(request)


def _event(log: Dataset, ids: np.ndarray, row: int) -> dict[str, object]:
    user_id, timestamp, *_ = Visit.of(log, row)
    what = {"item_id": ids[log.item[row]], "behavior": log.behavior.values[log.behavior.codes[row]]}
    return {"user_id": user_id, "timestamp": timestamp} | what | _named(log.request[row])


def _named(request: int) -> dict[str, object]:
    return {"request_id": str(request)} if request else {}
