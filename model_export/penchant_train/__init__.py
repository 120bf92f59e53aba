"""Training, evaluating, exporting and importing models: all of Penchant that needs torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from penchant_train.importers.deepctr import import_model

__all__ = ["import_model"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line starts without torch.
    if name == "import_model":
        return import_module("penchant_train.importers.deepctr").import_model
    raise AttributeError(f"module 'penchant_train' has no attribute {name!r}")
