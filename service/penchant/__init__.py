"""Online click-through-rate scoring with sequence models.

Axis legend, used throughout: B users, C candidates, T history steps, D item width, H state width.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from penchant.client import Client
    from penchant.http.app import create_app
    from penchant.scoring.model import Model

__all__ = ["Client", "Model", "create_app"]
_MODULES = {"Client": "client", "Model": "scoring.model", "create_app": "http.app"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line starts without NumPy or ONNX Runtime.
    if name in __all__:
        return getattr(import_module(f"penchant.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'penchant' has no attribute {name!r}")
