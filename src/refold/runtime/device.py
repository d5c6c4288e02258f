"""What a device must provide."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

from refold.codegen.kernel_cache import Compiled, KernelCache
from refold.errors import Error
from refold.ir.dtypes import Array
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType
from refold.runtime.program import Program
from refold.runtime.tensors import Memory, typed
from refold.settings import Options
from refold.support.text import format_bytes

# An instruction that runs in Python. It is given the bytes from each of its arguments on.
HostStep: TypeAlias = Callable[[Sequence[Any]], None]


class Launcher(ABC):
    """Runs a program's instructions on one set of memory. One thread uses it at a time."""

    memories: Sequence[Any] = ()

    def point_at(self, memories: Sequence[Memory]) -> None:
        """Binds the launcher to the memory of each home, followed by the arena's."""
        self.memories = memories

    def unbind(self) -> None:
        """Drops the launcher's references to the buffers, so that they can be freed."""
        self.memories = ()

    def run_trips(
        self, numbers: tuple[int, ...], memories: Sequence[Memory], offsets: Array
    ) -> None:
        """Runs these instructions once for each row of `offsets`, which says how many bytes into
        each of the memories its home then begins."""
        run = self.sequence(numbers)
        for row in offsets.tolist():
            self.point_at([memory[at:] for memory, at in zip(memories, row, strict=True)])
            run()

    @abstractmethod
    def sequence(self, numbers: tuple[int, ...]) -> Callable[[], None]:
        """Returns a function that runs these instructions in turn.

        That function raises MemoryError if the device is full.
        """


# Makes a launcher, given a host step for each instruction that is no kernel.
Linked: TypeAlias = Callable[[Mapping[str, HostStep]], Launcher]


class Device(ABC):
    """Allocates memory, and loads and runs kernels."""

    name: str  # for messages

    @abstractmethod
    def kernel_cache(self, options: Options) -> KernelCache[Any]:
        """Returns the code generator for this device and these options."""

    @abstractmethod
    def load(self, compiled: Compiled, threads: int) -> Mapping[str, Any]:
        """Loads compiled code, and returns a kernel that can run for each key."""

    @abstractmethod
    def link(self, program: Program, kernels: Mapping[str, Any]) -> Linked:
        """Works out once whatever all launchers of a program can share."""

    @abstractmethod
    def run_host(self, op: HostPrimitive, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Runs a host primitive on arrays in this device's memory."""

    @abstractmethod
    def usable_bytes(self, held: float = math.inf) -> float:
        """The most memory that a step could get, if it has `held` bytes of it already."""

    @abstractmethod
    def release_memory(self) -> None:
        """Hands back to the system what has been freed, before a large step allocates."""

    @abstractmethod
    def _allocate(self, size: int) -> Memory: ...

    def allocate(self, size: int) -> Memory:
        """Allocates uninitialised bytes, aligned as offsets in an arena are."""
        try:
            return self._allocate(size)
        except (MemoryError, ValueError):
            raise Error(
                f"cannot allocate {format_bytes(size)} on {self.name}; set a budget with "
                "refold.options(memory=...)"
            ) from None

    def zeros(self, type: TensorType) -> Memory:
        if min(type.shape, default=0) < 0:
            raise Error(f"shape {type.shape} has a negative size")
        block = self.allocate(type.nbytes)
        block.fill(0)
        return cast(Memory, typed(block, type))
