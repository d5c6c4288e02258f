"""Shows how far long work has come, on a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

QUIET_SECONDS = 2.0

_hidden = ContextVar("hidden", default=False)


@contextmanager
def hidden() -> Iterator[None]:
    """For a caller that draws progress of its own."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)


@contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the fraction done. Short work and pipes get no output."""
    start, shown = time.monotonic(), ""

    def advance(fraction: float) -> None:
        nonlocal shown
        line = f"refold: {label} {fraction:4.0%}"
        late = time.monotonic() - start > QUIET_SECONDS and not _hidden.get()
        if late and line != shown and sys.stderr and sys.stderr.isatty():
            shown = line
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if shown:
            print("\r" + " " * len(shown) + "\r", end="", file=sys.stderr, flush=True)
