"""`penchant train`, `export` and `evaluate`, each as a whole command on one core."""

from pathlib import Path

from penchant.simulation import Shop, write
from penchant_bench.lab import Lab
from penchant_bench.processes import PENCHANT, run_to_end
from penchant_train.report import Row, Section, Table

EVENTS_A_USER = 25


def run(lab: Lab) -> Section:
    folder = lab.new_folder()
    events = lab.size(50_000, quick=2000)
    log = lab.own_events or _simulated(folder, events)
    models, rows = folder / "models", list[Row]()
    for kind in lab.size(("dien", "rtcn"), quick=("rtcn",)):
        brief = lab.size([], quick=["--epochs", "1"])
        commands: dict[str, list[object]] = {
            "train": ["--events", log, "--model", kind, "--out", models, "--device", "cpu", *brief],
            "export": [models / kind / "checkpoints" / "1.pt", "--out", models],
            "evaluate": [models / kind, "--events", log],
        }
        for command, arguments in commands.items():
            with lab.as_client():
                seconds, megabytes = run_to_end([*PENCHANT, command, *arguments], lab.timed_core)
            rows.append({"kind": kind, "command": command, "seconds": seconds, "peak MB": megabytes})
    data = log.name if lab.own_events else f"{events:,} simulated events"
    note = "Default recipes. Times include starting the command, and for the first two importing torch."
    return Section("Training", [Table(f"From a log to a model: {data}, on one core", rows, note)])


def _simulated(folder: Path, events: int) -> Path:
    return write(
        folder / "events.csv", Shop(users=events // EVENTS_A_USER, items=events // 25).events(events)
    )
