"""Runs a table of phases on several threads, without the GIL.

The chunks of all phases are numbered in one sequence. A thread claims the next number, waits until
every chunk of the earlier phases is done, and runs its own. No thread waits for another to turn
up, so a step finishes with however many it gets, which is fewer while another step has them.
"""

import ctypes
import os
import threading
from collections.abc import Sequence
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from refold import cache as disk
from refold.codegen.cpu import llvm
from refold.codegen.cpu.builder import NAME, POINTER, Function, Register
from refold.ir.dtypes import INT32, INT64
from refold.runtime.cpu.library import Library
from refold.system import waiting_on

# Byte offsets in a job. The two counters have a cache line each.
CLAIMED, DONE, ENTRIES, TOTAL, POINTERS, JOB_BYTES = 0, 64, 128, 136, 144, 152
# And in an entry of its table.
CLOSURE, ARGUMENTS, FIRST, END, NANOSECONDS, ENTRY_BYTES = range(0, 48, 8)

SPINS, YIELDS = 2000, 2000
NANOSECONDS_BETWEEN_SIGNALS = 50_000_000  # the calling thread then looks for Ctrl-C
WORTH_WAKING_SECONDS = 50e-6
WORTH_SHARING_SECONDS = 15e-6  # for each trip of a loop, whose values then pass between cores

_Job = ctypes.c_int64 * (JOB_BYTES // 8)


class PhaseRow(NamedTuple):
    """One phase of a kernel, as a table lists it."""

    closure: int  # its address
    arguments: int  # where its pointers begin among the job's, in bytes
    chunks: int
    seconds: float  # predicted, for all of them


class Table:
    """Phases that run one after another, each shared among the threads.

    They run `times` over, and the pointers of each time lie `stride` bytes after the last's.
    """

    def __init__(
        self, entries: Sequence[PhaseRow], threads: int, times: int = 1, stride: int = 0
    ) -> None:
        rows, total = [], 0
        for closure, arguments, chunks, seconds in entries:
            rows.append((closure, arguments, total, total + chunks, int(seconds * 1e9) // chunks))
            total += chunks
        advance = np.arange(times, dtype=INT64).reshape(-1, 1, 1) * (0, stride, total, total, 0)
        self._rows = advance + np.array(rows, INT64).reshape(-1, 5)
        self._job = _Job()
        self._job[ENTRIES // 8], self._job[TOTAL // 8] = self._rows.ctypes.data, total * times
        shared = [entry for entry in entries if entry.chunks > 1]
        seconds = sum(entry.seconds for entry in shared)
        wakes = seconds > max(WORTH_WAKING_SECONDS / times, WORTH_SHARING_SECONDS)
        self._helpers = min(threads, max(entry.chunks for entry in shared)) - 1 if wakes else 0
        self._work, self._stop = native()

    def run(self, pointers: int) -> None:
        job = _Job.from_buffer_copy(self._job)  # a helper that comes late must find it spent
        job[POINTERS // 8] = pointers
        try:
            if self._helpers:
                _helpers.invite(job, self._helpers)
            while not self._work(job, 0, NANOSECONDS_BETWEEN_SIGNALS):
                pass
        except BaseException:
            self._stop(job)
            raise


class _Helpers:
    """Threads that sleep between steps."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._invitations: SimpleQueue[tuple[Any, int]] = SimpleQueue()
        self._lock, self._count = threading.Lock(), 0

    def invite(self, job: Any, count: int) -> None:
        with self._lock:
            while self._count < count:
                threading.Thread(target=self._serve, name="refold", daemon=True).start()
                self._count += 1
        for thread in range(1, count + 1):
            self._invitations.put((job, thread))

    def _serve(self) -> None:
        work = native()[0]
        while True:
            work(*self._invitations.get(), 2**62)


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.forget)

_libraries: list[Library] = []  # never unloaded, even if two threads race to load one


@cache
def native() -> tuple[Any, Any]:
    """Loads the pool's generated functions, `work` and `stop`."""
    host = llvm.host()
    code = disk.recall(
        disk.key_for("pool", host, llvm.VERSION),
        lambda: llvm.compile_module(pool_module(host.triple), host),
        dumps=bytes,
        loads=bytes,
        always=True,
    )
    library = Library([code])
    _libraries.append(library)
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    work = ctypes.CFUNCTYPE(integer, pointer, pointer, integer, integer)(library.address("work"))
    stop = ctypes.CFUNCTYPE(None, pointer, pointer)(library.address("stop"))
    return partial(work, None), partial(stop, None)  # their closures would be empty


def pool_module(triple: str) -> str:
    """The LLVM IR of `work` and `stop`."""
    functions = {"@work": _emit_work(triple), "@stop": _emit_stop(triple)}
    lines = [x for name, code in functions.items() for x in code.replace(NAME, name).splitlines()]
    declarations = dict.fromkeys(line for line in lines if line.startswith("declare"))
    return "\n".join([*declarations, *[line for line in lines if line not in declarations]])


def _atomic(operation: str, counter: Register, operand: Register) -> Register:
    return counter.code.effect(f"atomicrmw {operation} {counter}, {operand} acq_rel", INT64)


def _emit_wait(job: Register, count: Register, triple: str) -> None:
    """Waits until `count` chunks are done: spins, then yields the core, then sleeps."""
    code, waiting = job.code, waiting_on(triple)
    spins = code.cell(code.constant(0))
    with code.forever() as end:
        code.leave(
            end, code.effect(f"load atomic i64, {job + DONE} acquire, align 8", INT64) >= count
        )
        spin = spins.get()
        spins.set(spin + 1)
        if triple.startswith("x86"):
            code.call("llvm.x86.sse2.pause")
        elif triple.startswith(("aarch64", "arm64")):
            code.call("llvm.aarch64.hint", code.constant(1, INT32))  # `yield`
        with code.when(spin >= SPINS):
            code.call(waiting.yields)
        with code.when(spin >= SPINS + YIELDS):
            code.call(waiting.sleeps, code.constant(waiting.nap, INT32))


def _emit_work(triple: str) -> str:
    """Runs chunks until none is left (1), or until they were predicted to take `allowance` (0).
    Thread 0 is the caller's, and also waits for the last to be done."""
    code = Function(POINTER, INT64, INT64, returns="i64")
    job, thread, allowance = code.parameters
    total = code.load(job + TOTAL, INT64)
    entry, left = code.cell(code.load(job + ENTRIES, POINTER)), code.cell(allowance)
    with code.forever() as none_left:
        chunk = _atomic("add", job + CLAIMED, code.constant(1))
        code.leave(none_left, chunk >= total)
        with code.forever() as found:
            code.leave(found, chunk < code.load(entry.get() + END, INT64))
            entry.set(entry.get() + ENTRY_BYTES)
        at = entry.get()
        first = code.load(at + FIRST, INT64)
        _emit_wait(job, first, triple)
        arguments = code.load(job + POINTERS, POINTER) + code.load(at + ARGUMENTS, INT64)
        code.call_closure(code.load(at + CLOSURE, POINTER), arguments, chunk - first, thread)
        _atomic("add", job + DONE, code.constant(1))
        left.set(left.get() - code.load(at + NANOSECONDS, INT64))
        with code.when(left.get() < 0):
            code.finish(code.constant(0))
    with code.when(thread < 1):
        _emit_wait(job, total, triple)
    code.finish(code.constant(1))
    return code.close().source


def _emit_stop(triple: str) -> str:
    """Lets no further chunk be claimed, and waits for those that were."""
    code = Function(POINTER)
    (job,) = code.parameters
    total = code.load(job + TOTAL, INT64)
    _emit_wait(job, code.intrinsic("smin", _atomic("max", job + CLAIMED, total), total), triple)
    return code.close().source
