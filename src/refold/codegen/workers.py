"""Shares out calls among this process and others, since neither Python nor LLVM's binding lets
threads work side by side.

`multiprocessing` will not do: forking is unsafe beside threads, and spawning runs the user's script
again. A worker that cannot start, or that fails, only leaves its share to this process.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any, Self, TypeVar

from refold import cache
from refold.support.collector import collecting_by_hand
from refold.support.progress import is_suppressed
from refold.system import free_memory

_T = TypeVar("_T")
_R = TypeVar("_R")

LONGEST_BATCH = 16  # calls, which go to a worker together
_START = "import sys; sys.path[:] = sys.argv[2:]; import {0}; {0}.serve(sys.argv[1])"


class Workers:
    """Processes that import `module`, and then wait for work until they are closed. There are as
    many as memory allows, up to `most`."""

    def __init__(self, most: int, module: str, bytes_each: int = 1) -> None:
        # This process does a share of the work, and needs as much memory for it as a worker.
        count = int(min(most, free_memory() // bytes_each - 1)) if most else 0
        self._offers: SimpleQueue[_Job | None] = SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []
        with suppress(OSError):
            for _ in range(count):
                process = _start(module, is_quiet=True)
                self._processes.append(process)
                threading.Thread(target=self._feed, args=[process], daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
            self._offers.put(None)

    def map(self, function: Callable[[_T], _R], items: Sequence[_T]) -> Iterator[tuple[_T, _R]]:
        """Yields each item with its result, in any order.

        Function, items and results must pickle.
        """
        job = _Job(function, items, len(self._processes) + 1)
        for _ in self._processes:
            self._offers.put(job)
        for _ in items:
            if job.results.empty() and (own := job.take(1)):
                yield own[0], function(own[0])
            else:
                item, found = job.results.get()
                yield item, found[0] if found else function(item)

    def _feed(self, process: "subprocess.Popen[bytes]") -> None:
        """Passes jobs to one worker, on a thread of its own, until the workers are closed."""
        assert process.stdin
        assert process.stdout
        # Whatever went wrong there shows here too, if it was not the worker's own fault.
        with suppress(Exception), process.stdin as orders, process.stdout as replies:
            if pickle.load(replies) != cache.key_for():
                return  # Refold was upgraded under this process
            while job := self._offers.get():
                job.serve(orders, replies)


def call_apart(function: Callable[[_T], _R], item: _T) -> _R:
    """Calls a function in a process of its own, or here if that fails in any way.

    Python returns memory to the system only in blocks of 1 MiB that hold no object at all, so work
    that makes millions of objects leaves its process larger for good.
    """
    with suppress(Exception):  # whatever was not the worker's own fault shows again below
        order = pickle.dumps((function, [item]))
        with _start(function.__module__, is_suppressed()) as process:
            try:
                assert process.stdin
                assert process.stdout
                if pickle.load(process.stdout) == cache.key_for():
                    process.stdin.write(order)
                    process.stdin.flush()
                    found: _R = pickle.load(process.stdout)[0]
                    return found
            finally:
                process.kill()
    return function(item)


def _start(module: str, is_quiet: bool) -> "subprocess.Popen[bytes]":
    """Starts a worker. Unless it `is_quiet`, it may show its progress. Raises OSError."""
    if not sys.executable or hasattr(sys, "frozen"):
        raise OSError("a frozen program is no interpreter, and would start itself again")
    command = [sys.executable, "-c", _START.format(__name__), module, *map(str, sys.path)]
    stderr = subprocess.DEVNULL if is_quiet else None
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr)


class _Job:
    """One call of `map`: the items that still wait, and the results that have come back."""

    def __init__(self, function: Callable[[Any], Any], items: Sequence[Any], sharers: int) -> None:
        self._function, self._waiting, self._sharers = function, deque(items), sharers
        self.results: SimpleQueue[tuple[Any, Sequence[Any]]] = SimpleQueue()  # one, or none

    def take(self, most: int) -> list[Any]:
        """Takes up to `most` of the waiting items: fewer near the end, so that all finish
        together."""
        taken = []
        with suppress(IndexError):
            for _ in range(min(most, len(self._waiting) // (2 * self._sharers) + 1)):
                taken.append(self._waiting.popleft())
        return taken

    def serve(self, orders: IO[bytes], replies: IO[bytes]) -> None:
        """Sends batches to one worker until none is left.

        A failed batch comes back without results.
        """
        while batch := self.take(LONGEST_BATCH):
            found = []
            try:
                _send((self._function, batch), orders)
                found = pickle.load(replies)
            finally:
                for number, item in enumerate(batch):
                    self.results.put((item, found[number : number + 1]))


def _send(message: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def serve(module: str) -> None:
    """Runs in a worker: imports `module`, and then answers batches until its pipe is closed."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that prints can spoil them
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # its parent gets Ctrl-C too, and ends it
    with suppress(Exception):  # its parent does the work again, and reports what goes wrong
        __import__(module)
        _send(cache.key_for(), replies)
        while True:
            function, batch = pickle.load(sys.stdin.buffer)
            with collecting_by_hand():
                _send(list(map(function, batch)), replies)
