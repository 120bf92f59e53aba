"""`python -m penchant_bench.gpu.check`, in a clone: all that is worth knowing about a new card."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from shutil import which
from time import perf_counter
from typing import Literal, NamedTuple

from penchant.errors import UserError
from penchant.reports.report import Row, Table, hardware
from penchant.system.cpus import available_cpus
from penchant_bench.command import require, run

SUITE = Path("tests/engines/test_conformance.py")


class Step(NamedTuple):
    name: str
    arguments: Sequence[str]  # Python's
    limit: float  # seconds


def main(out: Path = Path("gpu-report.txt"), device: Literal["cuda", "cpu"] = "cuda") -> None:
    """Run conformance, a training, servers and the benchmark in under 10 minutes. --device cpu rehearses."""
    require(device)
    if not SUITE.exists():
        raise UserError(f"there is no {SUITE} here. Run this in a clone of Penchant")
    tests = ["-m", "gpu"] if device == "cuda" else ["-m", "not slow", "-k", "simulator or cpu_provider"]
    tests += ["-q", "--tb=short", f"--numprocesses={min(available_cpus(), 16)}"]
    tests += ["--noconftest"]  # the other tests' fixtures need packages that this machine may lack
    with tempfile.TemporaryDirectory(prefix="penchant-gpu-") as folder:
        module, on = "penchant_bench.gpu", f"--device={device}"
        trained = [f"{folder}/on-device", f"{folder}/simulated.csv"]
        steps = [
            Step("conformance", ["-m", "pytest", str(SUITE), *tests], 160),
            Step("training", ["-m", f"{module}.training", f"--out={folder}", on], 100),
            Step("serving", ["-m", f"{module}.serving", *trained, "--seconds=3", on], 140),
            Step("benchmark", ["-m", module, on], 180),
        ]
        sys.exit(0 if run_steps(steps, out) else 1)


def run_steps(steps: Sequence[Step], out: Path) -> bool:
    """Each in a process of its own, so that a crash or a hang costs no other step. True if all pass."""
    rows: list[Row] = []
    try:
        report = out.open("w", encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror}. Choose another --out") from error

    def say(text: str) -> None:
        for file in (report, sys.stdout):
            print(text, end="\n\n", file=file, flush=True)

    with report:
        say("\n".join(f"{name}: {value}" for name, value in (hardware() | _card()).items()))
        for step in steps:
            say(f"$ python {shlex.join(step.arguments)}")
            started = perf_counter()
            result, output = _run_step(step)
            say(output.rstrip())
            rows.append({"step": step.name, "result": result, "seconds": perf_counter() - started})
        say(Table("Summary", rows).text())
    return all(row["result"] == "passed" for row in rows)


def _run_step(step: Step) -> tuple[str, str]:
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, "-u", *step.arguments]
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        try:
            code = process.wait(step.limit)
            result = f"failed with exit code {code}" if code else "passed"
        except subprocess.TimeoutExpired:
            result = "ran out of time"
            process.send_signal(signal.SIGINT)  # so that it ends its servers, which are in other sessions
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            with suppress(ProcessLookupError):  # its workers too, which would keep the card busy
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return result, output.read().decode(errors="replace")


def _card() -> dict[str, str]:
    found = {}
    if which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        found["GPU and driver"] = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    with suppress(PackageNotFoundError):
        found["numba-cuda"] = version("numba-cuda")
    return found


if __name__ == "__main__":
    run(main)
