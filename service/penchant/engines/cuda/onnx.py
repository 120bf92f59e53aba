"""ONNX Runtime's CUDA provider, for every kind of model. The same code runs on its CPU provider in tests."""

import contextlib
import io
from collections.abc import Sequence
from functools import partial

import numpy as np

from penchant.bundles.bundle import Bundle
from penchant.engines.base import Scored
from penchant.engines.cuda.base import GpuEngine, Job
from penchant.engines.cuda.batching import on_device_thread
from penchant.engines.cuda.buckets import CANDIDATES, Bucket, Buckets
from penchant.engines.cuda.compose import INPUT, Composition
from penchant.engines.cuda.driver import as_device_faults
from penchant.engines.graphs import ort, session_options
from penchant.errors import UserError

CUDA = "CUDAExecutionProvider"
CUDA_OPTIONS = {
    "use_tf32": "0",  # its 10-bit products would miss the 1e-5 that scores are held to
    "arena_extend_strategy": "kSameAsRequested",
    "enable_cuda_graph": "1",
}
WARM_UP_RUNS = 3  # ONNX Runtime allocates in its first runs of a shape, and captures the one after
LONGEST_UNROLLED = 1024  # steps of an evolution. The time to load grows with the graph


def why_no_provider() -> str | None:
    return None if CUDA in ort.get_available_providers() else "this ONNX Runtime was built without CUDA"


class BucketedEngine(GpuEngine):
    name = "onnx"

    def __init__(self, bundle: Bundle, device: str = "cuda", candidates: Sequence[int] = CANDIDATES) -> None:
        if device == "cuda" and (cause := why_no_provider()):
            raise RuntimeError(cause)
        manifest, self.device = bundle.manifest, device
        longest = manifest.history.length if manifest.cost.per_pair else 0
        if longest > LONGEST_UNROLLED and any(
            stage.type in ("recurrence", "scan") for stage in manifest.stages
        ):
            raise UserError(
                f"the onnx engine on a GPU unrolls up to {LONGEST_UNROLLED} steps, not {longest}. "
                "Use --engine fused"
            )
        self._buckets = Buckets(longest, candidates)
        super().__init__(bundle, _GraphLauncher(bundle, device, self._buckets))

    def tile(self, steps: int) -> int:
        return self._buckets.most_candidates(steps)


class _GraphLauncher:
    """A session for each length, bound and warmed up at each of that length's shapes."""

    any_thread = False  # ONNX Runtime keeps CUDA graphs by thread

    def __init__(self, bundle: Bundle, device: str, buckets: Buckets) -> None:
        self.shapes, self._buckets = buckets.shapes, buckets
        self._graphs: dict[Bucket | None, BoundGraph] = {}
        for steps in buckets.lengths:
            composition = Composition(bundle, steps)
            session = on_device_thread(partial(_open_session, composition.model.SerializeToString(), device))
            # Largest first, so that the rest fit the memory that it leaves. Other models run between shapes.
            for shape in sorted((at for at in self.shapes if steps == at.T), key=lambda at: -at.B * at.C):
                bind = partial(BoundGraph, session, composition, shape, device, len(self._graphs) + 1)
                self._graphs[shape] = on_device_thread(bind)

    def fits(self, jobs: list[Job]) -> bool:
        return self._shape_for(jobs) is not None

    def launch(self, jobs: list[Job]) -> list[Scored]:
        with as_device_faults():
            return self._graphs[self._shape_for(jobs)].score(jobs)

    def _shape_for(self, jobs: list[Job]) -> Bucket | None:
        return self._buckets.holding(len(jobs), max(job.steps for job in jobs), max(job.size for job in jobs))


class BoundGraph:
    """Buffers at fixed addresses, as a CUDA graph needs. `number` is unique within the session."""

    def __init__(
        self, session: ort.InferenceSession, composition: Composition, shape: Bucket, device: str, number: int
    ) -> None:
        self._session, self._binding, self._options = session, session.io_binding(), ort.RunOptions()
        self._options.add_run_config_entry("gpu_graph_id", str(number))
        self._starts = composition.starts
        shapes = {
            INPUT: (shape.B, composition.starts["candidates"] + shape.C * composition.width),
            "logits": (shape.B, shape.C),
            "attention": (shape.B, composition.steps, shape.C),
        }
        self._buffers = {
            node.name: ort.OrtValue.ortvalue_from_numpy(np.zeros(shapes[node.name], np.float32), device, 0)
            for node in (*session.get_inputs(), *session.get_outputs())
        }
        self._binding.bind_ortvalue_input(INPUT, self._buffers[INPUT])
        for node in session.get_outputs():
            self._binding.bind_ortvalue_output(node.name, self._buffers[node.name])
        for _ in range(WARM_UP_RUNS):
            self.run()

    def score(self, jobs: list[Job]) -> list[Scored]:
        packed = np.zeros(self._buffers[INPUT].shape(), np.float32)
        for row, job in zip(packed, jobs, strict=False):
            values = job.values | {"candidates": job.candidates}
            for name, start in self._starts.items():
                row[start : start + values[name].size] = values[name].ravel()
        self._buffers[INPUT].update_inplace(packed)
        self.run()
        explain = "attention" in self._buffers and any(job.explain for job in jobs)
        logits, attention = self._read("logits"), self._read("attention") if explain else None
        return [
            Scored(
                logits[at, : job.size],
                None if attention is None else attention[at, : job.steps, : job.size].T,
            )
            for at, job in enumerate(jobs)
        ]

    def run(self) -> None:
        self._binding.synchronize_inputs()  # the copy goes on another stream than the session's
        self._session.run_with_iobinding(self._binding, self._options)

    def _read(self, name: str) -> np.ndarray:
        """A copy, because on the CPU `numpy` is a view of what the next launch overwrites."""
        return np.array(self._buffers[name].numpy())


def _open_session(graph: bytes, device: str) -> ort.InferenceSession:
    if device == "cpu":
        return ort.InferenceSession(graph, session_options(), providers=["CPUExecutionProvider"])
    with contextlib.redirect_stdout(io.StringIO()) as complaints:  # standard output is for results
        ort.preload_dlls()
    providers = [(CUDA, CUDA_OPTIONS)]
    session = ort.InferenceSession(graph, session_options(), providers=providers, enable_fallback=False)
    if CUDA not in session.get_providers():  # it has gone over to the CPU, even with fallback off
        first_complaint = complaints.getvalue().splitlines()[:1]
        raise RuntimeError(". ".join(["ONNX Runtime's CUDA provider did not load", *first_complaint]))
    return session
