"""The GPU engines beside PyTorch on the same card, for `--device cuda`."""

from typing import Any

from penchant.reporting.report import Section, Table
from penchant.reporting.timing import pinned
from penchant_bench import gpu
from penchant_bench.fixtures import Fixtures


def run(fixtures: Fixtures) -> Section:
    small: dict[str, Any] = {"steps": [fixtures.small.steps], "candidates": [fixtures.small.candidates]}
    with pinned(fixtures.cores):  # one core could not keep a GPU busy
        tables = gpu.measure(
            fixtures.seconds(2),
            reference=fixtures.reference,
            items=len(fixtures.items),
            **fixtures.size({}, small),
        )
    from numba import cuda

    card = cuda.get_current_device().name
    return Section("On the GPU", [Table(title, rows) for title, rows in tables.items()], f"The card: {card}.")
