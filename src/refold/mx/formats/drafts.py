"""Hidden files beside those being saved.

The process that makes one keeps it locked. The lock ends with the process, so a hidden file that
can be locked is what a killed save left behind.
"""

import fcntl
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

_NAME = re.compile(r"\.refold-[0-9a-f]{16}")
_NAMES_PER_SAVE = 1000  # a larger folder is swept less often, or filling it would be quadratic
_saves_until_sweep: dict[Path, int] = {}


class Draft(NamedTuple):
    path: Path
    target: Path


def _hidden(folder: Path, number: int | None = None) -> Path:
    return folder / f".refold-{int.from_bytes(os.urandom(8)) if number is None else number:016x}"


@contextmanager
def claimed(folder: Path, number: int | None = None) -> Iterator[tuple[Path, BinaryIO]]:
    """A hidden file that lasts for the block. Claims of the same `number` take turns."""
    path = _hidden(folder, number)
    while True:
        lock = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        with suppress(OSError):  # where there are no locks, nothing is swept either
            fcntl.flock(lock, fcntl.LOCK_EX)
        if os.fstat(lock).st_nlink:
            break
        os.close(lock)  # it was removed before the lock was ours
    file = os.fdopen(lock, "wb")
    try:
        yield path, file
    finally:
        _quietly_remove(path)
        with suppress(OSError):  # a process forked meanwhile shares the lock
            fcntl.flock(lock, fcntl.LOCK_UN)
        with suppress(OSError):  # after a failed write, closing would try it again
            file.close()


def sweep(folder: Path) -> None:
    """Removes the hidden files that no living process holds."""
    if wait := _saves_until_sweep.pop(folder, 0):
        _saves_until_sweep[folder] = wait - 1
        return
    with suppress(OSError):
        names = os.listdir(folder)  # noqa: PTH208
        if len(names) > _NAMES_PER_SAVE:
            _saves_until_sweep[folder] = len(names) // _NAMES_PER_SAVE
        for path in (folder / name for name in names if _NAME.fullmatch(name)):
            with suppress(OSError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()


def publish(drafts: Sequence[Draft]) -> None:
    """Renames each onto its target. If one fails, the targets are put back as they were."""
    if len(drafts) == 1:
        drafts[0].path.replace(drafts[0].target)
        return
    turn = claimed(drafts[0].target.parent, os.getuid())  # two saves must not interleave
    with turn, ExitStack() as held, ExitStack() as undo:
        for draft, target in drafts:
            if not target.exists():
                undo.callback(_quietly_remove, target)
            else:
                with suppress(OSError):  # some file systems have no links
                    undo.callback(_quietly_restore, held.enter_context(_linked(target)), target)
            draft.replace(target)
        undo.pop_all()


@contextmanager
def _linked(target: Path) -> Iterator[Path]:
    """A second, hidden name for a file."""
    with target.open("rb") as file:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (link := _hidden(target.parent)).hardlink_to(target)
        try:
            yield link
        finally:
            _quietly_remove(link)


def _quietly_remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _quietly_restore(link: Path, target: Path) -> None:
    with suppress(OSError):
        link.replace(target)
