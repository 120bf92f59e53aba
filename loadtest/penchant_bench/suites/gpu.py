"""The GPU engines beside PyTorch on the same card, for `--device cuda`."""

from penchant.reports.report import Section
from penchant.reports.timing import pinned
from penchant_bench.fixtures import Fixtures
from penchant_bench.gpu.tables import TINY, Sizes, measure


def run(fixtures: Fixtures) -> Section:
    sizes = fixtures.size(Sizes(fixtures.seconds(Sizes().seconds)), TINY)
    with pinned(fixtures.cores):  # one core could not keep a GPU busy
        tables = list(measure(sizes))
    from numba import cuda

    return Section("On the GPU", tables, f"The card: {cuda.get_current_device().name}.")
