"""A second model answers the same query after the reply has gone, and metrics compare the two."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from penchant.scoring.model import Model
from penchant.scoring.query import Answer, Query
from penchant.serving import metrics
from penchant.serving.admission import Admission

log = logging.getLogger(__name__)

TOP = 10


class Shadow:
    def __init__(self, admission: Admission, most_work: int) -> None:
        self._admission = admission
        self._most_work = most_work
        self._thread = ThreadPoolExecutor(1, "penchant-shadow")
        self._running: Future[None] | None = None

    def offer(self, shadow: Model, live_name: str, query: Query, live: Answer) -> None:
        """One at a time, with no queue: a comparison that would have to wait is skipped."""
        too_large = query.candidates is None and shadow.work(len(query.history), None) > self._most_work
        busy = self._running is not None and not self._running.done()
        if too_large or busy or not self._admission.has_spare_capacity():
            metrics.SHADOW_REQUESTS.labels(live_name, shadow.name, "skipped").inc()
        else:
            self._running = self._thread.submit(_compare, shadow, live_name, query, live)


def _compare(shadow: Model, live_name: str, query: Query, live: Answer) -> None:
    pair = live_name, shadow.name
    try:
        other = shadow.answer(replace(query, explain=False))
    except Exception as error:
        log.debug("the shadow model %s failed: %s", shadow.name, error)
        metrics.SHADOW_REQUESTS.labels(*pair, "failed").inc()
        return
    for side, answer in (("live", live), ("shadow", other)):
        metrics.SHADOW_SECONDS.labels(*pair, side).observe(answer.encode_seconds + answer.score_seconds)
    if query.k is None:
        metrics.SHADOW_SCORE_GAP.labels(*pair).observe(float(np.abs(live.scores - other.scores).mean()))
    # Of a short list take the better half, or any two models would agree in full.
    top = TOP if query.candidates is None else min(TOP, len(query.candidates) // 2)
    if best := _best(live, top):
        metrics.SHADOW_AGREEMENT.labels(*pair).observe(len(best & _best(other, top)) / len(best))
    metrics.SHADOW_REQUESTS.labels(*pair, "compared").inc()


def _best(answer: Answer, count: int) -> set[str]:
    return {answer.items[at] for at in np.argsort(-answer.scores, kind="stable")[:count]}
