"""`python -m penchant_bench.gpu.training` trains the same model on the GPU and on the CPU."""

import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Literal

from penchant.reports.report import Row, Table
from penchant.simulation import Shop, write
from penchant_bench.command import require, run
from penchant_train.data.dataset import Sources
from penchant_train.training.pipeline import train

SIMULATED_EVENTS = 30_000
AUC_TOLERANCE = 0.02  # the devices draw different dropout masks, so they differ as two seeds do


def main(
    events: Path | None = None,
    items: Path | None = None,
    model: str = "dien",
    epochs: int = 2,
    device: Literal["cuda", "cpu"] = "cuda",
) -> None:
    """Train on your log, or on a small simulated one. Exits 1 if the GPU's model validates worse."""
    require(device)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory(prefix="penchant-gpu-") as folder:
        log = events or write(Path(folder, "simulated.csv"), Shop().events(SIMULATED_EVENTS))
        for turn, on in enumerate((device, "cpu")):
            started = perf_counter()
            made = train(Sources(log, items), model, Path(folder), f"run{turn}", on, epochs=epochs)
            seconds = perf_counter() - started
            rows.append({"device": on, "seconds": seconds, "validation AUC": made["validation"]["auc"]})
    title = f"Training {model} on {log.name} for {epochs} epochs, from file to bundle"
    print(Table(title, rows, digits=4).text())
    if not rows[0]["validation AUC"] >= rows[1]["validation AUC"] - AUC_TOLERANCE:
        sys.exit(f"error: the GPU's model falls more than {AUC_TOLERANCE} short of the CPU's")


if __name__ == "__main__":
    run(main)
