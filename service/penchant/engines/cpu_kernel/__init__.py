"""DIEN's stages, fused and vectorised for the CPU that runs them. See docs/kernel.md."""

from penchant.engines.cpu_kernel.attention import AttentionKernel
from penchant.engines.cpu_kernel.compiler import INTEGER_PRODUCTS
from penchant.engines.cpu_kernel.dense import DenseKernel
from penchant.engines.cpu_kernel.encoder import EncoderKernel
from penchant.engines.cpu_kernel.evolution import EvolutionKernel
from penchant.engines.cpu_kernel.head import HeadKernel
from penchant.engines.cpu_kernel.scan import ScanKernel

__all__ = [
    "INTEGER_PRODUCTS",
    "AttentionKernel",
    "DenseKernel",
    "EncoderKernel",
    "EvolutionKernel",
    "HeadKernel",
    "ScanKernel",
]
