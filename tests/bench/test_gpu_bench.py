"""The GPU benchmark, as far as a CPU can take it."""

import json
import subprocess
import sys

import pytest

from penchant.engines.cuda.driver import why_no_gpu
from penchant_bench import gpu
from penchant_bench.workloads import Shape

TINY = {"reference": Shape(5, 8), "steps": [3], "candidates": [2, 7], "items": 50}


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_every_table_is_filled(device):
    if device == "cuda" and (cause := why_no_gpu()):
        pytest.skip(f"needs a GPU, and {cause}")
    latency, throughput, sweep, memory = json.loads(
        json.dumps(gpu.measure(0.1, device=device, **TINY))
    ).values()
    assert (
        [row["contender"] for row in latency][:2]
        == [row["engine"] for row in throughput]
        == ["fused", "onnx"]
    )
    assert {(row["model"], row["candidates"]) for row in sweep} == {
        (m, c) for m in gpu.CORNERS for c in (2, 7)
    }
    assert all(row["ms"] > 0 for row in latency + sweep)
    assert [(row["engine"], row["candidates"]) for row in memory] == [
        (engine, count) for engine in ("fused", "onnx") for count in (2, 7)
    ]
    if device == "cpu":
        assert latency[2] == {"contender": gpu.EAGER, "ms": latency[2]["ms"], f"x {gpu.EAGER}": 1}


@pytest.mark.slow
@pytest.mark.skipif(not why_no_gpu(), reason="is for machines without a GPU")
def test_it_needs_no_web_package_and_refuses_without_a_gpu():
    script = (
        "import runpy, sys;"
        "sys.modules.update(dict.fromkeys(['fastapi', 'uvicorn', 'redis', 'httpx', 'locust']));"
        "runpy.run_module('penchant_bench.gpu', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert "NVIDIA driver" in done.stderr
