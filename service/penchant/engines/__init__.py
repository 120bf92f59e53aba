"""The engines that run a bundle, and the choice among them."""

import logging
from collections.abc import Callable
from importlib import import_module

from penchant.bundle import Bundle, Manifest
from penchant.engines.base import Engine
from penchant.engines.cuda.driver import why_no_gpu
from penchant.errors import BundleError, UserError

log = logging.getLogger(__name__)

Choice = tuple[str, str]  # the device and the engine's name
Check = Callable[[Engine], None]

# Best first, and imported only when tried.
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


def start_engine(bundle: Bundle, engine: str, device: str, check: Check) -> Engine:
    """The best engine of those asked for that starts and passes `check`."""
    *preferred, last = _choices(bundle.manifest, engine, device)
    for choice in preferred:
        try:
            return _start(choice, bundle, check)
        except UserError as error:
            log.warning("passed over the %s engine on %s: %s", choice[1], choice[0], error)
    try:
        return _start(last, bundle, check)
    except BundleError as error:
        if last[0] == "cpu":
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
        (on, name)
        for on, name in ENGINES
        if device in ("auto", on) and engine in ("auto", name) and name in names
    ]
    if not choices:
        raise UserError(f"there is no engine {engine!r} on device {device!r}: see `penchant serve --help`")
    if device == "cuda" and (cause := why_no_gpu()):
        raise UserError(f"--device cuda cannot start, because {cause}, or use --device cpu")
    if device == "auto" and (cause := _why_not_on_gpu(manifest)):
        log.info("passed over the engines on cuda, because %s", cause)
        return [choice for choice in choices if choice[0] == "cpu"]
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
    except UserError:
        raise
    except Exception as error:  # a missing or mismatched part of CUDA shows as an error of any type
        if choice[0] == "cpu":
            raise
        cause = " ".join(str(error).split())
        raise UserError(f"the {choice[1]} engine cannot start on the GPU: {cause}. {GPU_REMEDY}") from error
    return engine
