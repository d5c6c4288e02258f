"""Measuring memory, which is honest only in a process that has done nothing else."""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar, cast

from refold import system
from refold.cli.terminal import Advance
from refold.errors import Error
from refold.runtime.devices import cpu_device
from refold.support import progress

_T = TypeVar("_T")


class Meter:
    """How far the resident memory of this process has risen since the meter was made."""

    def __init__(self) -> None:
        cpu_device()  # LLVM is a library like any other, not a part of the step
        self._start = system.resident_bytes()

    def peak_bytes(self) -> int:
        return system.most_resident_bytes() - self._start


def in_new_process(work: Callable[[Advance], _T], advance: Advance) -> _T:
    """The result of `work`, whose progress and errors come through as if it ran here."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(work, writer), daemon=True)
    process.start()
    writer.close()
    try:
        while True:
            kind, content = reader.recv()
            if kind == "error":
                raise content
            if kind == "result":
                return cast(_T, content)
            advance(*content)
    except EOFError:
        process.join()
        killed = system.was_killed(process.exitcode)
        cause = "was killed, probably for lack of memory" if killed else "failed"
        raise Error(f"the measuring process {cause} (status {process.exitcode})") from None
    finally:
        process.kill()
        process.join()
        reader.close()


def _serve(work: Callable[[Advance], Any], parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends this process
    try:
        with progress.suppressed():
            parent.send(("result", work(lambda *state: parent.send(("progress", state)))))
    except (Error, MemoryError) as error:
        parent.send(("error", error))
