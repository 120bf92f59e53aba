"""Calls that are already waiting share a launch. Nothing here looks inside a call."""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Generic, TypeVar

Call = TypeVar("Call")
Result = TypeVar("Result")

# One thread for all models. ONNX Runtime keeps CUDA graphs by thread, and while it captures one for a new
# model, an allocation or a wait on any other thread would spoil the capture.
_jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
_starting = threading.Lock()
_device = threading.Lock()  # held by whichever thread is using the GPU


@functools.cache
def _start_device_thread() -> None:
    def work() -> None:
        while True:
            _run(_jobs.get())

    threading.Thread(target=work, name="penchant-device", daemon=True).start()


def _run(job: Callable[[], object]) -> None:
    with _device:
        job()


def _post(job: Callable[[], object]) -> None:
    with _starting:
        _start_device_thread()
    _jobs.put(job)


def on_device_thread(job: Callable[[], Result]) -> Result:
    """Run `job` between two launches, and wait for it."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(job())
        except Exception as error:
            outcome.set_exception(error)

    _post(run)
    return outcome.result()


class Batcher(Generic[Call, Result]):
    """`launch` answers a batch in its order. `fits` says whether a batch of two or more is small enough.

    With `any_thread`, a caller that finds the device idle launches by itself. Handing over to the device's
    thread and back took a quarter of a lone request's time on an H100.
    """

    def __init__(
        self,
        launch: Callable[[list[Call]], Sequence[Result]],
        fits: Callable[[list[Call]], bool],
        any_thread: bool = False,
    ) -> None:
        self.launches, self._any_thread = 0, any_thread
        self._waiting: deque[tuple[Call, Future[Result]]] = deque()
        # These own device memory, so it is the device's thread that lets go of them.
        self._owners = [(launch, fits)]
        weakref.finalize(self, _jobs.put, self._owners.clear).atexit = False

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def __call__(self, call: Call) -> Result:
        outcome: Future[Result] = Future()
        self._waiting.append((call, outcome))
        if self._any_thread and _jobs.empty() and _device.acquire(blocking=False):
            try:
                self._launch_next()
            finally:
                _device.release()
        if not outcome.done():
            _post(self._launch_next)  # one launch for each call, so none waits for a batch to fill
        return outcome.result()

    def together(self, calls: list[Call]) -> list[Result]:
        """Queue these at once, so that they share launches as far as they fit."""
        outcomes = [Future[Result]() for _ in calls]
        self._waiting.extend(zip(calls, outcomes, strict=True))
        for _ in calls:
            _post(self._launch_next)
        return [outcome.result() for outcome in outcomes]

    def _launch_next(self) -> None:
        if not self._waiting:  # an earlier turn took this call along
            return
        self.launches += 1
        [(launch, fits)] = self._owners
        calls: list[Call] = []
        outcomes = []
        try:
            while self._waiting and (not calls or fits([*calls, self._waiting[0][0]])):
                call, outcome = self._waiting.popleft()
                calls.append(call)
                outcomes.append(outcome)
            answered = list(zip(outcomes, launch(calls), strict=True))
        except BaseException as error:  # Ctrl-C on a caller's thread must not leave the others waiting
            for outcome in outcomes:
                outcome.set_exception(error)
        else:
            for outcome, result in answered:
                outcome.set_result(result)
