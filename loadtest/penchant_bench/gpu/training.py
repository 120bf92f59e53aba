"""`python -m penchant_bench.gpu.training` trains the same model on the GPU and on the CPU."""

import sys
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any, Literal

from penchant.reports.report import Row, Table
from penchant.simulation import Shop, write
from penchant_bench.command import require, run
from penchant_train.data.loading import Sources
from penchant_train.training.pipeline import train

SIMULATED_PAGES = 15_000
AUC_TOLERANCE = 0.02  # the devices draw different dropout masks, so they differ as two seeds do


def main(
    events: Path | None = None,
    items: Path | None = None,
    model: str = "dien",
    epochs: int | None = None,
    out: Path | None = None,
    device: Literal["cuda", "cpu"] = "cuda",
) -> None:
    """Train on your log, or on simulated impressions. Exits 1 if the GPU's model validates worse.

    --out keeps the models, as `on-device` and `on-cpu`, and a simulated log as `simulated.csv`.
    """
    require(device)
    rows: list[Row] = []
    with tempfile.TemporaryDirectory(prefix="penchant-gpu-") as folder:
        out, choices = out or Path(folder), {"epochs": epochs} if epochs else dict[str, Any]()
        out.mkdir(parents=True, exist_ok=True)
        log = events or write(out / "simulated.csv", Shop(items=1000).pages(SIMULATED_PAGES))
        for name, on in {"on-device": device, "on-cpu": "cpu"}.items():
            started = perf_counter()
            made = train(Sources(log, items), model, out, name, on, force=True, **choices)
            seconds = perf_counter() - started
            rows.append({"device": on, "seconds": seconds, "validation AUC": made["validation"]["auc"]})
    title = f"Training {model} on {log.name}, from file to bundle"
    print(Table(title, rows, digits=4).text())
    if not rows[0]["validation AUC"] >= rows[1]["validation AUC"] - AUC_TOLERANCE:
        sys.exit(f"error: the GPU's model falls more than {AUC_TOLERANCE} short of the CPU's")


if __name__ == "__main__":
    run(main)
