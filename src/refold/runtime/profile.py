"""Times the kernels of a step one by one."""

import time

from refold.runtime.device import Device, Launcher
from refold.runtime.executable import LinkedProgram
from refold.runtime.frame import Frame
from refold.runtime.program import LoopProgram, Section


def time_kernels(frame: Frame, repeats: int) -> list[float]:
    """The least seconds that each of `plan.steps` takes. Runs whole steps, with their effects."""
    frame.run()
    return _time(frame.executable.linked, frame.launcher, frame.executable.device, repeats)


def _time(linked: LinkedProgram, launcher: Launcher, device: Device, repeats: int) -> list[float]:
    """The least seconds that each kernel of a program takes, those inside its loops included."""
    instructions = linked.program.instructions
    numbers = [n for n, x in enumerate(instructions) if x.section is not Section.PACK]
    runs = [launcher.sequence((number,)) for number in numbers]
    least = [float("inf")] * len(numbers)
    for _ in range(repeats):
        for position, run in enumerate(runs):
            start = time.perf_counter()
            run()
            least[position] = min(least[position], time.perf_counter() - start)

    seconds: list[float] = []
    for number, spent in zip(numbers, least, strict=True):
        if loop := linked.program.loops.get(key := instructions[number].key):
            parts = _time_iteration(loop, linked.bodies[key][0], device, repeats)
            total = sum(parts)
            seconds += [spent * part / total for part in parts]
        else:
            seconds.append(spent)
    return seconds


def _time_iteration(
    loop: LoopProgram, body: LinkedProgram, device: Device, repeats: int
) -> list[float]:
    """Times the kernels of a loop's body on zeros.

    A loop runs as one instruction, whose time is shared out in these proportions.
    """
    sizes = {
        home: operand.rows * operand.widths[0] or operand.size  # a slice, or all if not sliced
        for home, operand in zip(loop.homes, loop.operands, strict=True)
    }
    memories = [device.allocate(sizes[home]) for home in sorted(sizes)]
    for memory in memories:
        memory.fill(0)
    launcher = body.launcher()
    launcher.point_at([*memories, device.allocate(body.program.arena_bytes)])
    return _time(body, launcher, device, repeats)
