"""What this process may use of the machine, a container's limits included."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
MEMINFO = Path("/proc/meminfo")


def usable_cpus() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(min(allowed or 1, _cpu_quota(CGROUP)))


@cache
def _cpu_quota(cgroup: Path) -> float:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such controller, or "max"
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            if quota > 0:
                return math.ceil(quota / period)
    return math.inf


def usable_memory() -> float:
    """The bytes that it holds and could still get, swap included; infinite if that is unknown."""
    limits = [math.inf]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int((CGROUP / file).read_text()))
    with suppress(OSError, ValueError, KeyError):
        lines = (MEMINFO.read_text() + Path("/proc/self/status").read_text()).splitlines()
        fields = {words[0]: words[1] for words in map(str.split, lines) if len(words) > 1}
        limits.append(1024 * sum(int(fields[f]) for f in ("MemAvailable:", "SwapFree:", "VmRSS:")))
    return min(limits)
