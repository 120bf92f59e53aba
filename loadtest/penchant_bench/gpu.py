"""The GPU engines beside PyTorch on the same card. `python -m penchant_bench.gpu` prints the tables."""

import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import cycle, takewhile
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from penchant import Model
from penchant.engines.base import Engine, Scored
from penchant.engines.cuda.driver import why_no_gpu
from penchant.errors import UserError
from penchant.reporting.report import Cell, Table
from penchant.reporting.timing import interleave
from penchant_bench.workloads import USERS, Request, Shape, draw_requests
from penchant_train.export.graphs import for_serving
from penchant_train.export.publishing import export
from penchant_train.models.network import Network
from penchant_train.models.random_weights import REFERENCE, REFERENCE_ITEMS, random_scorer

CALLERS = 16  # as many as the server keeps in flight
EAGER, CAPTURED = "PyTorch eager", "PyTorch CUDA graph"
CORNERS: dict[str, dict[str, Any]] = {
    "DIEN": {"kind": "dien"},
    "GRU": {"kind": "dien", "evolution": "gru"},
    "DIN": {"kind": "din"},
    "R-TCN": {"kind": "rtcn"},
}

Rows = list[dict[str, Cell]]


def measure(
    seconds: float = 2.0,
    *,
    device: str = "cuda",
    reference: Shape = Shape(100, 500),  # noqa: B008
    steps: Sequence[int] = (10, 100, 1000),
    candidates: Sequence[int] = (10, 500, 2000),
    items: int = REFERENCE_ITEMS,
) -> dict[str, Rows]:
    """Rows by the title of their table. On "cpu" it times the CPU engines, which shows only that it runs."""
    if device == "cuda" and (cause := why_no_gpu()):
        raise UserError(f"there is no GPU to time, because {cause}")
    with_torch = device == "cpu" or torch.cuda.is_available()
    if not with_torch:
        print("PyTorch is left out: install a CUDA build of it to compare", file=sys.stderr)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False  # as in the engines

    with tempfile.TemporaryDirectory(prefix="penchant-gpu-") as folder:

        def contenders(corner: str, length: int) -> tuple[Path, dict[str, Model]]:
            choices: dict[str, Any] = REFERENCE | CORNERS[corner] | {"history_length": length}
            scorer = random_scorer(items=items, users=USERS, **choices)
            bundle = export(scorer, Path(folder), corner)
            return bundle, _contenders(bundle, scorer.network if with_torch else None, device)

        _, models = contenders("DIEN", reference.steps)
        tables = {
            f"Model.score with the reference DIEN, at {reference}": _latency(models, reference, seconds),
            f"The same from {CALLERS} threads": _throughput(models, reference, seconds),
        }
        sweep: Rows = []
        memory: Rows = []
        for length in steps:
            for corner in CORNERS:
                bundle, models = contenders(corner, length)
                for count in candidates:
                    where: dict[str, Cell] = {"model": corner, "history": length, "candidates": count}
                    sweep += [where | row for row in _latency(models, Shape(length, count), seconds / 4)]
                if corner == "DIEN":
                    memory += _memory(bundle, device, length, candidates)
    return tables | {"Serial against parallel": sweep, "Peak device memory of the reference DIEN": memory}


class TorchEngine(Engine):
    """The torch network behind the same `Model`, so that all contenders pay the same for ids and copies."""

    name = "torch"

    def __init__(self, network: Network, device: str, capture: bool) -> None:
        self.device, self._capture = device, capture
        self._network = for_serving(network).to(device)
        self._graphs: dict[tuple[int, int], Callable[..., torch.Tensor]] = {}

    def encode(self, history: np.ndarray, profile: np.ndarray) -> tuple[np.ndarray, ...]:
        """Nothing yet: one graph holds the whole model."""
        return history[None], np.array([[len(history)]]), np.array(profile[None, None])

    def tile(self, steps: int) -> int:
        return sys.maxsize

    @torch.no_grad()
    def score(self, state: tuple[np.ndarray, ...], candidates: np.ndarray, explain: bool) -> Scored:
        inputs = [torch.from_numpy(array) for array in (*state, candidates[None])]
        if self._capture:
            shape = state[0].shape[1], len(candidates)
            if shape not in self._graphs:
                self._graphs[shape] = self._captured(inputs)
            logits = self._graphs[shape](inputs)
        else:
            logits = self._logits(*(tensor.to(self.device) for tensor in inputs))
        return Scored(logits[0].cpu().numpy(), None)

    def _logits(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self._network.score(self._network.encode(*inputs[:-1]), inputs[-1])

    def _captured(self, example: list[torch.Tensor]) -> Callable[..., torch.Tensor]:
        fixed, graph, stream = (
            [tensor.cuda() for tensor in example],
            torch.cuda.CUDAGraph(),
            torch.cuda.Stream(),
        )
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries allocate on their first calls, which a capture forbids
            for _ in range(3):
                self._logits(*fixed)
        # Not "global": a model that is being freed on the engines' thread must not spoil the capture.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            logits = self._logits(*fixed)

        def replay(inputs: list[torch.Tensor]) -> torch.Tensor:
            for buffer, tensor in zip(fixed, inputs, strict=True):
                buffer.copy_(tensor, non_blocking=True)
            graph.replay()
            return logits

        return replay


def _contenders(bundle: Path, network: Network | None, device: str) -> dict[str, Model]:
    on_cpu = partial(Model.load, bundle, engine="onnx", device="cpu", threads=1)
    engines = ("fused", "onnx") if on_cpu().manifest.kernel else ("onnx",)
    models = {engine: Model.load(bundle, engine=engine, device=device, threads=1) for engine in engines}
    if network is not None:
        for name in (EAGER, CAPTURED) if device == "cuda" else (EAGER,):
            models[name] = on_cpu()
            models[name].engine = TorchEngine(network, device, capture=name == CAPTURED)
    return models


def _ask(model: Model, request: Request) -> np.ndarray:
    return model.score(request.user_id, request.candidates, history=request.history)


def _requests(model: Model, shape: Shape) -> list[Request]:
    return draw_requests(model.catalogue.vocabulary.ids, shape, 32)


def _latency(models: dict[str, Model], shape: Shape, seconds: float) -> Rows:
    calls = {name: partial(_ask, model) for name, model in models.items()}
    timings = interleave(calls, _requests(models["onnx"], shape), seconds, same_scores=True)
    ms = {name: timing.milliseconds for name, timing in timings.items()}
    peers = [peer for peer in (EAGER, CAPTURED) if peer in ms]
    return [
        {"contender": name, "ms": ms[name], **{f"x {peer}": ms[peer] / ms[name] for peer in peers}}
        for name in ms
    ]


def _throughput(models: dict[str, Model], shape: Shape, seconds: float) -> Rows:
    requests = _requests(models["onnx"], shape)

    def ask_until(stop: float, model: Model) -> int:
        return len(
            [len(_ask(model, at)) for at in takewhile(lambda _: perf_counter() < stop, cycle(requests))]
        )

    rows: Rows = []
    for name in ("fused", "onnx"):
        with ThreadPoolExecutor(CALLERS) as callers:
            started = perf_counter()
            answered = sum(callers.map(partial(ask_until, started + seconds), [models[name]] * CALLERS))
        rate = answered / (perf_counter() - started)
        rows.append({"engine": name, "requests/s": rate, "candidates/s": rate * shape.candidates})
    return rows


def _memory(bundle: Path, device: str, steps: int, candidates: Sequence[int]) -> Rows:
    """Each engine in a new process, because the libraries keep what they once allocated."""
    rows: Rows = []
    for engine in ("fused", "onnx"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows += process.submit(_memory_of, bundle, engine, device, steps, sorted(candidates)).result()
    return rows


def _memory_of(bundle: Path, engine: str, device: str, steps: int, candidates: Sequence[int]) -> Rows:
    before = _bytes_in_use(device)
    model = Model.load(bundle, engine=engine, device=device, threads=1)
    rows: Rows = []
    for count in candidates:
        _ask(model, _requests(model, Shape(steps, count))[0])
        used = (_bytes_in_use(device) - before) / 2**20
        rows.append({"engine": engine, "history": steps, "candidates": count, "MiB": used})
    return rows


def _bytes_in_use(device: str) -> int:
    """On the whole card, so other programs must leave it alone meanwhile."""
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    from numba import cuda

    free, total = cuda.current_context().get_memory_info()
    return total - free


def main() -> None:
    try:
        tables = measure()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print("\n\n".join(Table(title, rows).text() for title, rows in tables.items()))


if __name__ == "__main__":
    main()
