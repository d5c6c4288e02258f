"""The memory that steps share when they never run at the same time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from refold.ir.types import TensorType
from refold.runtime.device import Device, Launcher
from refold.runtime.executable import Executable
from refold.runtime.tensors import Memory, Storage, Tensor, address


@dataclass
class DerivedCopy:
    memory: Memory
    packed_from: tuple[Storage, int] | None = None  # and its version then


class Arena:
    """One block, which grows to the largest step that has run, and the derived buffers."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.users: WeakSet[Launcher] = WeakSet()
        self._copies: WeakValueDictionary[tuple[int, str], DerivedCopy] = WeakValueDictionary()
        self._last_used: WeakKeyDictionary[Executable, dict[tuple[int, str], Any]] = (
            WeakKeyDictionary()
        )
        self._standing: dict[tuple[int, TensorType], Memory] = {}
        self.adopt(device.allocate(0))

    def adopt(self, block: Memory) -> None:
        self.block = block
        self.holder: object = None  # stands for the frame whose forward pass the block holds
        for launcher in self.users:
            launcher.unbind()

    def give_up_block(self) -> Memory:
        """Returns the block. The derived buffers stay, since a replay reads old states there."""
        block = self.block
        self.adopt(self.device.allocate(0))
        return block

    def trim_to(self, executable: Executable) -> None:
        """Drops whatever that executable would not use."""
        if self.block.size > executable.program.arena_bytes:
            self.give_up_block()
        for other in [x for x in self._last_used if x is not executable and x.packers]:
            del self._last_used[other]

    def derived_bytes(self, apart_from: Executable | None = None) -> int:
        """Returns the size of the derived buffers, but for those that one executable uses."""
        if not self._copies:
            return 0
        used = self._last_used.get(apart_from, {}) if apart_from else {}
        return sum(copy.memory.size for key, copy in self._copies.items() if key not in used)

    def reserve(self, size: int) -> None:
        if size > self.block.size:
            self.give_up_block()  # the old one goes first
            self.adopt(self.device.allocate(size))

    def standing(self, number: int, type: TensorType) -> Memory:
        """A place for a few numbers that change from step to step, though its address does not."""
        if (number, type) not in self._standing:
            self._standing[number, type] = self.device.zeros(type)
        return self._standing[number, type]

    def copies(self, executable: Executable, tensors: Sequence[Tensor]) -> list[DerivedCopy]:
        """Its derived buffers. Steps that derive the same from the same share it, and it is kept
        until each of them is gone or has run on other tensors."""
        wanted = executable.program.derived
        keys = [(address(tensors[x.source].memory), x.recipe) for x in wanted]
        self._last_used[executable] = found = {key: self._copies.get(key) for key in keys}
        for key, derived in zip(keys, wanted, strict=True):
            if found[key] is None:
                found[key] = self._copies[key] = DerivedCopy(self.device.allocate(derived.size))
        return [self._copies[key] for key in keys]
