"""Processes that run one function, each over a pipe of its own.

The standard library's pools share one pipe among their workers, so they wait for ever when a worker
is killed while it writes a large result. Here its pipe closes, which is seen at once.
"""

import multiprocessing
import pickle
import queue
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from refold.errors import Error
from refold.system import was_killed


class _Failure(NamedTuple):
    error: BaseException
    trace: str


class _Worker:
    def __init__(self, function: Callable[..., Any]) -> None:
        # Scripts count on fork: they have no `__main__` guard, and their transforms are lambdas.
        starter: Any = multiprocessing.get_context("fork")
        self._pipe, theirs = starter.Pipe()
        self._process = starter.Process(
            target=_serve, args=(function, theirs, self._pipe), daemon=True
        )
        with theirs:
            self._process.start()

    def call(self, arguments: tuple[Any, ...]) -> Any:
        try:
            self._pipe.send(arguments)
            answer = self._pipe.recv_bytes()
        except (EOFError, OSError):
            raise Error(f"a worker process of the DataLoader {self._fate()}") from None
        if isinstance(result := pickle.loads(answer), _Failure):
            result.error.add_note(f"In a worker process:\n{result.trace}")
            raise result.error
        return result

    def _fate(self) -> str:
        self._process.join(5)
        if (status := self._process.exitcode) is None or status >= 0:
            return f"ended with status {status}"
        hint = ", as when memory runs out" if was_killed(status) else ""
        return f"was killed by {signal.Signals(-status).name}{hint}"

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


class ProcessPool:
    """Calls `function` in whichever process is idle. Several threads may call at once."""

    def __init__(self, function: Callable[..., Any], count: int) -> None:
        self._all = [_Worker(function) for _ in range(count)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._all:
            self._idle.put(worker)

    def __call__(self, *arguments: Any) -> Any:
        worker = self._idle.get()
        try:
            return worker.call(arguments)
        finally:
            self._idle.put(worker)

    def stop(self) -> None:
        for worker in self._all:
            worker.stop()


def _serve(function: Callable[..., Any], pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # or the pipe would stay open when the parent dies
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    with suppress(EOFError, OSError):
        while True:
            pipe.send_bytes(_answer(function, pipe.recv()))


def _answer(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    try:
        return pickle.dumps(function(*arguments), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return pickle.dumps(_Failure(_portable(error), traceback.format_exc()))


def _portable(error: Exception) -> BaseException:
    """Returns the error, or a stand-in if it does not survive pickling."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        return Error(f"{type(error).__name__}: {error}")
    return copy
