"""Shows how far long work has come, on a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

QUIET_SECONDS = 2.0

_suppressed = ContextVar("suppressed", default=False)


@contextmanager
def suppressed() -> Iterator[None]:
    """Shows no progress inside the block, for a caller that draws its own."""
    token = _suppressed.set(True)
    try:
        yield
    finally:
        _suppressed.reset(token)


def is_suppressed() -> bool:
    return _suppressed.get()


@contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the fraction done. Short work and pipes get no output."""
    start = time.monotonic()
    show: Callable[[float], None] | None = None

    def advance(fraction: float) -> None:
        nonlocal show
        if _suppressed.get() or time.monotonic() - start <= QUIET_SECONDS:
            return
        if show is None and sys.stderr is not None and sys.stderr.isatty():
            show = stack.enter_context(_status_line(label))
        if show is not None:
            show(fraction)

    with ExitStack() as stack:
        yield advance


@contextmanager
def _status_line(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that redraws one line on stderr. The line is erased at the end."""
    from rich.console import Console  # imported late, since most work never shows progress
    from rich.live import Live

    live = Live(
        console=Console(stderr=True, highlight=False),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )

    shown = ""

    def show(fraction: float) -> None:
        nonlocal shown
        line = f"refold: {label} {fraction:4.0%}"
        if line != shown:
            shown = line
            live.update(line, refresh=True)

    with live:
        live.console.show_cursor()  # or a process killed for its memory would leave none
        yield show
