"""Runs a loop node: its compiled body, pointed at one slice after another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from refold.plan import Plan
from refold.runtime.device import Device, HostStep, Memory
from refold.runtime.frame import Arena, Frame, PlainTensor
from refold.runtime.program import LoopProgram, Program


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
        return part, self.slot[: part.size].reshape(part.shape) if self.slot.size else part


def link(plan: Plan, listing: Program, code: Mapping[str, object], arena: Arena) -> Frame:
    """The program, given the code of its kernels and host steps, those in loops included."""
    runtime = arena.runtime
    loops = {key: _loop_step(plan, loop, code, runtime) for key, loop in listing.loops.items()}
    return runtime.program(plan, listing, {**code, **loops}, arena)


def _loop_step(
    plan: Plan, loop: LoopProgram, code: Mapping[str, object], runtime: Device
) -> HostStep:
    arena = Arena(runtime)
    bodies = [link(plan, body, code, arena) for body, _ in loop.iterations]

    def run(memory: Sequence[Memory]) -> None:
        arrays = [
            block[: operand.size] for block, operand in zip(memory, loop.operands, strict=False)
        ]
        scratch, cursors = memory[-1], {}
        for number, operand in enumerate(loop.operands):
            if operand.rows:
                slot, scratch = scratch[: operand.slot_bytes], scratch[operand.slot_bytes :]
                cursors[number] = _Cursor(arrays[number].reshape(operand.rows, -1), slot)
            elif number >= loop.inputs:
                arrays[number].fill(0)
        arena.adopt(scratch)
        try:
            for which, (body, (_, times)) in enumerate(zip(bodies, loop.iterations, strict=True)):
                for _ in range(times):
                    parts = {
                        n: c.advance(loop.operands[n].widths[which]) for n, c in cursors.items()
                    }
                    _iteration(body, arrays, parts, loop.inputs)
        finally:  # keeps no arena alive that its owner has outgrown
            arena.empty()
            for body in bodies:
                body.bind(())

    return run


def _iteration(
    body: Frame, arrays: list[Memory], parts: dict[int, tuple[Memory, Memory]], inputs: int
) -> None:
    for number, (part, seen) in parts.items():
        arrays[number] = seen
        if seen is not part and number < inputs:
            seen[...] = part
    body.bind([PlainTensor(array) for array in arrays])
    body.run()
    for number, (part, seen) in parts.items():
        if seen is not part and number >= inputs:
            part[...] = seen
