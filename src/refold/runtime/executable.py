"""A compiled step. Nothing in it changes, so any number of frames and threads may share one."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from refold.ir.step import Signature
from refold.plan import Plan
from refold.runtime.device import Device, HostStep, Launcher
from refold.runtime.loops import LoopLayout, LoopRunner
from refold.runtime.program import HostCall, Program, Section
from refold.runtime.tensors import Memory, Storage, Tensor, typed


class EntryPoint(NamedTuple):
    """One way to call an executable: the instructions that run, and the tensors they write."""

    interruptible: tuple[int, ...]
    committing: tuple[int, ...]  # from the first that commits onwards; Ctrl-C waits for these
    writes: tuple[int, ...]


class Packer(NamedTuple):
    """An instruction that fills a derived buffer."""

    buffer: int  # its position in `Program.derived`
    instruction: int


class LinkedProgram:
    """A program joined to its loaded kernels, from which each arena gets a launcher."""

    def __init__(self, program: Program, kernels: Mapping[str, Any], device: Device) -> None:
        self.program = program
        self._linked = device.link(program, kernels)
        self._hosts = {k: partial(_call_host, x, device) for k, x in program.host_calls.items()}
        self._layouts = {key: LoopLayout(loop) for key, loop in program.loops.items()}
        self.bodies = {
            key: [LinkedProgram(body, kernels, device) for body, _ in loop.iterations]
            for key, loop in program.loops.items()
        }

    def launcher(self) -> Launcher:
        steps: dict[str, HostStep] = dict(self._hosts)
        for key, bodies in self.bodies.items():
            steps[key] = LoopRunner(self._layouts[key], [body.launcher() for body in bodies])
        return self._linked(steps)


class Executable:
    """A compiled step with its kernels loaded on a device. A `Frame` runs it."""

    def __init__(
        self,
        plan: Plan,
        signature: Signature,
        program: Program,
        kernels: Mapping[str, Any],
        device: Device,
    ) -> None:
        self.plan, self.signature, self.program, self.device = plan, signature, program, device
        self.linked = LinkedProgram(program, kernels, device)
        self.constants = [Tensor(device.zeros(x.type), Storage()) for x in program.constants]
        for tensor, constant in zip(self.constants, program.constants, strict=True):
            tensor.memory[...] = constant.reference()

        forward, backward = tuple(signature.writes.forward), tuple(signature.writes.backward)
        self.replay = self._entry(forward, Section.FORWARD)
        self.forward = self._entry(forward, Section.FORWARD, Section.UPDATE)
        self.backward = self._entry(backward, Section.BACKWARD, Section.COMMIT)
        self.forward_backward = self._entry(forward + backward, *set(Section) - {Section.PACK})

        first = signature.tensor_count + len(program.constants)
        self.packers = [
            Packer(home - first, number)
            for number, instruction in enumerate(program.instructions)
            if instruction.section is Section.PACK
            for home, _ in instruction.arguments
            if home >= first
        ]

    def _entry(self, writes: tuple[int, ...], *sections: Section) -> EntryPoint:
        """The entry point that runs the instructions of these sections."""
        every = [instruction.section for instruction in self.program.instructions]
        numbers = tuple(number for number, section in enumerate(every) if section in sections)
        commits = (at for at, number in enumerate(numbers) if every[number] is Section.COMMIT)
        first = next(commits, len(numbers))
        return EntryPoint(numbers[:first], numbers[first:], writes)


def _call_host(call: HostCall, device: Device, blocks: Sequence[Memory]) -> None:
    """Runs a host primitive, given the bytes from each of its arguments on."""
    arrays = list(map(typed, blocks, (*call.inputs, *call.outputs)))
    count = len(call.inputs)
    with np.errstate(all="ignore"):
        device.run_host(call.op, arrays[:count], arrays[count:])
