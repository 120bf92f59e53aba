"""How many cores this process may really use."""

import os
from pathlib import Path

QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # cgroup v2, v1


def available_cpus(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Thread pools default to the host's cores, which a container's quota would throttle."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in QUOTA_FILES:
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                return max(1, min(cores, int(quota) // int(period)))
    return cores
