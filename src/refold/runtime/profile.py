"""Times the kernels of a program one by one."""

import time

from refold.runtime.frame import Arena, Frame, PlainTensor
from refold.runtime.loops import link
from refold.runtime.program import LoopProgram, Section


def time_kernels(program: Frame, repeats: int) -> list[float]:
    """The least seconds that each of `plan.steps` takes. Runs whole steps, with their effects."""
    program.run()
    listing = program.listing
    numbers = [n for n, call in enumerate(listing.calls) if call.role != Section.PREPARE]
    pieces = [program.gather([number]) for number in numbers]
    least = [float("inf")] * len(numbers)
    for _ in range(repeats):
        for position, piece in enumerate(pieces):
            start = time.perf_counter()
            program.run_gathered(piece)
            least[position] = min(least[position], time.perf_counter() - start)

    seconds: list[float] = []
    for number, spent in zip(numbers, least, strict=True):
        if loop := listing.loops.get(listing.calls[number].key):
            parts = _time_iteration(program, loop, repeats)
            whole = sum(parts)
            seconds += [spent * part / whole for part in parts]
        else:
            seconds.append(spent)
    return seconds


def _time_iteration(program: Frame, loop: LoopProgram, repeats: int) -> list[float]:
    """A loop runs as one call. Its time is shared out as one iteration, on zeros, spends it."""
    runtime = program.arena.runtime
    arrays = [runtime.allocate(x.rows * x.widths[0] if x.rows else x.size) for x in loop.operands]
    for array in arrays:
        array.fill(0)
    body = link(program.plan, loop.iterations[0][0], program.code, Arena(runtime))
    body.bind([PlainTensor(array) for array in arrays])
    return time_kernels(body, repeats)
