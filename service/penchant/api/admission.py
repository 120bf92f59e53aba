"""Where a request's arithmetic runs, and whether there is room for it. Work is counted in multiply-adds.

Tiny work runs on the event loop, where it costs less than a hand-over would. The rest goes to a short
or a long lane. Each lane has its own threads and its own queue, so neither kind can starve the other.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, process_time, thread_time

from penchant.api.refusals import Refusal
from penchant.errors import StoreUnavailable
from penchant.model import Model
from penchant.query import Answer, Query

INLINE_WORK = 25_000_000  # about half a millisecond
SHORT_WORK = 1_500_000_000
WORK_PER_ID = 3_000  # what looking up an id costs, which a model's own count leaves out
WORK_PER_CALL = 3_000_000
FIRST_GUESS = 30e9  # multiply-adds a second, until a lane has timed some
CUDA_CALLS = 16  # the engine merges those in flight into one launch
READS_AT_ONCE = 64
BUSY = 0.7  # the share of a core, or of all, above which nothing is spare


def work_of(model: Model, steps: int, candidates: int | None) -> int:
    return model.work(steps, candidates) + WORK_PER_ID * (steps + (candidates or 0)) + WORK_PER_CALL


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
        # Half, because the estimate is rough, and a refusal now is kinder than one at the deadline.
        if self.wait > self._deadline / 2:
            raise _overloaded()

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
                left = await self._wait_in_line(result, gone)
                if job.cancel():  # only a job that has not begun
                    raise Refusal("caller_gone", "the caller left") if left else _too_late()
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

    async def _wait_in_line(self, result: Awaitable[Answer], gone: Callable[[], Awaitable[object]]) -> bool:
        """Until the answer, the deadline or the caller's leaving. True for the last."""
        leaving = asyncio.ensure_future(gone())
        either = [asyncio.ensure_future(result), leaving]
        await asyncio.wait(either, timeout=self._deadline, return_when=asyncio.FIRST_COMPLETED)
        return not leaving.cancel()


class Reads:
    """The line for reading a history: `async with reads`.

    A flood of tiny requests must not pass for an outage. So it waits here, outside the store's timeout,
    and a read that fails while the event loop is behind counts as overload.
    """

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._places = asyncio.Semaphore(READS_AT_ONCE)
        self._waiting_since: deque[float] = deque()
        self._outage: str | None = None  # why the last read failed
        self._behind_until = 0.0

    @property
    def loop_is_behind(self) -> bool:
        return perf_counter() < self._behind_until

    def note_lag(self, seconds: float) -> None:
        if seconds > self._deadline / 8:
            self._behind_until = perf_counter() + self._deadline
            self._outage = None

    async def __aenter__(self) -> None:
        if not self._places.locked():
            await self._places.acquire()
            return
        if self._outage:
            raise StoreUnavailable(self._outage)
        if self._waiting_since and perf_counter() - self._waiting_since[0] > self._deadline / 2:
            raise _overloaded()
        self._waiting_since.append(perf_counter())
        try:
            async with asyncio.timeout(self._deadline):
                await self._places.acquire()
        except TimeoutError:
            raise _too_late() from None
        finally:
            self._waiting_since.popleft()
        if self._outage:
            self._places.release()
            raise StoreUnavailable(self._outage)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._places.release()
        failed = isinstance(error, StoreUnavailable)
        if failed and self.loop_is_behind:
            raise _overloaded() from None
        self._outage = str(error) if failed else None


class Admission:
    def __init__(self, threads: int, deadline: float) -> None:
        self._threads = threads
        self._deadline = deadline
        self.reads = Reads(deadline)
        self.lanes = {
            ("cpu", "short"): Lane("short", threads, deadline),
            ("cpu", "long"): Lane("long", 1, deadline),  # a model spreads long work over the cores itself
            ("cuda", "short"): Lane("cuda-short", CUDA_CALLS, deadline),
            ("cuda", "long"): Lane("cuda-long", 2, deadline),
        }
        self._clocks = (perf_counter(), process_time(), thread_time())
        self._was_busy = False

    def check_room(self, model: Model, work: int, waited: float) -> None:
        """Before the history is read, so that a refusal costs next to nothing."""
        self.reads.note_lag(waited)
        if waited > self._deadline / 2:  # the event loop itself is the queue of tiny requests
            raise _too_late()
        if lane := self._lane(model, work):
            lane.check_room()

    async def run(self, model: Model, query: Query, gone: Callable[[], Awaitable[object]]) -> Answer:
        steps = min(len(query.history), model.rule.length)
        work = work_of(model, steps, None if query.candidates is None else len(query.candidates))
        lane = self._lane(model, work)
        return await lane.run(model, query, work, gone) if lane else model.answer(query)

    def has_spare_capacity(self) -> bool:
        """Nothing waits or runs now, and neither the cores nor the event loop were busy just before."""
        wall, process, loop = self._clocks
        if (elapsed := perf_counter() - wall) > 0.1:
            shares = (process_time() - process) / self._threads, thread_time() - loop
            self._was_busy = max(shares) > BUSY * elapsed
            self._clocks = (perf_counter(), process_time(), thread_time())
        return not self._was_busy and sum(lane.jobs for lane in self.lanes.values()) < self._threads

    def _lane(self, model: Model, work: int) -> Lane | None:
        device = model.engine.device
        if work <= INLINE_WORK and device == "cpu":
            return None
        return self.lanes[device, "short" if work <= SHORT_WORK else "long"]


def _overloaded() -> Refusal:
    return Refusal("overloaded", "the server is at capacity. Try again shortly, or add replicas")


def _too_late() -> Refusal:
    return Refusal("deadline", "the request waited too long for its turn. Try again shortly, or add replicas")
