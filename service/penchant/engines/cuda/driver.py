"""Questions for the NVIDIA driver itself. Asking takes no CUDA package, so a CPU-only start loads none."""

import ctypes
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager

from penchant.errors import DeviceFault

LIBRARY = "libcuda.so.1"
NO_CONTEXT = 201  # CUDA_ERROR_INVALID_CONTEXT: this thread has not used the GPU yet
# What the driver, the CUDA runtime, cuBLAS and cuDNN, and ONNX Runtime's arena each call it.
OUT_OF_MEMORY = re.compile("CUDA_ERROR_OUT_OF_MEMORY|out of memory|ALLOC_FAILED|Failed to allocate memory")


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(LIBRARY)
    except OSError:
        return None


def why_no_gpu() -> str | None:
    """The cause and the remedy, or None where there is a GPU."""
    if (driver := library()) is None:
        return (
            f"there is no NVIDIA driver ({LIBRARY} cannot be loaded). "
            "Install one, or give the container a GPU"
        )
    if code := driver.cuInit(0):
        return (
            f"the NVIDIA driver offers no GPU (CUDA error {code}). "
            "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        )
    return None


@contextmanager
def as_device_faults() -> Iterator[None]:
    """Each library has its own exceptions, and none says whether the context has survived. So ask."""
    try:
        yield
    except Exception as error:
        # An error that spoils the context, such as an illegal address, comes back from every later call.
        driver = library()
        lost = driver is not None and driver.cuCtxSynchronize() not in (0, NO_CONTEXT)
        raise DeviceFault(f"the GPU failed: {error}", fatal=lost) from error
