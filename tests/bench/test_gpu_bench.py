"""The GPU benchmark and the check of a new card, as far as a CPU can take them."""

import re
import subprocess
import sys

import psutil
import pytest

from penchant.engines.cuda.driver import why_no_gpu
from penchant_bench.gpu import serving, tables, training
from penchant_bench.gpu.check import Step, run_steps
from support.conformance import wait_until


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_every_table_is_filled(device):
    if device == "cuda" and (cause := why_no_gpu()):
        pytest.skip(f"needs a GPU, and {cause}")
    latency, throughput, memory, sweep = (table.rows for table in tables.measure(tables.TINY, device))
    assert latency[0]["contender"] == throughput[0]["engine"] == memory[0]["engine"] == "fused"
    assert all(row["ms"] > 0 for row in latency)
    assert all(row["requests/s"] > 0 for row in throughput)
    assert [(row["model"], row["candidates"]) for row in sweep] == [
        (model, count) for model in tables.SERIAL_AND_PARALLEL for count in (2, 7)
    ]
    assert {row["model"] for row in sweep if "fused" in row} == {"DIEN", "DIEN, scan", "DIN"}


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_model_that_was_trained_on_impressions_is_served(device, tmp_path, capsys, monkeypatch):
    if device == "cuda" and (cause := why_no_gpu()):
        pytest.skip(f"needs a GPU, and {cause}")
    monkeypatch.setattr(training, "SIMULATED_PAGES", 2000)
    training.main(out=tmp_path, device=device)
    serving.main(tmp_path / "on-device", tmp_path / "simulated.csv", 2, 0.05, device)
    assert re.findall(r"workers? +(\w+)", capsys.readouterr().out) == [device] * 2


def test_a_speedup_is_the_peers_time_over_ones_own():
    fused, *_ = tables.with_speedups({"fused": 0.5, tables.CAPTURED: 2.0, tables.EAGER: 20.0})
    assert fused == {"contender": "fused", "ms": 0.5, f"x {tables.CAPTURED}": 4, f"x {tables.EAGER}": 40}


def test_the_check_goes_on_past_a_crash_and_a_hang(tmp_path):
    hang = "import os, time; worker = os.fork(); worker and print(worker); time.sleep(200)"
    steps = [
        Step("first", ["-c", "print(6 * 7); raise SystemExit(3)"], 60),
        Step("second", ["-c", hang], 2),
        Step("third", ["-c", "print(7 * 8)"], 60),
    ]
    assert not run_steps(steps, tmp_path / "report.txt")
    lines = [" ".join(line.split()) for line in (tmp_path / "report.txt").read_text().splitlines()]
    results = [line.rpartition(" ")[0] for line in lines[-4:-1]]
    assert results == ["first failed with exit code 3", "second ran out of time", "third passed"]
    first, worker, third = (int(line) for line in lines if line.isdigit())
    assert (first, third) == (42, 56)
    wait_until(
        lambda: all(p.pid != worker or p.info["status"] == "zombie" for p in psutil.process_iter(["status"]))
    )
    assert run_steps(steps[2:], tmp_path / "report.txt")


@pytest.mark.slow
@pytest.mark.skipif(not why_no_gpu(), reason="is for machines without a GPU")
@pytest.mark.parametrize("module", ["gpu", "gpu.training", "gpu.check"])
def test_it_needs_no_web_package_and_refuses_without_a_gpu(module):
    script = (
        "import runpy, sys;"
        "sys.modules.update(dict.fromkeys(['fastapi', 'uvicorn', 'redis', 'httpx', 'locust']));"
        f"runpy.run_module('penchant_bench.{module}', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert "NVIDIA driver" in done.stderr
