"""The fused GPU engine: one copy in, one or two launches, and one copy out."""

import functools
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.core import config
from numba.cuda.cudadrv import driver

from penchant.bundles.bundle import Bundle
from penchant.engines.base import Scored
from penchant.engines.cpu_kernel import EncoderKernel
from penchant.engines.cuda.attention_kernel import attention_kernel, candidates_a_thread
from penchant.engines.cuda.base import GpuEngine, Job
from penchant.engines.cuda.batching import on_device_thread
from penchant.engines.cuda.buckets import Bucket
from penchant.engines.cuda.device_functions import SIGNATURE, argument
from penchant.engines.cuda.driver import as_device_faults
from penchant.engines.cuda.interest_kernel import interest_kernel, lanes_for
from penchant.engines.cuda.plan import ENTRY, Blocks, Entry, KernelPlan, plan_for
from penchant.engines.onnx import State
from penchant.engines.stage_weights import encoder_weights, narrowing
from penchant.engines.weights import Floats

MOST_JOBS = 32  # in a launch
MOST_CANDIDATES = 8192  # in a job
MOST_PAIRS = 1024 * 1024  # in a job
BOX = 2 * 1024 * 1024  # floats in the outbox, and in the inbox unless one job can need more

config.CUDA_LOW_OCCUPANCY_WARNINGS = 0  # a small request is no mistake


class KernelEngine(GpuEngine):
    name = "fused"

    def __init__(self, bundle: Bundle, blocks: Blocks = Blocks()) -> None:  # noqa: B008
        plan, weights = plan_for(bundle)
        kernels = _compiled(plan, blocks)  # here, so that other models go on scoring meanwhile
        longest = bundle.manifest.history.length
        launcher = on_device_thread(lambda: _KernelLauncher(plan, blocks, kernels, weights, longest))
        super().__init__(bundle, launcher)
        # The CPU's kernel is faster than the graph. But these kernels cannot read keys that it has narrowed.
        fused = bundle.manifest.stages[0].kernel and narrowing(bundle) is None
        self._encoder = EncoderKernel(encoder_weights(bundle), longest) if fused else None

    def encode(self, history: np.ndarray, profile: np.ndarray) -> State:
        if self._encoder:
            return State(len(history), self._encoder(history, profile[None]))
        steps, values = super().encode(history, profile)
        return State(steps, {name: value[0] for name, value in values.items()})

    def tile(self, steps: int) -> int:
        return _tile(steps)


def _tile(steps: int) -> int:
    return min(MOST_CANDIDATES, MOST_PAIRS // max(steps, 1))


@functools.lru_cache(8)
def _compiled(plan: KernelPlan, blocks: Blocks) -> tuple[Any, Any]:
    """A new version of a model usually has the old one's plan."""
    attend = cuda.jit(SIGNATURE)(attention_kernel(plan, blocks)) if plan.attention else None
    return attend, cuda.jit(SIGNATURE)(interest_kernel(plan, blocks))


class _KernelLauncher:
    """Owns the weights and the buffers. The inbox holds the entries, then each job's arrays. The outbox
    holds all the logits, then all the attention, which is copied back only if a job asks for it."""

    any_thread = True

    def __init__(
        self, plan: KernelPlan, blocks: Blocks, kernels: tuple[Any, Any], weights: Floats, longest: int
    ) -> None:
        # Kernels take any size, so these are the extremes: the fullest launch and the largest job.
        self.shapes = [Bucket(MOST_JOBS, longest, 2 * blocks.pairs + 1), Bucket(1, longest, _tile(longest))]
        self._blocks, self._lanes = blocks, lanes_for(plan, blocks)
        self._span = blocks.pairs * candidates_a_thread(plan, blocks)  # of a block of the attention kernel
        self._per_candidate, self._per_job = plan.width, plan.width + plan.head[0].outputs
        self._per_step = (
            plan.width + 3 * plan.state_width + (plan.attention[0].inputs if plan.attention else 0)
        )
        self._capacity = max(BOX, self._floats(longest, MOST_CANDIDATES))
        self._attend, self._score = kernels
        self._stream = cuda.stream()
        self._inbox = cuda.pinned_array(MOST_JOBS * ENTRY + self._capacity, np.float32)
        self._outbox = cuda.pinned_array(BOX, np.float32)
        self._entries = self._inbox[: MOST_JOBS * ENTRY].view(np.uint32).reshape(MOST_JOBS, ENTRY)
        self._device_inbox = cuda.device_array(len(self._inbox), np.float32)
        self._device_outbox = cuda.device_array(BOX, np.float32)
        self._weights = cuda.to_device(weights, self._stream)
        arrays = self._weights, self._device_inbox.view(np.uint32), self._device_inbox, self._device_outbox
        self._arguments = tuple(map(argument, arrays))
        self._stream.synchronize()

    def fits(self, jobs: list[Job]) -> bool:
        return (
            len(jobs) <= MOST_JOBS
            and sum(self._floats(job.steps, job.size) for job in jobs) <= self._capacity
            and sum(job.size * (job.steps + 1) for job in jobs) <= BOX
        )

    def launch(self, jobs: list[Job]) -> list[Scored]:
        entries, filled = self._pack(jobs)
        last, blocks, stream = entries[-1], self._blocks, self._stream
        explain = any(job.explain for job in jobs)
        wanted = last.attention + last.size * last.steps if explain else last.logits + last.size
        steps, size = max(job.steps for job in jobs), max(job.size for job in jobs)
        with as_device_faults():
            cuda.current_context()  # binds it to this thread
            driver.host_to_device(self._device_inbox, self._inbox, 4 * filled, stream)
            if self._attend is not None and steps:
                grid = -(-size // self._span), steps, len(jobs)
                self._attend[grid, blocks.pairs, stream](*self._arguments)
            rows = -(-size // blocks.group), len(jobs)
            self._score[rows, (self._lanes, blocks.group), stream](*self._arguments)
            driver.device_to_host(self._outbox, self._device_outbox, 4 * wanted, stream)
            stream.synchronize()
        return [
            Scored(
                self._taken(entry.logits, entry.size, 1)[:, 0],
                self._taken(entry.attention, entry.size, entry.steps) if job.explain else None,
            )
            for job, entry in zip(jobs, entries, strict=True)
        ]

    def _floats(self, steps: int, candidates: int) -> int:
        """The most of the inbox that a job takes. An empty history still has one step."""
        return max(steps, 1) * self._per_step + candidates * self._per_candidate + self._per_job

    def _pack(self, jobs: list[Job]) -> tuple[list[Entry], int]:
        entries, filled = [], self._entries.size
        logits, attention = 0, sum(job.size for job in jobs)
        for job in jobs:
            starts = []
            for array in _arrays(job):
                self._inbox[filled : filled + array.size].reshape(array.shape)[...] = array
                starts.append(filled)
                filled += array.size
            entries.append(Entry._make((job.steps, job.size, *starts, logits, attention)))
            logits, attention = logits + job.size, attention + job.size * job.steps
        self._entries[: len(jobs)] = entries
        return entries, filled

    def _taken(self, start: int, rows: int, columns: int) -> np.ndarray:
        return self._outbox[start : start + rows * columns].reshape(rows, columns).copy()


def _arrays(job: Job) -> tuple[np.ndarray, ...]:
    """In the order of an `Entry`."""
    values, absent = job.values, job.candidates[:0]
    return (
        job.candidates,
        values["keys"].T,
        values.get("offsets", absent),
        values["drive" if "drive" in values else "contents"],
        values["bias"],
        values.get("taste", absent),
    )
