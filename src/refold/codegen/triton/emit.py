"""Turns a kernel's phases into Triton launches."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from refold.codegen.loop_nest import Kernel, LoopNest, Loops, Phase, Store
from refold.codegen.scalar import Reduction
from refold.codegen.triton.arithmetic import cast
from refold.codegen.triton.describe import MOST_PROGRAMS, PhaseGroup, in_order
from refold.codegen.triton.expressions import PointBlock, stored_type
from refold.codegen.triton.function import OwnLaunch, TritonFunction
from refold.codegen.triton.reductions import count_lanes, emit_reductions
from refold.codegen.triton.source import POINTS, Term
from refold.codegen.triton.stages import KernelStage, Launch
from refold.ir.dtypes import INT32
from refold.ir.index import Variable
from refold.ir.types import power_of_two

BLOCK = 1024  # elements that a program's 128 threads work on at once
MOST_IN_ORDER = 64  # additions of a scatter. Each takes a barrier, so more are atomic, as in ATen


class _Part(NamedTuple):
    """Code for so many programs, which is yet to be written into a function."""

    programs: int
    write: Callable[[TritonFunction], None]


def emit_kernel(kernel: Kernel) -> Iterator[KernelStage]:
    """Neighbouring parts for a single program share a launch, which costs more than they do."""
    for is_small, parts in itertools.groupby(
        _parts(kernel), lambda part: isinstance(part, _Part) and part.programs == 1
    ):
        if is_small:
            yield _launch(kernel, [part for part in parts if isinstance(part, _Part)])
        else:
            yield from (_launch(kernel, [x]) if isinstance(x, _Part) else x for x in parts)


def _parts(kernel: Kernel) -> Iterator[_Part | KernelStage]:
    for part in in_order(kernel):
        if not isinstance(part, PhaseGroup):
            yield part.stage
        elif isinstance(first := part.phases[0].body[0], OwnLaunch):
            yield _own(kernel, part.phases[0], first)
        elif part.spread:
            (phase,) = part.phases
            yield from (_spread(phase, nest) for nest in _nests(phase))
        else:
            yield _tiled(part.phases)


def _launch(kernel: Kernel, parts: Sequence[_Part]) -> Launch:
    function = TritonFunction(kernel)
    for number, part in enumerate(parts):
        if number:
            function.code.barrier()
        part.write(function)
    return function.launch(parts[0].programs)


def _nests(phase: Phase) -> list[Loops]:
    return [nest.build() for nest in phase.body if isinstance(nest, LoopNest)]


def _own(kernel: Kernel, phase: Phase, launch: OwnLaunch) -> Launch:
    function, program = TritonFunction(kernel), Variable("program", phase.chunks)
    launch.write(
        function.block().bind(program, function.program).counting(phase.grid, program.index)
    )
    return function.launch(phase.chunks)


def _tiled(phases: Sequence[Phase]) -> _Part:
    """Each program takes its tiles through every nest of the phases."""
    first = phases[0]
    programs = min(first.chunks, MOST_PROGRAMS) if first.private_bytes else first.chunks
    owner, rounds = Variable("program", programs), Variable("round", -(-first.chunks // programs))
    nests = [(phase, nest) for phase in phases for nest in _nests(phase)]

    def write(function: TritonFunction) -> None:
        code = function.code
        with code.loop(rounds.extent) as counter:
            for number, (phase, nest) in enumerate(nests):
                if number or rounds.extent > 1:
                    code.barrier()
                block = function.block(phase.private_bytes, owner.index)
                block = block.bind(owner, function.program).bind(rounds, counter)
                block = block.counting(phase.grid, rounds.index * programs + owner.index)
                loops, step, shape = _divide(nest, nest.loops)
                with code.loop(step.extent) as at:
                    _emit_points(replace(block, shape=shape).bind(step, at), nest, loops, step)

    return _Part(programs, write)


def _spread(phase: Phase, nest: Loops) -> _Part:
    """Deals the points of a single nest, in all tiles, out to programs."""
    (tile,) = phase.grid
    loops, step, shape = _divide(nest, (tile, *nest.loops))

    def write(function: TritonFunction) -> None:
        block = replace(function.block(phase.private_bytes, tile.index), shape=shape)
        _emit_points(block.bind(step, function.program), nest, loops, step)

    return _Part(step.extent, write)


def _in_turn(store: Store, loops: Sequence[Variable]) -> Sequence[Variable]:
    """The loops that do not run in parallel. Narrow types have no atomic addition."""
    if store.adds and store.buffer.dtype.itemsize < 4:
        return loops
    is_short = math.prod(loop.extent for loop in store.in_order) <= MOST_IN_ORDER
    return store.in_order if is_short else ()


def _divide(
    nest: Loops, loops: Sequence[Variable]
) -> tuple[list[Variable], Variable, tuple[int, ...]]:
    """The loops whose points go into blocks, a counter of those blocks, and their shape."""
    first = nest.stores[0]
    parallel = [loop for loop in loops if loop not in _in_turn(first, nest.loops)]
    points = math.prod(loop.extent for loop in parallel)
    lanes = count_lanes(first.value) if isinstance(first.value, Reduction) else 1
    size = min(power_of_two(points), BLOCK // lanes)
    shape = (size, lanes) if lanes > 1 else (size,)
    return parallel, Variable("step", -(-points // size)), shape


def _emit_points(block: PointBlock, nest: Loops, loops: Sequence[Variable], step: Variable) -> None:
    """Emits a nest's stores for the block of points numbered `step`."""
    code, size = block.code, block.shape[0]
    point = Variable("point", size)
    numbers = f"tl.arange(0, {size})"
    if len(block.shape) > 1:
        numbers += "[:, None]"
    number = step.index * size + point.index
    block = block.bind(point, code.let(numbers, INT32, axes=POINTS))
    block = block.counting(loops, number)

    serial = _in_turn(nest.stores[0], nest.loops)
    iteration = Variable("iteration", math.prod(loop.extent for loop in serial))
    with code.loop(iteration.extent) as counter:
        block = block.bind(iteration, counter).counting(serial, iteration.index)
        block = replace(block, limits=block.limits + block.resolve_guards(nest.guards))
        reductions = [store.value for store in nest.stores if isinstance(store.value, Reduction)]
        values = (
            emit_reductions(block, reductions)
            if reductions
            else [block.value(s.value) for s in nest.stores]
        )
        for store, value in zip(nest.stores, values, strict=True):
            _emit_store(block, store, value, atomic=store.adds and not serial)
        if iteration.extent > 1:
            code.barrier()


def _emit_store(block: PointBlock, store: Store, value: Term, atomic: bool) -> None:
    buffer, offset = store.buffer, block.resolve(store.offset)
    if store.adds and not atomic:
        value = block.apply("add", [block.load(buffer, offset), value], buffer.dtype)
    mask = block.holds(block.limits)
    pointer, at = block.address(buffer, offset, POINTS)
    value = cast(block.code, value, stored_type(buffer.dtype))
    arguments = f"{pointer} + {at}, {value}"
    if mask is not None:
        arguments += f", {mask}"
    block.code.write(
        f'tl.atomic_add({arguments}, sem="relaxed")' if atomic else f"tl.store({arguments})"
    )
