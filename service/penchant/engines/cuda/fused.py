"""The fused GPU engine: the encoder on the CPU, then one copy in, one or two launches, and one copy out."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import cuda
from numba.cuda.core import config
from numba.cuda.cudadrv import driver

from penchant.bundle import Bundle
from penchant.engines.base import Engine, Scored
from penchant.engines.cuda.attention_kernel import attention_kernel
from penchant.engines.cuda.batching import Batcher, on_device_thread
from penchant.engines.cuda.device_functions import SIGNATURE, argument
from penchant.engines.cuda.driver import as_device_faults
from penchant.engines.cuda.interest_kernel import interest_kernel, lanes_for
from penchant.engines.cuda.plan import ENTRY, Blocks, Entry, Plan, plan_for
from penchant.engines.onnx import OnnxEngine, State
from penchant.engines.weights import Floats

MOST_CALLS = 32  # in a launch
MOST_CANDIDATES = 8192  # in a call
MOST_PAIRS = 1024 * 1024  # in a call
BOX = 2 * 1024 * 1024  # floats in the outbox, and in the inbox unless one call can need more

config.CUDA_LOW_OCCUPANCY_WARNINGS = 0  # a small request is no mistake


class Call(NamedTuple):
    steps: int
    size: int
    explain: bool
    arrays: tuple[np.ndarray, ...]  # in the order of an `Entry`
    floats: int  # in all of those


class KernelEngine(Engine):
    name = "fused"
    device = "cuda"

    def __init__(self, bundle: Bundle, blocks: Blocks = Blocks()) -> None:  # noqa: B008
        plan, weights = plan_for(bundle)
        self._encoder = OnnxEngine(bundle)
        per_step = plan.width + 3 * plan.state_width + (plan.attention[0].inputs if plan.attention else 0)
        largest = bundle.manifest.history.length * per_step + (MOST_CANDIDATES + 1) * plan.width
        capacity = max(BOX, largest + plan.head[0].outputs)
        kernels = _compiled(plan, blocks)  # here, so that other models go on scoring meanwhile
        launcher = on_device_thread(lambda: _Launcher(plan, blocks, kernels, weights, capacity))
        self.batcher = Batcher(launcher.launch, launcher.fits)

    def encode(self, history: np.ndarray, profile: np.ndarray) -> State:
        return self._encoder.encode(history, profile)

    def tile(self, steps: int) -> int:
        return min(MOST_CANDIDATES, MOST_PAIRS // max(steps, 1))

    def score(self, state: State, candidates: np.ndarray, explain: bool) -> Scored:
        steps, values, absent = state.steps, state.values, candidates[:0]
        arrays = (
            candidates,
            values["keys"][0].T,
            values.get("offsets", absent),
            values["drive" if "drive" in values else "contents"],
            values["bias"],
            values.get("taste", absent),
        )
        return self.batcher(Call(steps, len(candidates), explain, arrays, sum(part.size for part in arrays)))


@functools.lru_cache(8)
def _compiled(plan: Plan, blocks: Blocks) -> tuple[Any, Any]:
    """A new version of a model usually has the old one's plan."""
    attend = cuda.jit(SIGNATURE)(attention_kernel(plan, blocks)) if plan.attention else None
    return attend, cuda.jit(SIGNATURE)(interest_kernel(plan, blocks))


class _Launcher:
    """Owns the weights and the buffers. The inbox holds the entries, then each call's arrays. The outbox
    holds all the logits, then all the attention, which is copied back only if a call asks for it."""

    def __init__(
        self, plan: Plan, blocks: Blocks, kernels: tuple[Any, Any], weights: Floats, capacity: int
    ) -> None:
        self._blocks, self._lanes, self._capacity = blocks, lanes_for(plan, blocks), capacity
        self._attend, self._score = kernels
        self._stream = cuda.stream()
        self._inbox = cuda.pinned_array(MOST_CALLS * ENTRY + capacity, np.float32)
        self._outbox = cuda.pinned_array(BOX, np.float32)
        self._entries = self._inbox[: MOST_CALLS * ENTRY].view(np.uint32).reshape(MOST_CALLS, ENTRY)
        self._device_inbox = cuda.device_array(len(self._inbox), np.float32)
        self._device_outbox = cuda.device_array(BOX, np.float32)
        self._weights = cuda.to_device(weights, self._stream)
        arrays = self._weights, self._device_inbox.view(np.uint32), self._device_inbox, self._device_outbox
        self._arguments = tuple(map(argument, arrays))
        self._stream.synchronize()

    def fits(self, calls: list[Call]) -> bool:
        return (
            len(calls) <= MOST_CALLS
            and sum(call.floats for call in calls) <= self._capacity
            and sum(call.size * (call.steps + 1) for call in calls) <= BOX
        )

    def launch(self, calls: list[Call]) -> list[Scored]:
        entries, filled = self._pack(calls)
        last, blocks, stream = entries[-1], self._blocks, self._stream
        explain = any(call.explain for call in calls)
        wanted = last.attention + last.size * last.steps if explain else last.logits + last.size
        steps, size = max(call.steps for call in calls), max(call.size for call in calls)
        with as_device_faults():
            driver.host_to_device(self._device_inbox, self._inbox, 4 * filled, stream)
            if self._attend is not None and steps:
                grid = -(-size // blocks.pairs), steps, len(calls)
                self._attend[grid, blocks.pairs, stream](*self._arguments)
            rows = -(-size // blocks.group), len(calls)
            self._score[rows, (self._lanes, blocks.group), stream](*self._arguments)
            driver.device_to_host(self._outbox, self._device_outbox, 4 * wanted, stream)
            stream.synchronize()
        return [
            Scored(
                self._taken(entry.logits, entry.size, 1)[:, 0],
                self._taken(entry.attention, entry.size, entry.steps) if call.explain else None,
            )
            for call, entry in zip(calls, entries, strict=True)
        ]

    def _pack(self, calls: list[Call]) -> tuple[list[Entry], int]:
        entries, filled = [], self._entries.size
        logits, attention = 0, sum(call.size for call in calls)
        for call in calls:
            starts = []
            for array in call.arrays:
                self._inbox[filled : filled + array.size].reshape(array.shape)[...] = array
                starts.append(filled)
                filled += array.size
            entries.append(Entry._make((call.steps, call.size, *starts, logits, attention)))
            logits, attention = logits + call.size, attention + call.size * call.steps
        self._entries[: len(calls)] = entries
        return entries, filled

    def _taken(self, start: int, rows: int, columns: int) -> np.ndarray:
        return self._outbox[start : start + rows * columns].reshape(rows, columns).copy()
