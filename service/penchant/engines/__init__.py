"""The engines that run a bundle, and the choice among them."""

import logging
from collections.abc import Callable
from importlib import import_module

from penchant.bundle import Bundle
from penchant.engines.base import Engine
from penchant.errors import UserError

log = logging.getLogger(__name__)

# Best first, and imported only when tried.
ENGINES = {
    ("cpu", "fused"): "penchant.engines.fused:FusedEngine",
    ("cpu", "onnx"): "penchant.engines.onnx:OnnxEngine",
}


def start_engine(bundle: Bundle, engine: str, device: str, check: Callable[[Engine], None]) -> Engine:
    """The best engine of those asked for that starts and passes `check`."""
    choices = [
        (on, name)
        for on, name in ENGINES
        if device in ("auto", on) and engine in ("auto", name)
        if name == "onnx" or engine == "fused" or bundle.manifest.kernel
    ]
    if not choices:
        raise UserError(f"there is no engine {engine!r} on device {device!r}: see `penchant serve --help`")
    for choice in choices[:-1]:
        try:
            return _start(choice, bundle, check)
        except UserError as error:
            log.info("passed over the %s engine on %s: %s", choice[1], choice[0], error)
    return _start(choices[-1], bundle, check)


def _start(choice: tuple[str, str], bundle: Bundle, check: Callable[[Engine], None]) -> Engine:
    module, _, name = ENGINES[choice].partition(":")
    engine: Engine = getattr(import_module(module), name)(bundle)
    check(engine)
    return engine
