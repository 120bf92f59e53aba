"""`--device auto` beside a GPU: each request goes to the device that was faster for its size at load."""

import logging
import math
from collections.abc import Callable
from functools import partial
from timeit import repeat
from typing import Any

import numpy as np

from penchant.bundles.bundle import Manifest
from penchant.engines.base import Engine, Scored

log = logging.getLogger(__name__)

Rehearsal = Callable[[Engine, int, int], object]  # scores a request of so many steps and candidates

LENGTHS = (0, 16, 64, 256, 1024)
MOST_CANDIDATES = 4096
MOST_PAIRS = 256 * 1024  # of a step and a candidate, which keeps the CPU's turns short
TURNS = 4


class SplitEngine(Engine):
    """Stands for the GPU's engine. `least` is the fewest candidates worth the GPU, by history length."""

    def __init__(self, on_cpu: Engine, on_gpu: Engine, least: dict[int, float]) -> None:
        self.name, self.device, self.precision = on_gpu.name, on_gpu.device, on_cpu.precision
        self._on_cpu, self._on_gpu, self._least = on_cpu, on_gpu, sorted(least.items(), reverse=True)

    def for_size(self, steps: int, candidates: int) -> Engine:
        least = next(count for length, count in self._least if length <= steps)
        return self._on_gpu if candidates >= least else self._on_cpu

    def encode(self, history: np.ndarray, profile: np.ndarray) -> Any:
        return self._on_gpu.encode(history, profile)

    def score(self, state: Any, candidates: np.ndarray, explain: bool) -> Scored:
        return self._on_gpu.score(state, candidates, explain)

    def tile(self, steps: int) -> int:
        return self._on_gpu.tile(steps)


def split_by_speed(on_cpu: Engine, on_gpu: Engine, manifest: Manifest, rehearse: Rehearsal) -> Engine:
    def seconds(engine: Engine, steps: int, candidates: int) -> float:
        # The best of a few, because during a swap the traffic goes on beside this.
        return min(repeat(partial(rehearse, engine, steps, candidates), number=1, repeat=TURNS))

    def least_worth_the_gpu(steps: int) -> float:
        least, count = math.inf, min(MOST_CANDIDATES, MOST_PAIRS // max(steps, 1))
        while count and seconds(on_gpu, steps, count) < seconds(on_cpu, steps, count):
            least, count = count, count // 2
        return least

    longest = manifest.history.length
    least = {steps: least_worth_the_gpu(steps) for steps in (*LENGTHS, longest) if steps <= longest}
    if min(least.values()) == math.inf:
        log.info("passed over the %s engine on cuda, because the CPU is faster at every size", on_gpu.name)
        return on_cpu
    log.info("the fewest candidates that are faster on the GPU, by history length: %s", least)
    return SplitEngine(on_cpu, on_gpu, least)
