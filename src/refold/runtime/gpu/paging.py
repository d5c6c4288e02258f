"""Brings paged weights from the host into the arena, while the device works on earlier ones.

A weight goes in pieces through a ring of slots. The host reads a piece into a slot's pinned half. A
stream of the ring's own sends that to the slot's half on the device. The step's stream copies it on
into the arena when its turn comes, since until then earlier kernels may be using its place there.
Launching does not wait, so the host and the ring keep ahead of the kernels.
"""

import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.ir.paging import Paging
from refold.runtime.device_array import DeviceArray
from refold.support import mappings

SLOTS = 8


class _Slot(NamedTuple):
    pinned: torch.Tensor
    landed: torch.Tensor
    sent: Any  # the event after which `landed` is full, and `pinned` is free
    taken: Any  # the event after which `landed` is free


class Ring:
    """It takes `size` bytes of the current device, and as many of pinned memory."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._device, self._slot_bytes = device, size // SLOTS
        self._backend = torch.get_device_module(device)  # the CPU's streams and events do nothing
        self._stream, self._lock = self._backend.Stream(), threading.Lock()
        with torch.inference_mode(False):  # or it could not be written outside that
            pinned = torch.empty(
                size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"
            )
            landed = torch.empty(size, dtype=torch.uint8, device=device)
        slots = [
            _Slot(*halves, self._backend.Event(), self._backend.Event())
            for halves in zip(pinned.chunk(SLOTS), landed.chunk(SLOTS), strict=True)
        ]
        for slot in slots:  # kernels that are yet to run may have had this memory
            slot.taken.record(self._backend.current_stream(device))
        self._slots = itertools.cycle(slots)

    def page(self, op: Paging, inputs: Sequence[DeviceArray], result: DeviceArray) -> None:
        """Runs the primitive. If it chooses rows or experts, that waits for the device."""
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise Error("a step that pages its weights cannot be recorded in a CUDA graph of yours")
        weight = inputs[0].tensor.unsqueeze(-1).view(torch.uint8).numpy()  # NumPy has no bfloat16
        arrays = weight, *map(np.asarray, inputs[1:])
        into, coming = result.tensor.view(-1).view(torch.uint8), op.coming(*arrays)
        for start, sources in _pieces(op.parts(*arrays), self._slot_bytes):
            with self._lock:
                self._send(sources, into[start:], op.threads)
        mappings.read_all([], coming, 1)

    def _send(self, sources: Sequence[Array], into: torch.Tensor, threads: int) -> None:
        slot, own = next(self._slots), self._backend.current_stream(self._device)
        *starts, size = itertools.accumulate([x.size for x in sources], initial=0)
        slot.sent.synchronize()
        places = np.split(slot.pinned.numpy()[:size], starts[1:])
        mappings.read_all(list(zip(sources, places, strict=True)), [], threads)
        with self._backend.stream(self._stream):
            slot.taken.wait(self._stream)
            slot.landed[:size].copy_(slot.pinned[:size], non_blocking=True)
            slot.sent.record(self._stream)
        slot.sent.wait(own)
        into[:size].copy_(slot.landed[:size])
        slot.taken.record(own)


def _pieces(parts: Iterable[tuple[Array, int]], most: int) -> Iterator[tuple[int, list[Array]]]:
    """Cuts and joins parts into pieces that each fill one stretch of the result. Yields the offset
    of each, and its sources."""
    start, size, sources = 0, 0, list[Array]()
    for source, offset in parts:
        while source.size:
            if size == most or offset != start + size:
                if sources:
                    yield start, sources
                start, size, sources = offset, 0, []
            sources.append(taken := source[: most - size])
            source, offset, size = source[taken.size :], offset + taken.size, size + taken.size
    if sources:
        yield start, sources
