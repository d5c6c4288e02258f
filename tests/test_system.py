"""What differs between systems. The other systems' ways are acted out on this one."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from refold import mx, system
from refold.mx.formats.files import together, writing
from refold.settings import current_options
from refold.support import mappings

MIB = 2**20
CONTAINERS = {
    "at the root": ("0::/", {"cpu.max": "50000 100000", "memory.max": MIB}),
    "on a parent": (
        "0::/user.slice/job/step",
        {
            "user.slice/cpu.max": "100000 100000",
            "user.slice/job/memory.max": MIB,
            "user.slice/job/step/cpu.max": "max 100000",
            "user.slice/job/step/memory.max": 8 * MIB,
        },
    ),
    "in version 1": (
        "5:memory:/slurm/job/step\n4:cpu,cpuacct:/slurm\n3:pids:/other",
        {
            "cpu/slurm/cpu.cfs_quota_us": 1000,
            "cpu/slurm/cpu.cfs_period_us": 1000,
            "memory/slurm/job/memory.limit_in_bytes": MIB,
            "memory/other/memory.limit_in_bytes": 1,
        },
    ),
}


@pytest.mark.parametrize("where", CONTAINERS)
def test_a_container_s_limits_count(where, monkeypatch, tmp_path):
    groups, files = CONTAINERS[where]
    for name, content in {"self/cgroup": groups, "meminfo": "", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    monkeypatch.setattr(system, "PROCESS", tmp_path / "self")
    monkeypatch.delenv("REFOLD_THREADS")
    assert (current_options().threads, system.usable_memory()) == (1, MIB)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 9 * MIB, "memory.current": 6 * MIB},
        {"memory.max": "max", "memory.high": 9 * MIB, "memory.current": 6 * MIB},
        {
            "memory.max": 9 * MIB,
            "memory.current": 8 * MIB,
            "memory.stat": f"anon {6 * MIB}\nactive_file {MIB}\ninactive_file {MIB}",
        },
        {
            "memory.limit_in_bytes": 9 * MIB,
            "memory.usage_in_bytes": 8 * MIB,
            "memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * MIB}",
        },
    ],
)
def test_what_a_container_holds_is_not_free_unless_it_is_cached_files(files, monkeypatch, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(system, "CGROUPS", tmp_path)
    monkeypatch.setattr(system, "resident_bytes", lambda: 2 * MIB)
    assert (system.free_memory(), system.usable_memory()) == (3 * MIB, 5 * MIB)


@pytest.mark.skipif(sys.platform != "linux", reason="paging needs /proc")
def test_only_a_newline_ends_a_line_of_the_maps(tmp_path):
    np.ones(2**16, "uint8").tofile(path := tmp_path / "a\u2028b\fc")
    mapped = np.memmap(path, mode="r")
    assert mappings.in_files([(mapped.ctypes.data, mapped.size)]) == [True]


def act_as(platform, monkeypatch):
    monkeypatch.setattr(system, "sys", SimpleNamespace(platform=platform, exit=sys.exit))
    monkeypatch.setattr(system, "CGROUPS", Path("nowhere"))


@pytest.mark.parametrize(("platform", "more"), [("darwin", 16), ("win32", 3 + 2)])
def test_free_memory_is_known_on_a_laptop(platform, more, monkeypatch):
    act_as(platform, monkeypatch)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=16, available=3))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=2))
    monkeypatch.setattr(system, "resident_bytes", lambda: 1)
    assert system.usable_memory() == 1 + more


def test_the_highest_resident_memory_is_no_less_than_the_present():
    assert 0 < system.resident_bytes() <= system.most_resident_bytes() + MIB


def test_nothing_needs_the_parts_of_python_that_windows_lacks(tmp_path):
    script = """
import os, signal, sys
sys.modules["fcntl"] = None
import psutil, subprocess
sys.modules["resource"] = None
for name in "getuid", "O_NOFOLLOW", "register_at_fork", "sched_getaffinity", "fork", "preadv":
    vars(os).pop(name, None)
vars(signal).pop("SIGKILL", None)
import refold.cli.commands, refold.cli.measure, refold.cli.run
from refold import mx
assert (mx.sym.var("x") * 2).bind(mx.cpu(), [mx.nd.ones(1)]).forward()[0].asscalar() == 2
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_on_windows_a_script_is_waited_for():
    script = """
import os, sys, types
from refold import system
system.sys = types.SimpleNamespace(platform="win32", exit=sys.exit)
system.become([sys.executable, "-c", "import sys; sys.exit(len(sys.argv[1]))", "a b c"], os.environ)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 5


@pytest.mark.skipif(sys.platform == "win32", reason="there, the real thing is tested")
def test_saves_move_no_file_that_is_open_on_windows(monkeypatch, tmp_path):
    def refusing_open_files(real):
        def move(*paths):
            held = [Path(file.path) for file in psutil.Process().open_files()]
            there = [path for path in map(Path, paths) if path.exists()]
            if any(x.samefile(y) for x in there for y in held if y.exists()):
                raise PermissionError(13, "it is being used by another process")
            return real(*paths)

        return move

    act_as("win32", monkeypatch)
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(locking=lambda *_: 0, LK_LOCK=1))
    for name in "replace", "unlink":
        monkeypatch.setattr(os, name, refusing_open_files(getattr(os, name)))
    (stale := tmp_path / ".refold-0123456789abcdef").write_text("what a killed save left")
    os.utime(stale, (0, 0))
    for content in b"old", b"new":
        with together():
            for name in "ab":
                with writing(tmp_path / name) as file:
                    file.write(content)
    with pytest.raises(ZeroDivisionError), writing(tmp_path / "a"):
        _ = 1 / 0
    mx.nd.save(tmp_path / "c", [])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() == b"new"
