"""Steps that run in Python, between native kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refold.ir.graph import Node
from refold.ir.host import HostPrimitive
from refold.ir.loop import Loop
from refold.ir.types import Array, TensorType
from refold.memory import ALIGNMENT
from refold.runtime.cpu.program import Arena, HostStep, Program


@dataclass(frozen=True)
class PlainTensor:
    _array: Array
    _version: int | None = None


def _typed(memory: Array, type: TensorType) -> Array:
    return memory[: type.nbytes].view(type.dtype).reshape(type.shape)


def _operands(node: Node, memory: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    types = [value.type for value in (*node.inputs, *node.outputs)]
    arrays = [_typed(block, type) for block, type in zip(memory, types, strict=False)]
    return arrays[: len(node.inputs)], arrays[len(node.inputs) :]


def primitive_step(node: Node, op: HostPrimitive) -> HostStep:
    def run(memory: Sequence[Array]) -> None:
        with np.errstate(all="ignore"):
            op.run(*_operands(node, memory))

    return run


def slot_sizes(loop: Loop) -> list[int]:
    """The scratch that holds one slice of each sliced input, and each result of the body."""
    sliced = [
        x for x, axis in zip(loop.body.parameters, loop.sliced, strict=True) if axis is not None
    ]
    return [-(-x.type.nbytes // ALIGNMENT) * ALIGNMENT for x in (*sliced, *loop.body.results)]


def loop_step(node: Node, loop: Loop, body: Program, arena: Arena) -> HostStep:
    """Runs the compiled `body`, whose `arena` is what the slots leave of the step's scratch."""

    def run(memory: Sequence[Array]) -> None:
        inputs, outputs = _operands(node, memory)
        *slots, rest = np.split(memory[-1], np.cumsum(slot_sizes(loop)))
        arguments = [
            whole if axis is None else _typed(slots.pop(0), x.type)
            for x, whole, axis in zip(loop.body.parameters, inputs, loop.sliced, strict=True)
        ]
        results = [_typed(slot, y.type) for slot, y in zip(slots, loop.body.results, strict=True)]
        arena.adopt(rest)
        body.bind([PlainTensor(array) for array in (*arguments, *results)])

        def turn(parts: Sequence[Array]) -> Sequence[Array]:
            for argument, part in zip(arguments, parts, strict=True):
                if argument is not part:
                    argument[...] = part
            body.run()
            return results

        try:
            loop.iterate(turn, inputs, outputs)
        finally:  # keeps no arena alive that its owner has outgrown
            body.bind(())
            arena.adopt(np.empty(0, "uint8"))

    return run
