"""The threads of iterators. A forked process inherits none of them, so it starts its own."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Generic, TypeVar

from refold.errors import Error

T = TypeVar("T")

_PATIENCE_SECONDS = 5  # a job may itself be waiting for the process that is about to be forked
_numbers = itertools.count()
_living: "weakref.WeakValueDictionary[int, Threads[Any]]" = weakref.WeakValueDictionary()
_thread = threading.local()


class Threads(Generic[T]):
    """Runs one round of jobs at a time. A fork waits for the round, so that the child has its
    results and finds nothing half changed."""

    def __init__(self, count: int) -> None:
        self._count = max(count, 1)
        self._pool = self._new_pool()
        self._jobs: list[Future[T]] | None = []  # None if a fork cut them off
        self._awaited: object = None
        self._finished: object = None
        _living[next(_numbers)] = self

    def _new_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._count, initializer=lambda: setattr(_thread, "works", True))

    def start(self, job: Callable[..., T], *arguments: Iterable[Any]) -> None:
        self._jobs = [self._pool.submit(job, *each) for each in zip(*arguments, strict=True)]

    def wait(self) -> None:
        wait(self._jobs or [])

    def results(self) -> list[T]:
        if self._jobs is None:
            raise Error("this process was forked while a batch was being read; call reset() first")
        return [job.result() for job in self._jobs]

    def _before_fork(self) -> None:
        if (jobs := self._jobs) is None:
            return
        if jobs is not self._awaited and not hasattr(_thread, "works"):
            self._awaited = jobs
            wait(jobs, _PATIENCE_SECONDS)
        if all(job.done() for job in jobs):  # which also waits until each job's lock is free
            self._finished = jobs

    def _after_fork(self) -> None:
        self._pool = self._new_pool()
        if self._jobs is not self._finished:
            self._jobs = None


def _each(action: Callable[[Threads[Any]], None]) -> None:
    for reference in reversed(_living.valuerefs()):  # a wrapper gives work to what it wraps
        if threads := reference():
            action(threads)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _each(Threads._before_fork),
        after_in_child=lambda: _each(Threads._after_fork),
    )
