"""`mx.mon`: statistics of the values inside a network."""

import logging
import math
import re
from collections.abc import Callable
from typing import Any

from refold.mx.executor import Executor
from refold.mx.ndarray.ndarray import NDArray

__all__ = ["Monitor"]


def _root_mean_square(array: NDArray) -> Any:
    return NDArray._call("norm", array) / math.sqrt(array.size)


class Monitor:
    """Every `interval` batches, applies `stat_func` to each output, gradient, argument and
    auxiliary state whose name matches `pattern`."""

    def __init__(
        self,
        interval: int,
        stat_func: Callable[[NDArray], Any] | None = None,
        pattern: str = ".*",
        sort: bool = False,
        monitor_all: bool = False,
    ) -> None:
        self.interval, self.stat_func = interval, stat_func or _root_mean_square
        self.re_prog, self.sort, self.monitor_all = re.compile(pattern), sort, monitor_all
        self.step, self.activated = 0, False
        self.exes: list[Executor] = []
        self.queue: list[tuple[int, str, Any]] = []

    def install(self, exe: Executor) -> None:
        if exe not in self.exes:
            self.exes.append(exe)
        self._activate(self.activated)

    def _activate(self, active: bool) -> None:
        """Turns watching on or off. It costs a second step, so executors do it only when it is
        wanted."""
        self.activated = active
        for exe in self.exes:
            exe.set_monitor_callback(self._observe if active else None, self.monitor_all)

    def _observe(self, name: bytes, array: NDArray) -> None:
        self._record(name.decode(), array)

    def _record(self, name: str, array: NDArray) -> None:
        if self.re_prog.match(name):
            self.queue.append((self.step, name, self.stat_func(array)))

    def tic(self) -> None:
        """Starts collecting for one batch. Call it before each forward pass."""
        if self.step % self.interval == 0:
            self.queue = []
            self._activate(True)
        self.step += 1

    def toc(self) -> list[tuple[int, str, str]]:
        """Returns the (batch, name, statistic) of all that was seen since `tic`."""
        if not self.activated:
            return []
        self._activate(False)
        for exe in self.exes:
            for name, array in (exe.arg_dict | exe.aux_dict).items():
                self._record(name, array)
        seen = sorted(self.queue, key=lambda entry: entry[1]) if self.sort else self.queue
        self.queue = []
        return [(step, name, _text(statistic)) for step, name, statistic in seen]

    def toc_print(self) -> None:
        for entry in self.toc():
            logging.info("Batch: %7d %-30s %s", *entry)


def _text(statistic: Any) -> str:
    if isinstance(statistic, list):
        return "".join(map(_text, statistic))
    if isinstance(statistic, NDArray):
        statistic = statistic.asscalar() if statistic.size == 1 else statistic.asnumpy()
    return f"{statistic!s}\t"
