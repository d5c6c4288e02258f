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

from refold.support.collector import collecting_by_hand
from refold.support.recent import Recent

Launches: TypeAlias = Callable[[], None]

MOST_GRAPHS = 8  # for the same launches. An allocator tends to cycle through a few addresses
MOST_RECORDINGS = 4 * MOST_GRAPHS  # after which the addresses are taken to wander


class Recorder:
    """Records CUDA graphs on one device.

    Graphs that replay on one stream never overlap, so they share the pool that ATen allocates from.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._side: Any = None
        self._sharing: dict[Hashable, WeakSet[Any]] = {}

    @property
    def stream(self) -> Hashable:
        return torch.cuda.current_stream(self._device).cuda_stream

    @property
    def is_recording(self) -> bool:
        """Whether this thread is recording a CUDA graph, for Refold or for the caller."""
        return torch.cuda.is_current_stream_capturing()

    def record(self, launches: Launches, working_bytes: int) -> Launches:
        """Records the launches without running them, and returns a function that replays them."""
        with self._lock:
            if self._side is None:
                self._side = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
            with torch.cuda.stream(self._side):
                # Made while recording, cuBLAS's workspace would split the pool's one block.
                torch.cuda.current_blas_handle()  # type: ignore[no-untyped-call]
            sharing = self._sharing.setdefault(self.stream, WeakSet())
            graph = torch.cuda.CUDAGraph()
            other = next(iter(sharing), None)
            pool = None if other is None else other.pool()
            # Outside the capture, since that does not restore the stream if it fails.
            with (
                collecting_by_hand(),  # freeing a dead step's graph would spoil the capture
                torch.cuda.stream(torch.cuda.current_stream(self._device)),
                torch.cuda.graph(graph, pool, self._side, "thread_local"),
            ):
                # The pool cannot give memory back meanwhile, so it starts with one block for all.
                torch.empty(working_bytes, dtype=torch.uint8, device=self._device)
                launches()
            sharing.add(graph)
        return graph.replay


@dataclass
class _Recording:
    """The graph for one set of addresses, or None while they have come only once."""

    replay: Launches | None = None


class Replays:
    """The CUDA graphs of one sequence of launches, for each set of addresses that recurs."""

    def __init__(self, recorder: Recorder, working_bytes: int) -> None:
        self._recorder, self._working_bytes = recorder, working_bytes
        self._recordings = Recent[_Recording](MOST_GRAPHS)
        self._lock = threading.Lock()
        self._recordings_left = MOST_RECORDINGS

    def run(self, launches: Launches, addresses: Hashable) -> None:
        if self._recorder.is_recording:
            launches()
            return
        key = threading.get_ident(), self._recorder.stream, addresses  # libraries warm up by thread
        with self._lock:
            is_warm = self._recordings.find(key) is not None
            recording = self._recordings.get(key, _Recording)
        if is_warm and recording.replay is None and self._recordings_left:
            self._recordings_left -= 1
            try:
                recording.replay = self._recorder.record(launches, self._working_bytes)
            except (RuntimeError, MemoryError) as error:
                self._recordings_left = 0
                message = f"a step cannot be recorded as a CUDA graph, so is slower: {error}"
                warnings.warn(message, stacklevel=2)
        if recording.replay is None:
            launches()
        else:
            recording.replay()
