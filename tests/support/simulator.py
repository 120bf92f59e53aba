"""Runs the GPU kernel through the conformance checks in Numba's CUDA simulator.

The simulator is chosen when Numba is imported, so this module's functions run in a process of their own.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from penchant import Model
from penchant.bundles.bundle import Bundle
from penchant.engines.cuda.buckets import Bucket
from penchant.engines.cuda.plan import Blocks
from support import conformance

# Few threads, in sizes that divide no width, and a panel too small for a whole layer.
SMALL_BLOCKS = Blocks(pairs=2, lanes=3, group=2, panel=70)


def process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _simulate)


def _simulate():
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    sys.setswitchinterval(1e-5)  # the simulator polls its barriers, and holds the GIL while it does
    from numba.cuda.simulator.kernelapi import FakeCUDAShared

    FakeCUDAShared.array = _shared_array


def _shared_array(block, shape, dtype, alignment=None):
    """The simulator's own is not atomic, so two threads can each get a "shared" array to themselves.
    This one starts as NaN, so that a read before the first write shows in the scores."""
    caller = sys._getframe(1)
    place = caller.f_code.co_filename, caller.f_lineno
    return block._allocations.setdefault(place, np.full(shape, np.nan, str(dtype)))


def _kernel_model(path, blocks):
    from penchant.engines.cuda.fused import KernelEngine

    model = Model.load(path, engine="onnx", device="cpu", threads=1)
    model.engine = KernelEngine(Bundle(path), blocks)
    return model


def conform(subject, blocks):
    model = _kernel_model(subject.path, blocks)
    conformance.check_against_torch(model, subject.cases)
    conformance.check_independence(model, subject.cases[1])


def conform_in_one_launch(subject, blocks):
    conformance.check_one_launch(_kernel_model(subject.path, blocks), subject.cases)


def check_shapes(subject, blocks):
    engine = _kernel_model(subject.path, blocks).engine
    engine._shapes = [Bucket(4, 2, 3)]  # the real ones would take hours
    engine.check_shapes()
