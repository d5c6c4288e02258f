"""One call of an executable: its tensors, and the arena that holds what it saves for backward."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

from refold.errors import Error
from refold.ir.step import Results, TensorSlot
from refold.runtime.arena import Arena, DerivedCopy
from refold.runtime.executable import EntryPoint, Executable
from refold.runtime.tensors import Storage, Tensor
from refold.support.text import format_bytes


class Frame:
    """A frame can run again and again, on one thread at a time.

    It takes its tensors as `Arguments` and `Results`, in the groups of the executable's signature.
    Unless they are given, it allocates its results and has an arena of its own.
    """

    def __init__(
        self,
        executable: Executable,
        arguments: Iterable[Tensor],
        results: Iterable[Tensor] | None = None,
        arena: Arena | None = None,
    ) -> None:
        device, slots = executable.device, executable.signature.results
        if results is None:
            results = [Tensor(device.zeros(slot.type), Storage()) for slot in slots]
        self.executable, self.arena = executable, arena or Arena(device)
        self.launcher = executable.linked.launcher()
        self.arena.users.add(self.launcher)
        self._token = object()  # the arena must not keep the frame alive
        self._copies: list[DerivedCopy] = []
        self.is_half_done = False  # a run failed after it had begun to change weights
        self.bind(arguments, results)

    def bind(self, arguments: Iterable[Tensor], results: Iterable[Tensor] | None = None) -> None:
        """Replaces the tensors, as when the outputs' gradients arrive after the forward pass."""
        signature = self.executable.signature
        given = _checked(arguments, signature.arguments, "argument")
        if results is not None:
            checked = _checked(results, signature.results, "result")
            self.results: Results[Tensor] = signature.results.filled_with(checked)
        self._tensors, self._is_stale = [*given, *self.results, *self.executable.constants], True

    @property
    def holds_forward(self) -> bool:
        """Whether the last thing to run in its arena was its own forward pass."""
        return self.arena.holder is self._token

    def forward(self, update_states: bool = True) -> None:
        """Writes the outputs, and leaves in the arena what one `backward` needs."""
        if self.executable.signature.joint:
            raise Error("a joint step cannot stop after its forward pass; call run()")
        self._run(self.executable.forward if update_states else self.executable.replay)
        self.arena.holder = self._token

    def backward(self) -> None:
        """Writes the gradients, using up what `forward` left in the arena."""
        if not self.holds_forward:
            raise Error("backward needs its own forward pass just before it, in the same arena")
        self._run(self.executable.backward)

    def run(self) -> None:
        """The whole step."""
        self._run(self.executable.forward_backward)

    def _run(self, entry: EntryPoint) -> None:
        self.arena.holder = None
        if self._is_stale or not self.launcher.memories:
            self._point()
        try:
            if self.executable.packers:
                self._pack()
            self.launcher.sequence(entry.interruptible)()
            if entry.committing:
                with interrupts_deferred():  # half an update would leave the weights unusable
                    self.is_half_done = True
                    self.launcher.sequence(entry.committing)()
                    self.is_half_done = False
        except MemoryError as error:
            raise Error(
                f"{self.executable.device.name} ran out of memory in a step that was planned to "
                f"need {format_bytes(self.executable.plan.peak_bytes)}; set a lower budget. {error}"
            ) from None
        finally:
            for home in entry.writes:
                self._tensors[home].storage.version += 1

    def _point(self) -> None:
        self.arena.reserve(self.executable.program.arena_bytes)
        if self.executable.program.derived:
            self._copies = self.arena.copies(self.executable, self._tensors)
        memories = [x.memory for group in (self._tensors, self._copies) for x in group]
        self.launcher.point_at([*memories, self.arena.block])
        self._is_stale = False

    def _pack(self) -> None:
        """Packs the weights that have changed since this arena last packed them."""
        derived, stale = self.executable.program.derived, {}
        for which, number in self.executable.packers:
            storage = self._tensors[derived[which].source].storage
            if storage.exposed or self._copies[which].packed_from != (storage, storage.version):
                stale[which, number] = storage, storage.version
        if stale:
            self.launcher.sequence(tuple(sorted({number for _, number in stale})))()
        for (which, _), source in stale.items():
            self._copies[which].packed_from = source


def _checked(given: Iterable[Tensor], expected: Iterable[TensorSlot], what: str) -> list[Tensor]:
    """Checks the type of each tensor, since native code trusts the sizes."""
    tensors, slots = list(given), list(expected)
    if len(tensors) != len(slots):
        raise Error(f"the step takes {len(slots)} {what}s, not {len(tensors)}")
    for (memory, _), (name, type) in zip(tensors, slots, strict=True):
        if memory.size != type.size or memory.dtype != type.dtype or not memory.flags.c_contiguous:
            order = "" if memory.flags.c_contiguous else "scattered "
            raise Error(f"{what} {name!r} must be {type}, not {order}{memory.dtype}{memory.shape}")
    return tensors


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    arrived: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: arrived.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(signal.SIGINT, arrived[0])
