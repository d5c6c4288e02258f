"""All that differs between Linux, macOS and Windows, but for paging in `support.mappings`."""

import ctypes
import math
import mmap
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple, NoReturn

import psutil

CGROUPS = Path("/sys/fs/cgroup")
PROCESS = Path("/proc/self")
MOVING_SECONDS = 600  # for which a file may be closed, and yet about to be moved


# What the process may use, a container's limits included


def usable_cpus() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(min(allowed or 1, _cpu_quota(CGROUPS)))


@cache
def _cpu_quota(root: Path) -> float:
    """The fewest CPUs that any of the process's cgroups allows, or infinity."""
    quotas = [math.inf]
    for group in _cgroups(root, "cpu"):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas)


def usable_memory(held: float = math.inf) -> float:
    """The bytes that the process could still get, swap included, and up to `held` of its own."""
    resident = resident_bytes()
    on_machine = psutil.virtual_memory().available + _free_swap()
    return min(resident, held) + min(on_machine, _free_in_cgroups(resident))


def free_memory() -> float:
    """The bytes that new processes could get without swapping."""
    return max(min(psutil.virtual_memory().available, _free_in_cgroups(resident_bytes())), 0)


def _free_in_cgroups(resident: int) -> float:
    """The fewest bytes that any of the process's cgroups has left: negative above a limit."""
    free = math.inf
    for group in _cgroups(CGROUPS, "memory"):
        # Above `memory.high` a group is not killed, but it is throttled almost to a halt.
        if limits := _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"):
            free = min(free, min(limits) - max(_held_by(group), resident))
    return free


def _held_by(group: Path) -> int:
    """The bytes that a group uses, less the cached files that the kernel can drop."""
    used = max(_numbers(group, "memory.current", "memory.usage_in_bytes"), default=0)
    with suppress(OSError):
        counts = dict(re.findall(r"(\w+) (\d+)", (group / "memory.stat").read_text()))
        for field in "active_file", "inactive_file":  # in version 1, `total_` includes subgroups
            used -= int(counts.get(f"total_{field}", counts.get(field, 0)))
    return used


def _numbers(group: Path, *files: str) -> list[int]:
    """Reads an integer from each of a cgroup's files that holds one."""
    numbers = []
    for file in files:
        with suppress(OSError, ValueError):  # no such file, or "max"
            numbers.append(int((group / file).read_text()))
    return numbers


def _free_swap() -> int:
    if sys.platform == "darwin":  # which grows its swap as needed, so the machine's size stands in
        memory = psutil.virtual_memory()
        return memory.total - memory.available
    if sys.platform == "linux":  # psutil warns where a sandbox hides the counts of swapped pages
        return _kilobytes(PROCESS.parent / "meminfo", "SwapFree")
    with suppress(RuntimeError):  # Windows, with its performance counters off
        return psutil.swap_memory().free
    return 0


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's groups and of their parents, in either version of cgroups. A
    container may show its own group at the root."""
    yield from (root, root / controller)
    with suppress(OSError):
        for line in kernel_lines(PROCESS / "cgroup"):
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                mount = root / controller if controllers else root
                yield from (mount / each for each in (group, *group.parents))


# What it does use


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def most_resident_bytes() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # whose `ru_maxrss` starts from the parent's peak
        return _kilobytes(PROCESS / "status", "VmHWM")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _kilobytes(file: Path, field: str) -> int:
    """Reads a field in kB from a file of /proc, and returns it in bytes."""
    found = re.search(rf"{field}:\s*(\d+) kB", os.fsdecode(file.read_bytes()))
    return int(found[1]) * 1024 if found else 0


def kernel_lines(file: Path) -> list[str]:
    """The lines of a file in /proc. Names in it may hold any character but a newline."""
    return [line for line in os.fsdecode(file.read_bytes()).split("\n") if line]


def trim_heap() -> None:
    """Returns the C heap's free memory to the system."""
    with suppress(OSError, AttributeError, TypeError):  # only glibc keeps it, and has this
        ctypes.CDLL(None).malloc_trim(0)


def release_code(library: str) -> None:
    """Gives back the pages of a library's code and constants, where they are as its file has them.
    The system reads them again if they are needed."""
    # A mapping that is read-only, and that the loader did not write to before it made it so.
    clean = rf"^(\w+)-(\w+) r-.p .*/{re.escape(library)}.*\n(?:[A-Z].*\n)*?Anonymous: +0 kB"
    if sys.platform == "linux":
        with suppress(OSError):
            for span in re.findall(clean, "\n".join(kernel_lines(PROCESS / "smaps")), re.MULTILINE):
                start, stop = (int(address, 16) for address in span)
                pages = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
                ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)


# Processes and threads


def forks() -> bool:
    """Whether child processes can be forked. Windows cannot, and macOS's libraries forbid it."""
    return sys.platform == "linux"


def was_killed(status: int | None) -> bool:
    """Whether an exit status is that of SIGKILL, as when memory runs out.

    On Windows the allocation fails instead.
    """
    return sys.platform != "win32" and status == -signal.SIGKILL


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replaces this process with a command.

    On Windows it waits for a child instead, since `exec` there would return to the shell at once,
    and split arguments at their spaces.
    """
    if sys.platform != "win32":
        os.execve(command[0], list(command), environment)
    child = subprocess.Popen(command, env=environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the child gets it too
    sys.exit(child.wait())


class Waiting(NamedTuple):
    """The system's functions with which native code gives up its core."""

    yields: str
    sleeps: str
    nap: int  # the argument for a short sleep


def waiting_on(triple: str) -> Waiting:
    if "windows" in triple:
        return Waiting("SwitchToThread", "Sleep", nap=1)  # milliseconds
    return Waiting("sched_yield", "usleep", nap=50)  # microseconds


def c_function(name: str) -> int | None:
    """The address of a C function on Windows, and None elsewhere.

    A search of the whole process may find an old C library first there.
    """
    if sys.platform == "win32":
        for library in ("ucrtbase", "kernel32", "ntdll"):
            if function := getattr(ctypes.CDLL(library), name, None):
                return ctypes.cast(function, ctypes.c_void_p).value
    return None


# Files that a living process holds. Windows lets nobody remove or rename one that is open, so there
# being open is the hold, and it has to end first.


def user_number() -> int:
    return 0 if sys.platform == "win32" else os.getuid()


def open_held(path: Path) -> BinaryIO:
    """Opens a file for writing and locks it, waiting for any other holder. Creates it if needed."""
    flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_BINARY", 0)
    file = os.fdopen(os.open(path, flags, 0o666), "wb")
    with suppress(OSError):  # where there are no locks, nothing is removed as stale either
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
        else:
            _flock(file, "LOCK_EX")
    return file


def before_moving(file: BinaryIO) -> None:
    """Readies a held file to be renamed or removed."""
    if sys.platform == "win32":
        file.close()


def close_held(file: BinaryIO) -> None:
    """Unlocks and closes a file from `open_held`."""
    with suppress(OSError):  # a process forked meanwhile shares the lock
        _flock(file, "LOCK_UN")
    with suppress(OSError):  # after a failed write, closing would try it again
        file.close()


@contextmanager
def holding(path: Path) -> Iterator[None]:
    """Holds an existing file, under any of its names, unless another process already does."""
    with path.open("rb") as file:
        with suppress(OSError):
            _flock(file, "LOCK_EX", "LOCK_NB")
        before_moving(file)
        yield


def remove_unless_held(path: Path) -> None:
    """Removes a file, unless a living process holds it."""
    with suppress(OSError), path.open("rb") as file:
        if sys.platform == "win32" and time.time() - path.stat().st_mtime < MOVING_SECONDS:
            return
        _flock(file, "LOCK_SH", "LOCK_NB")
        before_moving(file)
        path.unlink()


def _flock(file: BinaryIO, *flags: str) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, sum(getattr(fcntl, flag) for flag in flags))
