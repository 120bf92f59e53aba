"""Compile every kernel that serving these bundles needs. `penchant compile` runs this for each kind of CPU.

No kernel is run, since the target may be a better CPU than this one.
"""

import sys
from importlib import import_module
from pathlib import Path

import numpy as np

from penchant.bundles.bundle import Bundle
from penchant.engines import cpu_kernel, fused
from penchant.engines.weights import AttentionWeights, EvolutionWeights, Layer
from penchant.system.compiling import PACKAGES


def precompile(bundles: list[str]) -> None:
    # A kernel compiles as its module is imported or, if it depends on a model's shape, as its engine is made.
    for file in sorted(PACKAGES.glob("penchant/**/*.py")):
        if b"compile_kernel" in file.read_bytes():
            import_module(".".join(file.relative_to(PACKAGES).with_suffix("").parts))
    for bundle in (Bundle(Path(path)) for path in bundles):
        if bundle.manifest.kernel:
            fused.FusedEngine(bundle)
        if not fused.why_not_fast(bundle):
            fused.FastEngine(bundle)
    # The usual stages that these bundles may lack. Only the weights' types matter, and that the GRU is wide.
    layer, gates = Layer.without_bias(np.ones((1, 1), np.float32)), np.ones((3 * 128, 128), np.float32)
    cpu_kernel.ScanKernel()
    cpu_kernel.DenseKernel(layer)
    cpu_kernel.AttentionKernel(AttentionWeights(True, layer.weight, layer.weight, 0, (layer, layer)))
    cpu_kernel.EvolutionKernel(EvolutionWeights("augru", gates[:, 0], gates, gates[:, 0]))


if __name__ == "__main__":
    precompile(sys.argv[1:])
