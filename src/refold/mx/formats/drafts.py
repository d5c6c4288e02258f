"""Drafts: the temporary dot files in which a save is written, beside their targets. The process
that makes a draft keeps it locked. The lock ends with the process, so a draft that can be locked
was left behind by a killed save."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from refold import system

_NAME = re.compile(r"\.refold-[0-9a-f]{16}")
_NAMES_PER_SAVE = 1000  # a larger folder is swept less often, or filling it would be quadratic
_saves_until_sweep: dict[Path, int] = {}


class Draft(NamedTuple):
    path: Path
    target: Path
    file: BinaryIO


def _draft_path(folder: Path, number: int | None = None) -> Path:
    return folder / f".refold-{int.from_bytes(os.urandom(8)) if number is None else number:016x}"


@contextmanager
def claimed(folder: Path, number: int | None = None) -> Iterator[tuple[Path, BinaryIO]]:
    """Creates and locks a draft for the duration of the block. Claims of the same `number` take
    turns."""
    path = _draft_path(folder, number)
    while not os.fstat((file := system.open_held(path)).fileno()).st_nlink:
        file.close()  # it was removed before the lock was ours
    try:
        yield path, file
    finally:
        with suppress(OSError):
            system.before_moving(file)
        _quietly_remove(path)
        system.close_held(file)


def sweep(folder: Path) -> None:
    """Removes the drafts that no living process holds."""
    if wait := _saves_until_sweep.pop(folder, 0):
        _saves_until_sweep[folder] = wait - 1
        return
    with suppress(OSError):
        names = os.listdir(folder)  # noqa: PTH208
        if len(names) > _NAMES_PER_SAVE:
            _saves_until_sweep[folder] = len(names) // _NAMES_PER_SAVE
        for path in (folder / name for name in names if _NAME.fullmatch(name)):
            system.remove_unless_held(path)


def publish(drafts: Sequence[Draft]) -> None:
    """Renames each draft onto its target. If one fails, the targets are put back as they were."""
    for draft in drafts:
        system.before_moving(draft.file)
    if len(drafts) == 1:
        drafts[0].path.replace(drafts[0].target)
        return
    turn = claimed(drafts[0].target.parent, system.user_number())  # saves must not interleave
    with turn, ExitStack() as held, ExitStack() as undo:
        for path, target, _ in drafts:
            if not target.exists():
                undo.callback(_quietly_remove, target)
            else:
                with suppress(OSError):  # some file systems have no links
                    undo.callback(_quietly_restore, held.enter_context(_linked(target)), target)
            path.replace(target)
        undo.pop_all()


@contextmanager
def _linked(target: Path) -> Iterator[Path]:
    """Returns a temporary hard link to a file."""
    with system.holding(target):
        (link := _draft_path(target.parent)).hardlink_to(target)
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
