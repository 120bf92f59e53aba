"""What both GPU engines do: encode on the CPU, queue for the device, and check their shapes at load."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from penchant.bundles.bundle import Bundle
from penchant.engines.base import Engine, Scored
from penchant.engines.cuda.batching import Batcher
from penchant.engines.cuda.buckets import Bucket
from penchant.engines.graphs import Graph
from penchant.engines.onnx import OnnxEngine, State, Values
from penchant.errors import UserError

TOLERANCE = 1e-4  # of a logit, which is 2.5e-5 of a score at most
DISTINCT = 7  # candidates, repeated to fill a shape, so that the CPU scores few. It divides no block's size


class Job(NamedTuple):
    """One call of `score`."""

    values: Values  # the encoder's
    steps: int
    candidates: np.ndarray  # [C, D]
    explain: bool

    @property
    def size(self) -> int:
        return len(self.candidates)


class Launcher(Protocol):
    """Owns an engine's memory on the device. One thread calls it at a time."""

    shapes: list[Bucket]  # to check at load
    any_thread: bool  # may launch, and not only the device's own

    def fits(self, jobs: list[Job]) -> bool: ...

    def launch(self, jobs: list[Job]) -> Sequence[Scored]: ...


class GpuEngine(Engine):
    """The encoder is one user's serial work. On the CPU it also overlaps with other users' launches."""

    device = "cuda"

    def __init__(self, bundle: Bundle, launcher: Launcher) -> None:
        self._bundle, self._on_cpu, self._shapes = bundle, OnnxEngine(bundle), launcher.shapes
        self.batcher = Batcher(launcher.launch, launcher.fits, launcher.any_thread)

    def encode(self, history: np.ndarray, profile: np.ndarray) -> State:
        return self._on_cpu.encode(history, profile)

    def score(self, state: State, candidates: np.ndarray, explain: bool) -> Scored:
        return self.batcher(Job(state.values, state.steps, candidates, explain))

    def check_shapes(self) -> None:
        """Fill each shape with users of several lengths, and compare with the CPU."""
        bundle, cpu = self._bundle, self._on_cpu
        histories = bundle.table("history")
        items = bundle.table("candidate") if bundle.has("candidate.npy") else histories
        profile = np.zeros(Graph(bundle.graph("encode")).shapes.get("profile", [0])[-1], np.float32)
        random = np.random.default_rng(0)
        for shape in self._shapes:
            users = [random.choice(histories, shape.T // part) for part in (1, 2, 3)[: shape.B]]
            candidates, places = random.choice(items, DISTINCT), np.arange(shape.C) % DISTINCT
            expected = [
                cpu.score(cpu.encode(history, profile), candidates, False).logits[places] for history in users
            ]
            states = [self.encode(history, profile) for history in users]
            jobs = [Job(state.values, state.steps, candidates[places], False) for state in states]
            for user, scored in enumerate(self.batcher.together((jobs * shape.B)[: shape.B])):
                wanted = expected[user % len(expected)]
                error = np.abs(scored.logits - wanted).max() / max(1, np.abs(wanted).max())
                if not error <= TOLERANCE:
                    raise UserError(
                        f"the {self.name} engine on {self.device} misses the CPU's logits by {error:.1e} at "
                        f"{shape}. Try another --engine, or --device cpu"
                    )
