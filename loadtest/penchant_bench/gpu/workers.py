"""Measurements in processes of their own, which import no torch, as a server's workers do not."""

import multiprocessing
import resource
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import count
from pathlib import Path
from threading import Barrier
from time import perf_counter

from penchant import Model
from penchant_bench.speed.workloads import Request, Shape, draw_requests, load, scoring

SPAWN = multiprocessing.get_context("spawn")  # a CUDA context does not survive a fork
PATIENCE = 120  # seconds for the other processes to load


def requests_for(model: Model, shape: Shape) -> list[Request]:
    return draw_requests(model.catalogue.vocabulary.ids, shape, 32)


def request_rates(
    bundle: Path, engine: str, device: str, crowds: Sequence[tuple[int, int]], shape: Shape, seconds: float
) -> list[float]:
    """Requests a second from each crowd: so many processes, with so many threads in each."""
    most = max(processes for processes, _ in crowds)
    with SPAWN.Manager() as manager, ProcessPoolExecutor(most, SPAWN) as pool:
        start = manager.Barrier(most, None, PATIENCE)
        shares = [[threads * (at < processes) for processes, threads in crowds] for at in range(most)]
        jobs = [pool.submit(_rates, bundle, engine, device, share, shape, seconds, start) for share in shares]
        return [sum(rates) for rates in zip(*(job.result() for job in jobs), strict=True)]


def _rates(
    bundle: Path, engine: str, device: str, share: list[int], shape: Shape, seconds: float, start: Barrier
) -> list[float]:
    model = load(bundle, engine=engine, device=device)
    ask, requests = scoring(model), requests_for(model, shape)

    def ask_until(stop: float) -> int:
        for answered in count():
            ask(requests[answered % len(requests)])
            if perf_counter() > stop:  # this one came too late to count
                break
        return answered

    rates = []
    for threads in share:
        start.wait()
        with ThreadPoolExecutor(max(threads, 1)) as callers:
            rates.append(sum(callers.map(ask_until, [perf_counter() + seconds] * threads)) / seconds)
    return rates


def mebibytes(bundle: Path, engine: str, device: str, shape: Shape) -> float:
    """In a new process, because the libraries keep what they once allocated."""
    with ProcessPoolExecutor(1, SPAWN) as process:
        return process.submit(_growth, bundle, engine, device, shape).result() / 2**20


def _growth(bundle: Path, engine: str, device: str, shape: Shape) -> int:
    before = _bytes_in_use(device)
    model = load(bundle, engine=engine, device=device)
    scoring(model)(requests_for(model, shape)[0])
    return _bytes_in_use(device) - before


def _bytes_in_use(device: str) -> int:
    """On the whole card, so other programs must leave it alone meanwhile."""
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    from numba import cuda

    free, total = cuda.current_context().get_memory_info()
    return total - free
