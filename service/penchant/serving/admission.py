"""Where a request's arithmetic runs, and whether there is room for it. Work is counted in multiply-adds.

Tiny work runs on the event loop, where it costs less than a hand-over would. The rest goes to a short
or a long lane. Each lane has its own threads and its own queue, so neither kind can starve the other.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, process_time, thread_time

from penchant.scoring.contributions import parts_of, runs_for
from penchant.scoring.model import Model
from penchant.scoring.query import Answer, Query
from penchant.scoring.shortlist import SHORTLIST, SMALL
from penchant.serving.read_limiter import ReadLimiter
from penchant.serving.refusals import Refusal, overloaded, too_late

INLINE_WORK = 25_000_000  # about half a millisecond
SHORT_WORK = 1_500_000_000
WORK_PER_ID = 3_000  # what looking up an id costs, which a model's own count leaves out
WORK_TO_INDEX = 50_000  # an item, by the first filter on an attribute
WORK_TO_ARRANGE = 100  # a candidate, for each place on the page
WORK_PER_CALL = 3_000_000
FIRST_GUESS = 30e9  # multiply-adds a second, until a lane has timed some
CUDA_CALLS = 16  # the engine merges those in flight into one launch
BUSY = 0.7  # the share of a core, or of all, above which nothing is spare


def work_of(model: Model, steps: int, candidates: int | None, k: int | None = None) -> int:
    return model.work(steps, candidates, k) + WORK_PER_ID * (steps + (candidates or 0)) + WORK_PER_CALL


def work_to_explain(model: Model, steps: int, scores: int) -> int:
    once = work_of(model, steps, scores)
    return once * (len(parts_of(model.manifest)) + runs_for(steps, model.work(steps, scores)))


class Lane:
    """First come, first served. Only the event loop touches its counts."""

    def __init__(self, name: str, slots: int, deadline: float) -> None:
        self.jobs = 0
        self._slots = slots
        self._deadline = deadline
        self._threads = ThreadPoolExecutor(slots, f"penchant-{name}")
        self._backlog = 0
        self._recent_work, self._recent_seconds = FIRST_GUESS / 1000, 1 / 1000

    @property
    def wait(self) -> float:
        """The seconds that a new job can expect to wait."""
        if self.jobs < self._slots:
            return 0.0
        return self._seconds(self._backlog) / self._slots

    def check_room(self) -> None:
        # Half, because the estimate is rough, and an early refusal lets the caller retry sooner.
        if self.wait > self._deadline / 2:
            raise overloaded()

    async def run(
        self, model: Model, query: Query, work: int, gone: Callable[[], Awaitable[object]]
    ) -> Answer:
        self.check_room()
        job = self._threads.submit(model.answer, query)
        result = asyncio.wrap_future(job)
        self.jobs += 1
        self._backlog += work
        try:
            if self.jobs > self._slots:
                left = await self._wait_for_turn(result, gone)
                if job.cancel():  # only a job that has not begun
                    raise Refusal("caller_gone", "the caller left") if left else too_late()
            answer = await result
        finally:
            self.jobs -= 1
            self._backlog -= work
        self._learn_speed(work, answer.encode_seconds + answer.score_seconds)
        return answer

    def _seconds(self, work: int) -> float:
        return work * self._recent_seconds / self._recent_work

    def _learn_speed(self, work: int, seconds: float) -> None:
        # Capped, so that one pause of the whole process does not turn the next requests away.
        self._recent_seconds = 0.9 * self._recent_seconds + min(seconds, 4 * self._seconds(work))
        self._recent_work = 0.9 * self._recent_work + work

    async def _wait_for_turn(self, result: Awaitable[Answer], gone: Callable[[], Awaitable[object]]) -> bool:
        """Until the answer, the deadline or the caller's leaving. True for the last."""
        leaving = asyncio.ensure_future(gone())
        either = [asyncio.ensure_future(result), leaving]
        await asyncio.wait(either, timeout=self._deadline, return_when=asyncio.FIRST_COMPLETED)
        return not leaving.cancel()


class Admission:
    def __init__(self, threads: int, deadline: float) -> None:
        self._threads = threads
        self._deadline = deadline
        self.reads = ReadLimiter(deadline)
        self.lanes = {
            ("cpu", "short"): Lane("short", threads, deadline),
            ("cpu", "long"): Lane("long", 1, deadline),  # a model spreads long work over the cores itself
            ("cuda", "short"): Lane("cuda-short", CUDA_CALLS, deadline),
            ("cuda", "long"): Lane("cuda-long", 2, deadline),
        }
        self._clocks = (perf_counter(), process_time(), thread_time())
        self._was_busy = False

    def check_room(self, model: Model, steps: int, candidates: int | None, waited: float) -> None:
        """Before the history is read, so that a refusal costs next to nothing."""
        self.reads.note_lag(waited)
        if waited > self._deadline / 2:  # the event loop itself is the queue of tiny requests
            raise too_late()
        if lane := self._lane(model.engine_for(steps, candidates).device, work_of(model, steps, candidates)):
            lane.check_room()

    async def run(self, model: Model, query: Query, gone: Callable[[], Awaitable[object]]) -> Answer:
        steps = min(len(query.history), model.rule.length)
        count = None if query.candidates is None else len(query.candidates)
        work = work_of(model, steps, count, query.k)
        if query.explain:
            work += work_to_explain(model, steps, min(query.k or count or 1, count or len(model.catalogue)))
        if query.filter:
            work += WORK_TO_INDEX * model.catalogue.unindexed(each.name for each in query.filter)
        if query.rules:
            work += WORK_TO_INDEX * model.catalogue.unindexed(query.rules.attributes)
            work += WORK_TO_ARRANGE * (query.k or 0) * (count or SMALL * SHORTLIST)
        lane = self._lane(model.engine_for(steps, count).device, work)
        return await lane.run(model, query, work, gone) if lane else model.answer(query)

    def has_spare_capacity(self) -> bool:
        """Nothing waits or runs now, and neither the cores nor the event loop were busy just before."""
        wall, process, loop = self._clocks
        if (elapsed := perf_counter() - wall) > 0.1:
            shares = (process_time() - process) / self._threads, thread_time() - loop
            self._was_busy = max(shares) > BUSY * elapsed
            self._clocks = (perf_counter(), process_time(), thread_time())
        return not self._was_busy and sum(lane.jobs for lane in self.lanes.values()) < self._threads

    def _lane(self, device: str, work: int) -> Lane | None:
        if work <= INLINE_WORK and device == "cpu":
            return None
        return self.lanes[device, "short" if work <= SHORT_WORK else "long"]
