"""The cache on disk: its size, and several processes at once."""

import os
import subprocess
import sys

import pytest

from refold import cache

WRITER = """
import sys
from refold import cache

cache.MOST_BYTES = 2**20
for turn in range(300):
    key = cache.key_for(turn % 40)
    cache.keep(key, sys.argv[1].encode() * 50_000)
    assert cache.fetch(key) in (None, b"a" * 50_000, b"b" * 50_000)
"""


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("REFOLD_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("size", [100, 20_000, 200_000])
def test_it_stays_near_its_limit_and_keeps_what_is_in_use(folder, monkeypatch, size):
    monkeypatch.setattr(cache, "MOST_BYTES", 2**20)
    (notes := folder / ("0" * 32)).write_text("not an entry, though it has such a name")
    os.utime(notes, (0, 0))
    cache.keep(favourite := "f" * 32, b"in use")
    for number in range(6 * 2**20 // max(size, 4096)):
        cache.keep(key := cache._digest(b"%d" % number).hex(), bytes(size))
        os.utime(folder / key, (number + 1, number + 1))
        assert cache.fetch(favourite) == b"in use"
    assert sum(max(path.stat().st_size, 4096) for path in folder.iterdir()) < 1.5 * 2**20
    assert notes.exists()


def test_two_writers_never_see_half_an_entry(folder):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, letter]) for letter in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert all(cache.fetch(path.name) for path in folder.iterdir())


def test_quick_work_is_kept_only_on_demand(folder, monkeypatch):
    monkeypatch.setattr(cache, "WORTH_KEEPING", 1e9)
    key = cache.key_for("work")
    assert [cache.recall(key, lambda: 1), cache.recall(key, lambda: 2, always=True)] == [1, 2]
    assert cache.recall(key, lambda: 3) == 2
