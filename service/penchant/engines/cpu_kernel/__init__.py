"""DIEN's stages, fused and vectorised for the CPU that runs them. See docs/kernel.md."""

from penchant.engines.cpu_kernel.attention import Attention
from penchant.engines.cpu_kernel.compiler import INTEGER_PRODUCTS
from penchant.engines.cpu_kernel.dense import Projection
from penchant.engines.cpu_kernel.encoder import Encoder
from penchant.engines.cpu_kernel.evolution import Evolution
from penchant.engines.cpu_kernel.head import Head
from penchant.engines.cpu_kernel.scan import Scan

__all__ = ["INTEGER_PRODUCTS", "Attention", "Encoder", "Evolution", "Head", "Projection", "Scan"]
