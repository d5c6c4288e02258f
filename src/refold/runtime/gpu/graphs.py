"""Replays many launches in one call, as a CUDA graph.

A graph holds addresses and nothing else, so it serves whenever the same addresses come again. The
first time, the launches run one by one, which also warms up the libraries. The second time they are
recorded, which runs nothing, and then replayed.
"""

import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakSet

import torch

from refold.recent import Recent

Launches: TypeAlias = Callable[[], None]

MOST_GRAPHS = 8  # for the same launches. An allocator tends to cycle through a few addresses
MOST_RECORDINGS = 4 * MOST_GRAPHS  # after which the addresses are taken to wander


class Recorder:
    """For one device. Graphs that replay on one stream never overlap, so they share the pool that
    ATen allocates from."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._side: Any = None
        self._sharing: dict[Hashable, WeakSet[Any]] = {}

    @property
    def stream(self) -> Hashable:
        return torch.cuda.current_stream(self._device).cuda_stream

    @property
    def is_recording(self) -> bool:
        """Whether this thread is, for Refold or for the caller."""
        return torch.cuda.is_current_stream_capturing()

    def record(self, launches: Launches, working_bytes: int) -> Launches:
        with self._lock:
            self._side = self._side or torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
            sharing = self._sharing.setdefault(self.stream, WeakSet())
            graph, other = torch.cuda.CUDAGraph(), next(iter(sharing), None)
            # Outside the capture, since that does not restore the stream if it fails.
            with (
                torch.cuda.stream(torch.cuda.current_stream(self._device)),
                torch.cuda.graph(graph, other and other.pool(), self._side, "thread_local"),
            ):
                # The pool cannot give memory back meanwhile, so it starts with one block for all.
                torch.empty(working_bytes, dtype=torch.uint8, device=self._device)
                launches()
            sharing.add(graph)
        return graph.replay


@dataclass
class _Met:
    replay: Launches | None = None


class Replays:
    """The graphs of one run of launches."""

    def __init__(self, recorder: Recorder, working_bytes: int) -> None:
        self._recorder, self._working_bytes = recorder, working_bytes
        self._met, self._lock = Recent[_Met](MOST_GRAPHS), threading.Lock()
        self._recordings_left = MOST_RECORDINGS

    def run(self, launches: Launches, addresses: Hashable) -> None:
        if self._recorder.is_recording:
            launches()
            return
        key = threading.get_ident(), self._recorder.stream, addresses  # libraries warm up by thread
        with self._lock:
            is_warm, met = self._met.find(key) is not None, self._met.get(key, _Met)
        if is_warm and not met.replay and self._recordings_left:
            self._recordings_left -= 1
            try:
                met.replay = self._recorder.record(launches, self._working_bytes)
            except (RuntimeError, MemoryError) as error:
                self._recordings_left = 0
                message = f"a step cannot be recorded as a CUDA graph, so is slower: {error}"
                warnings.warn(message, stacklevel=2)
        (met.replay or launches)()
