"""The engines that run a bundle, and the choice among them."""

import logging
from collections.abc import Callable
from importlib import import_module

from penchant.bundles.bundle import Bundle, Manifest
from penchant.engines.base import Engine
from penchant.engines.cuda.driver import OUT_OF_MEMORY, why_no_gpu
from penchant.engines.split import Rehearsal, split_by_speed
from penchant.errors import BundleError, DeviceFull, Unavailable, UserError

log = logging.getLogger(__name__)

Choice = tuple[str, str]  # the device and the engine's name
Check = Callable[[Engine], None]

# The faster first on each device, and imported only when tried.
ENGINES = {
    ("cuda", "fused"): "penchant.engines.cuda.fused:KernelEngine",
    ("cuda", "onnx"): "penchant.engines.cuda.onnx:BucketedEngine",
    ("cpu", "fused"): "penchant.engines.fused:FusedEngine",
    ("cpu", "onnx"): "penchant.engines.onnx:OnnxEngine",
}
GPU_REMEDY = (
    "The GPU engines need `pip install '.[gpu]'` in a clone, and a driver for CUDA 13. "
    "Otherwise try another --engine, or --device cpu"
)


def start_engine(
    bundle: Bundle, engine: str, device: str, check: Check, rehearse: Rehearsal, precision: str = "exact"
) -> Engine:
    """The best engine of those asked for that starts and passes `check`."""
    if precision not in ("exact", "fast"):
        raise UserError(f"the precision is exact or fast, not {precision!r}")
    fast = _start_fast(bundle, engine, device, check) if precision == "fast" else None
    if device != "auto":
        return fast or _start_on(device, bundle, engine, check)
    on_cpu = fast or _start_on("cpu", bundle, engine, check)
    if cause := _why_not_on_gpu(bundle.manifest):
        log.info("passed over the engines on cuda, because %s", cause)
        return on_cpu
    for choice in _choices(bundle.manifest, engine, "cuda"):
        try:
            return split_by_speed(on_cpu, _start(choice, bundle, check), bundle.manifest, rehearse)
        except (UserError, Unavailable) as error:
            log.warning("passed over the %s engine on cuda: %s", choice[1], error)
    return on_cpu


def _start_fast(bundle: Bundle, engine: str, device: str, check: Check) -> Engine | None:
    from penchant.engines.fused import FastEngine, why_not_fast  # Numba is slow to import

    cause = why_not_fast(bundle)
    if engine not in ("auto", "fused") or device not in ("auto", "cpu"):
        cause = "only the fused engine on the CPU has another"
    if not cause:
        try:
            check(fast := FastEngine(bundle))
            return fast
        except BundleError:
            cause = "the fast one misses a probe score"
    log.warning("this %s runs at the exact precision, because %s", bundle.manifest.kind, cause)
    return None


def _start_on(device: str, bundle: Bundle, engine: str, check: Check) -> Engine:
    *preferred, last = _choices(bundle.manifest, engine, device)
    if device == "cuda" and (cause := why_no_gpu()):
        raise UserError(f"--device cuda cannot start, because {cause}, or use --device cpu")
    for choice in preferred:
        try:
            return _start(choice, bundle, check)
        except UserError as error:
            log.warning("passed over the %s engine on %s: %s", choice[1], device, error)
    try:
        return _start(last, bundle, check)
    except BundleError as error:
        if device == "cpu":
            raise
        # Only a miss on the CPU too shows a bad version. A bad GPU must not send callers to an older one.
        _start(("cpu", "onnx"), bundle, check)
        raise UserError(f"--device cuda gives wrong scores, so use --device cpu: {error}") from error


def _choices(manifest: Manifest, engine: str, device: str) -> list[Choice]:
    if engine == "fused" and not manifest.kernel:
        log.info("this %s has no stage to fuse, so it runs on the onnx engine", manifest.kind)
        engine = "onnx"
    names = ("fused", "onnx") if manifest.kernel else ("onnx",)
    choices = [
        (on, name) for on, name in ENGINES if on == device and engine in ("auto", name) and name in names
    ]
    if not choices:
        raise UserError(f"there is no engine {engine!r} on device {device!r}: see `penchant serve --help`")
    return choices


def _why_not_on_gpu(manifest: Manifest) -> str | None:
    if not manifest.cost.per_pair:
        return "this model reads a history only once, which leaves too little work to pay for the copies"
    return why_no_gpu()


def _start(choice: Choice, bundle: Bundle, check: Check) -> Engine:
    module, _, name = ENGINES[choice].partition(":")
    try:
        engine: Engine = getattr(import_module(module), name)(bundle)
        check(engine)
        engine.check_shapes()
    except UserError:
        raise
    except Exception as error:  # a missing or mismatched part of CUDA shows as an error of any type
        if choice[0] == "cpu":
            raise
        cause = " ".join(str(error).split())
        if OUT_OF_MEMORY.search(cause):
            raise DeviceFull(f"the GPU is out of memory. Free some, or use --device cpu: {cause}") from error
        raise UserError(f"the {choice[1]} engine cannot start on the GPU: {cause}. {GPU_REMEDY}") from error
    return engine
