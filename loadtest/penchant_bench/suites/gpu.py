"""The GPU engines beside PyTorch on the same card, for `--device cuda`."""

from typing import Any

from penchant_bench import gpu
from penchant_bench.lab import Lab
from penchant_train.report import Section, Table
from penchant_train.timing import pinned


def run(lab: Lab) -> Section:
    small: dict[str, Any] = {"steps": [lab.small.steps], "candidates": [lab.small.candidates]}
    with pinned(lab.cores):  # one core could not keep a GPU busy
        tables = gpu.measure(
            lab.seconds(2), reference=lab.reference, items=len(lab.items), **lab.size({}, small)
        )
    from numba import cuda

    card = cuda.get_current_device().name
    return Section("On the GPU", [Table(title, rows) for title, rows in tables.items()], f"The card: {card}.")
