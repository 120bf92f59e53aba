"""Fair timing on a noisy machine: contenders take turns on one core, and medians are compared."""

import gc
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

TOLERANCE = 1e-5
TURN_SECONDS = 0.02  # long enough to refill the caches that the last contender emptied

Input = TypeVar("Input")


class Disagreement(RuntimeError):
    """Contenders gave different scores, so their times cannot be compared."""


@dataclass
class Timing:
    """Each timed call's duration and result."""

    seconds: list[float] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)

    @property
    def milliseconds(self) -> float:
        return 1000 * median(self.seconds)


def interleave(
    contenders: Mapping[str, Callable[[Input], Any]],
    inputs: Sequence[Input],
    seconds: float = 1.0,
    *,
    least_rounds: int = 3,
    same_scores: bool = False,
) -> dict[str, Timing]:
    """Time the contenders in turns, for about `seconds` in all, each going round and round `inputs`.

    One untimed call warms each. With `same_scores`, the arrays that those calls return must agree.
    """
    first = {name: call(inputs[-1]) for name, call in contenders.items()}
    if same_scores:
        check_agreement(first)
    timings = {name: Timing() for name in contenders}
    names, deadline = list(contenders), perf_counter() + seconds
    turn = min(TURN_SECONDS, seconds / (least_rounds * len(names)))
    with _without_collections():
        for rounds in count():
            if rounds >= least_rounds and perf_counter() > deadline:
                break
            shift = rounds % len(names)
            for name in names[shift:] + names[:shift]:
                _take_turn(contenders[name], inputs, timings[name], turn)
    return timings


def _take_turn(call: Callable[[Input], Any], inputs: Sequence[Input], timing: Timing, seconds: float) -> None:
    stop = perf_counter() + seconds
    while True:
        given = inputs[len(timing.seconds) % len(inputs)]
        started = perf_counter()
        result = call(given)
        ended = perf_counter()
        timing.seconds.append(ended - started)
        timing.results.append(result)
        if ended > stop:
            return


def check_agreement(scores: Mapping[str, Any], tolerance: float = TOLERANCE) -> None:
    """Raise unless every contender's scores [C] match the first one's."""
    (first, expected), *others = scores.items()
    for name, found in others:
        if np.shape(found) != np.shape(expected):
            raise Disagreement(f"{name} gave {np.size(found)} scores where {first} gave {np.size(expected)}")
        error = np.abs(np.subtract(found, expected)).max(initial=0)
        if not error <= tolerance:
            raise Disagreement(f"{name} and {first} differ by {error:.1e}, so their times are not comparable")


@contextmanager
def _without_collections() -> Iterator[None]:
    """With torch imported, one full collection outlasts a hundred small requests."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


@contextmanager
def pinned(cores: Collection[int] = ()) -> Iterator[None]:
    """Keep this process, and those that it starts meanwhile, on `cores`: by default on its last one.

    Only Linux can pin. Elsewhere this does nothing.
    """
    before = usable_cores()
    _pin(cores or before[-1:])
    try:
        yield
    finally:
        _pin(before)


def _pin(cores: Collection[int]) -> None:
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(ProcessLookupError):  # it has just ended
            os.sched_setaffinity(int(thread.name), cores)
