"""DIEN's hot loop, fused and vectorised for the CPU that runs it. See docs/kernel.md."""

from penchant.engines.cpu_kernel.attention import Attention
from penchant.engines.cpu_kernel.evolution import Evolution
from penchant.engines.cpu_kernel.scan import Scan

__all__ = ["Attention", "Evolution", "Scan"]
