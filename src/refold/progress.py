"""Shows how far long work has come, on a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 2.0


@contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the fraction done. Short work and pipes get no output."""
    start, shown = time.monotonic(), ""

    def advance(fraction: float) -> None:
        nonlocal shown
        line = f"refold: {label} {fraction:4.0%}"
        late = time.monotonic() - start > QUIET_SECONDS
        if late and line != shown and sys.stderr and sys.stderr.isatty():
            shown = line
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if shown:
            print("\r" + " " * len(shown) + "\r", end="", file=sys.stderr, flush=True)
