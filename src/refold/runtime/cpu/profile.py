"""Times the kernels of a program one by one."""

import time
from collections.abc import Mapping

from refold.plan import Plan
from refold.runtime.cpu.listing import LoopListing, Role
from refold.runtime.cpu.loops import link
from refold.runtime.cpu.program import Arena, Code, PlainTensor, Program, allocate


def time_kernels(program: Program, repeats: int) -> list[float]:
    """The least seconds that each of `plan.steps` takes. Runs whole steps, with their effects."""
    program.run()
    listing = program._listing
    numbers = [n for n, call in enumerate(listing.calls) if call.role != Role.PREPARE]
    pieces = [program._tabulate([number]) for number in numbers]
    least = [float("inf")] * len(numbers)
    for _ in range(repeats):
        for position, piece in enumerate(pieces):
            start = time.perf_counter()
            program._run_pieces(piece)
            least[position] = min(least[position], time.perf_counter() - start)

    seconds: list[float] = []
    for number, spent in zip(numbers, least, strict=True):
        if loop := listing.loops.get(listing.calls[number].key):
            parts = _time_turn(program.plan, loop, program._code, repeats)
            whole = sum(parts)
            seconds += [spent * part / whole for part in parts]
        else:
            seconds.append(spent)
    return seconds


def _time_turn(
    plan: Plan, loop: LoopListing, code: Mapping[str, Code], repeats: int
) -> list[float]:
    """A loop runs as one call. Its time is shared out as one turn, on zeros, spends it."""
    arrays = [allocate(x.rows * x.widths[0] if x.rows else x.size) for x in loop.operands]
    for array in arrays:
        array.fill(0)
    body = link(plan, loop.turns[0][0], code, Arena())
    body.bind([PlainTensor(array) for array in arrays])
    return time_kernels(body, repeats)
