"""The GPU engines beside PyTorch on the same card, and beside one core of the CPU."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from penchant.engines.cuda.onnx import why_no_provider
from penchant.reports.report import Row, Table
from penchant.reports.timing import interleave
from penchant.system.cpus import available_cpus
from penchant_bench.command import require
from penchant_bench.gpu import workers
from penchant_bench.gpu.torch_engine import TorchEngine
from penchant_bench.speed.workloads import SERIAL_AND_PARALLEL, USERS, Shape, load, scoring
from penchant_train.export.publishing import export
from penchant_train.models.random_weights import REFERENCE, REFERENCE_ITEMS, random_scorer

ENGINES = ("fused", "onnx")
ONE_CORE, EAGER, CAPTURED = "one CPU core", "PyTorch eager", "PyTorch CUDA graph"


class Sizes(NamedTuple):
    seconds: float = 1.5  # of each main measurement
    reference: Shape = Shape(100, 500)
    steps: Sequence[int] = (10, 100, 1000)
    candidates: Sequence[int] = (10, 500, 2000)
    items: int = REFERENCE_ITEMS
    crowds: Sequence[tuple[int, int]] = ((1, 16), (4, 16), (8, 16))  # processes, and threads in each


TINY = Sizes(0.1, Shape(5, 8), [3], [2, 7], 50, [(1, 2), (2, 2)])


class Lineup:
    """One made-up model, loaded for each contender."""

    def __init__(self, folder: Path, name: str, steps: int, items: int, device: str) -> None:
        choices: dict[str, Any] = REFERENCE | SERIAL_AND_PARALLEL[name] | {"history_length": steps}
        scorer = random_scorer(items=items, users=USERS, **choices)
        self.bundle = export(scorer, Path(tempfile.mkdtemp(dir=folder)))
        on_cpu = load(self.bundle)
        runs = {"fused": bool(on_cpu.manifest.kernel), "onnx": device == "cpu" or not why_no_provider()}
        self.engines = [engine for engine in ENGINES if runs[engine]]
        self.models = {engine: load(self.bundle, engine=engine, device=device) for engine in self.engines}
        for peer in (EAGER,) if device == "cpu" else (CAPTURED, EAGER) * torch.cuda.is_available():
            self.models[peer] = load(self.bundle)
            self.models[peer].engine = TorchEngine(scorer.network, device, capture=peer == CAPTURED)
        self.models[ONE_CORE] = on_cpu

    def milliseconds(self, shape: Shape, seconds: float) -> dict[str, float]:
        calls = {name: scoring(model) for name, model in self.models.items()}
        timings = interleave(
            calls, workers.requests_for(self.models[ONE_CORE], shape), seconds, same_scores=True
        )
        return {name: timing.milliseconds for name, timing in timings.items()}


def measure(sizes: Sizes, device: str = "cuda") -> Iterator[Table]:
    """On "cpu" it times the CPU engines, which shows only that it runs."""
    require(device)
    if device == "cuda" and not torch.cuda.is_available():
        print("PyTorch is left out: install a CUDA build of it to compare", file=sys.stderr)
    if device == "cuda" and (cause := why_no_provider()):
        print(f"The onnx engine is left out, because {cause}", file=sys.stderr)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False  # as in the engines
    with tempfile.TemporaryDirectory(prefix="penchant-gpu-") as folder:
        lineup_of = partial(Lineup, Path(folder), items=sizes.items, device=device)
        reference, shape = lineup_of("DIEN", sizes.reference.steps), sizes.reference
        rows = with_speedups(reference.milliseconds(shape, sizes.seconds))
        yield Table(f"Model.score with the reference DIEN, at {shape}", rows)
        yield Table("The same from many callers", list(_throughput(reference, device, sizes)))
        rows = [
            {"engine": engine, "MiB": workers.mebibytes(reference.bundle, engine, device, shape)}
            for engine in reference.engines
        ]
        yield Table("Its device memory, beyond an empty context", rows)
        rows = []
        for steps, name in product(sizes.steps, SERIAL_AND_PARALLEL):
            lineup = lineup_of(name, steps)
            lineup.models.pop(EAGER, None)
            for count in sizes.candidates:
                times = lineup.milliseconds(Shape(steps, count), sizes.seconds / 6)
                rows.append({"model": name, "history": steps, "candidates": count, **times})
        yield Table("Serial against parallel, in milliseconds", rows)


def with_speedups(milliseconds: dict[str, float]) -> list[Row]:
    peers = [peer for peer in (CAPTURED, EAGER) if peer in milliseconds]
    return [
        {"contender": name, "ms": own, **{f"x {peer}": milliseconds[peer] / own for peer in peers}}
        for name, own in milliseconds.items()
    ]


def _throughput(lineup: Lineup, device: str, sizes: Sizes) -> Iterator[Row]:
    crowds = [crowd for crowd in sizes.crowds if crowd[0] <= available_cpus()]
    for engine in lineup.engines:
        rates = workers.request_rates(lineup.bundle, engine, device, crowds, sizes.reference, sizes.seconds)
        for (processes, threads), rate in zip(crowds, rates, strict=True):
            yield {"engine": engine, "processes": processes, "threads in each": threads, "requests/s": rate}
