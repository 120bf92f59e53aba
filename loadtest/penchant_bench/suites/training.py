"""`penchant train`, `export` and `evaluate`, each as a whole command on one core."""

from pathlib import Path

import numpy as np

from penchant.reports.report import Row, Section, Table
from penchant.simulation import Shop, write
from penchant_bench.fixtures import Fixtures
from penchant_bench.processes import PENCHANT, run_to_end
from penchant_train.data.dataset import Sources, load_dataset

EVENTS_A_USER = 25


def run(fixtures: Fixtures) -> Section:
    folder = fixtures.new_folder()
    events = fixtures.size(50_000, quick=2000)
    log = fixtures.own_events or _simulated(folder, events)
    newest = int(np.quantile(load_dataset(Sources(log)).timestamp, 0.9))  # only the time counts here
    models, rows = folder / "models", list[Row]()
    for kind in fixtures.size(("dien", "rtcn"), quick=("rtcn",)):
        brief = fixtures.size([], quick=["--epochs", "1"])
        commands: dict[str, list[object]] = {
            "train": ["--events", log, "--model", kind, "--out", models, "--device", "cpu", *brief],
            "export": [models / kind / "checkpoints" / "1.pt", "--out", models],
            "evaluate": [models / kind, "--events", log, "--test-from", newest],
        }
        for command, arguments in commands.items():
            with fixtures.as_client():
                seconds, megabytes = run_to_end([*PENCHANT, command, *arguments], fixtures.timed_core)
            rows.append({"kind": kind, "command": command, "seconds": seconds, "peak MB": megabytes})
    data = log.name if fixtures.own_events else f"{events:,} simulated events"
    note = "Default recipes. Times include starting the command, and for the first two importing torch."
    return Section("Training", [Table(f"From a log to a model: {data}, on one core", rows, note)])


def _simulated(folder: Path, events: int) -> Path:
    return write(
        folder / "events.csv", Shop(users=events // EVENTS_A_USER, items=events // 25).events(events)
    )
