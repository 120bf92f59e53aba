"""`penchant`, with an engine that files in the working folder can hold up or break.

While `hold` exists, calls of 500 candidates or more wait. `fault` makes calls fail, fatally if it says so.
Each such call is noted in `calls`. With RIGGED_DEVICE=cuda the engine claims to be on a GPU.
"""

import os
import sys
import threading
import time
from pathlib import Path

RIGGED = (sys.executable, __file__, "serve")


def main():
    from penchant import cli
    from penchant.engines.onnx import OnnxEngine
    from penchant.errors import DeviceFault

    real_score = OnnxEngine.score

    def score(engine, state, candidates, explain):
        engine.device = os.environ.get("RIGGED_DEVICE", "cpu")
        if Path("fault").exists():
            raise DeviceFault("the GPU failed", fatal=Path("fault").read_text() == "fatal")
        with Path("calls").open("a") as calls:
            print(len(candidates), threading.current_thread().name, file=calls)
        while len(candidates) >= 500 and Path("hold").exists():
            time.sleep(0.01)
        return real_score(engine, state, candidates, explain)

    OnnxEngine.score = score
    OnnxEngine.tile = lambda engine, steps: 10_000
    cli.main()


if __name__ == "__main__":
    del sys.path[0]  # this folder, whose modules would hide libraries of the same names
    main()
