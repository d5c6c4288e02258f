"""Shares out calls that release the GIL, such as reads of files."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress


def call_all(calls: Iterable[Callable[[], None]], threads: int) -> None:
    """Makes the calls on this thread and on new ones, none of which outlasts it.

    A `ThreadPoolExecutor` would refuse work once the main thread has ended, and hang after a fork.
    """
    waiting, errors = deque(calls), list[BaseException]()

    def work() -> None:
        while not errors:
            try:
                call = waiting.popleft()
            except IndexError:
                return
            try:
                call()
            except BaseException as error:
                errors.append(error)

    helpers = []
    try:
        with suppress(RuntimeError):  # the system has no thread to spare
            for _ in range(min(threads, len(waiting)) - 1):
                (helper := threading.Thread(target=work, name="refold")).start()
                helpers.append(helper)
        work()
    finally:
        waiting.clear()
        for helper in helpers:
            helper.join()
    if errors:
        raise errors.pop(0)
