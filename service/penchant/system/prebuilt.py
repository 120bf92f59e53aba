"""Kernels that were compiled ahead, into the folder that PENCHANT_KERNELS names.

A build for one model of CPU fits no other, so these are built for the few instruction sets that matter.
"""

import os
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core.caching import InTreeCacheLocator

FOLDER = "PENCHANT_KERNELS"
BUILDING = "PENCHANT_BUILDING_KERNELS"

_AVX2 = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"
TARGETS = [  # the best first, as Numba's own settings
    {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    for name, features in (
        ("x86-64-v4", f"{_AVX512},+avx512vnni"),
        ("x86-64-v4", _AVX512),
        ("x86-64-v3", f"{_AVX2},+avxvnni"),
        ("x86-64-v3", _AVX2),
    )
]


def use_prebuilt_kernels() -> None:
    """Call it before anything is compiled. A kernel that the folder lacks goes to the usual cache."""
    if not os.environ.get(FOLDER):
        return
    if "NUMBA_CPU_NAME" not in os.environ:
        offered = set(binding.get_host_cpu_features().flatten().split(","))
        fitting = (each for each in TARGETS if offered >= set(each["NUMBA_CPU_FEATURES"].split(",")))
        os.environ.update(next(fitting, {}))
    usual = "UserProvidedCacheLocator,InTreeCacheLocator,UserWideCacheLocator"
    os.environ["NUMBA_CACHE_LOCATOR_CLASSES"] = f"{__name__}.PrebuiltLocator,{usual}"
    numba.config.reload_config()


class PrebuiltLocator(InTreeCacheLocator):
    """Numba's own locators refuse a folder that they cannot write to."""

    def __init__(self, function: Any, file: str) -> None:
        super().__init__(function, file)
        self._index = f"*.{function.__qualname__}-*.nbi"

    def get_cache_path(self) -> str:
        return os.environ[FOLDER]

    def ensure_cache_path(self) -> None:
        if BUILDING not in os.environ and not any(Path(self.get_cache_path()).glob(self._index)):
            raise FileNotFoundError(self._index)
