"""What the commands print with. Text from a model is never markup, and never a control code."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from refold.support import progress
from refold.support.text import printable

Advance = Callable[[str, float | None], None]  # what is being done, and the fraction done of it

PIPE_WIDTH = 1000  # a pipe has no edge, so nothing is wrapped or cut for it


def _console(file: TextIO | None = None) -> Console:
    console = Console(file=file, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    return console


def say(line: str = "", style: str = "") -> None:
    _console().print(Text(printable(line), style), soft_wrap=True)


def heading(line: str) -> None:
    say()
    say(line, "bold")


class Rows:
    """A table. A column whose title begins with ">" is aligned to the right."""

    def __init__(self, *titles: str) -> None:
        titled = any(title.lstrip(">") for title in titles)
        self._table = Table(box=None, show_header=titled, header_style="dim", padding=(0, 0, 0, 2))
        for title in titles:
            figures = title.startswith(">")
            self._table.add_column(
                Text(printable(title.removeprefix(">"))),
                justify="right" if figures else "left",
                no_wrap=figures,
                overflow="fold",
            )

    def add(self, *cells: str, style: str = "") -> None:
        self._table.add_row(*[Text(printable(cell)) for cell in cells], style=style)

    def show(self) -> None:
        console = _console()
        if console.is_terminal:
            console.print(self._table)
            return
        with console.capture() as captured:
            console.print(self._table)
        for line in captured.get().splitlines():
            say(line.rstrip())


def draw_bar(cells: int) -> str:
    """A bar of so many cells, or nothing where the output cannot show one."""
    console = _console()
    if not console.is_terminal or console.options.ascii_only:
        return ""
    return "\N{BLACK SQUARE}" * cells


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    if seconds >= 0.1:
        return f"{seconds * 1e3:.0f} ms"
    if seconds >= 0.01:
        return f"{seconds * 1e3:.1f} ms"
    return f"{seconds * 1e3:.3f} ms"


@contextmanager
def progress_bar() -> Iterator[Advance]:
    """Shows progress on one line of standard error, which is erased at the end.

    A pipe gets nothing.
    """
    console = _console(sys.stderr)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn()
    bar = Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        redirect_stdout=False,
        redirect_stderr=False,
        transient=True,
        refresh_per_second=4,  # drawing takes a core from the work that is being timed
    )
    with bar if console.is_terminal else nullcontext(), progress.suppressed():
        endless, measured = (bar.add_task("", total=total, visible=False) for total in (None, 1))

        def advance(label: str, fraction: float | None) -> None:
            shown, hidden = (endless, measured) if fraction is None else (measured, endless)
            bar.update(hidden, visible=False)
            bar.update(shown, description=printable(label), completed=fraction or 0, visible=True)

        yield advance
