"""Runs a loop node: its compiled body, pointed at one slice after another."""

from collections.abc import Sequence
from dataclasses import dataclass

from refold.runtime.device import Launcher
from refold.runtime.program import LoopProgram
from refold.runtime.tensors import Memory


@dataclass
class _Cursor:
    """An operand's bytes as rows, from each of which a slice takes the next few."""

    rows: Memory
    slot: Memory  # where a slice lies together, if there are several rows
    at: int = 0

    def advance(self, width: int) -> tuple[Memory, Memory]:
        """The next slice, and the memory that the body sees for it."""
        part = self.rows[:, self.at : self.at + width]
        self.at += width
        seen = self.slot[: part.size].reshape(part.shape) if self.slot.size else part
        return part, seen


@dataclass(frozen=True)
class LoopRunner:
    """The host step that runs a loop. Its scratch holds the slots, and then the bodies' arena."""

    loop: LoopProgram
    bodies: Sequence[Launcher]

    def __call__(self, blocks: Sequence[Memory]) -> None:
        loop, scratch = self.loop, blocks[-1]
        memories = list(blocks)
        cursors = {}
        for number, (operand, home) in enumerate(zip(loop.operands, loop.homes, strict=True)):
            memory = memories[home] = blocks[number][: operand.size]
            if operand.rows:
                slot, scratch = scratch[: operand.slot_bytes], scratch[operand.slot_bytes :]
                cursors[number] = _Cursor(memory.reshape(operand.rows, -1), slot)
            elif number >= loop.inputs:
                memory.fill(0)
        memories[-1] = scratch
        try:
            for which in range(len(self.bodies)):
                self._iterate(which, memories, cursors)
        finally:  # keeps no arena alive that its owner has outgrown
            for body in self.bodies:
                body.unbind()

    def _iterate(self, which: int, memories: list[Memory], cursors: dict[int, _Cursor]) -> None:
        """Runs every iteration of one body, copying scattered slices in and out of their slots."""
        loop, body = self.loop, self.bodies[which]
        program, times = loop.iterations[which]
        run = body.sequence(tuple(range(len(program.instructions))))
        for _ in range(times):
            parts = {n: c.advance(loop.operands[n].widths[which]) for n, c in cursors.items()}
            for number, (part, seen) in parts.items():
                memories[loop.homes[number]] = seen
                if seen is not part and number < loop.inputs:
                    seen[...] = part
            body.point_at(memories)
            run()
            for number, (part, seen) in parts.items():
                if seen is not part and number >= loop.inputs:
                    part[...] = seen
