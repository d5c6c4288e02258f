"""Emits reductions. The reductions of one nest share their loops, and so their loads."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce

from refold.codegen.cpu.builder import Local, Register
from refold.codegen.cpu.expressions import Point
from refold.codegen.cpu.vectorize import FOLD_VECTORS, Jam
from refold.codegen.scalar import Apply, Immediate, Load, Reduction, Scalar, apply, variables_of
from refold.ir.index import Variable
from refold.ir.types import power_of_two

MOST_UNROLLED = 9  # terms


def emit_reductions(
    point: Point, reductions: Sequence[Reduction], jam: Jam | None
) -> list[Register]:
    """Emits the reductions, and returns the value of each, for each unrolled copy in turn."""
    code, loops = point.code, reductions[0].loops
    copies = list(itertools.product(point.copies(jam), reductions))
    masks = [_masks(reduction, factor) for reduction in reductions for factor in reduction.factors]

    def begin(lanes: int) -> list[Local]:
        return [code.cell(code.constant(f.start.value, f.dtype, lanes)) for _, f in copies]

    def advance(at: Point, totals: Sequence[Local]) -> None:
        """Adds the terms at a point, unless masks say that all of them are zero."""
        shared = {at.along, jam and jam.loop}  # the iterations that go side by side
        tests = [[x for x in own if shared.isdisjoint(variables_of(x))] for own in masks]
        if not all(tests):
            add_terms(at, totals)
            return
        counts = reduce(partial(apply, "bit_or"), dict.fromkeys(own[0] for own in tests))
        with code.when(at.value(counts)), code.region():
            add_terms(replace(at), totals)  # a new point, which has emitted nothing yet

    def add_terms(at: Point, totals: Sequence[Local]) -> None:
        terms = itertools.product(at.copies(jam), reductions)
        for (place, reduction), total in zip(terms, totals, strict=True):
            term = [*map(place.value, reduction.factors)]
            if len(term) == 2:
                total.set(at.apply("fma", [*term, total.get()], reduction.dtype))
            else:
                total.set(at.apply(reduction.function, [total.get(), *term], reduction.dtype))

    if not reductions[0].in_lanes:
        totals = begin(point.lanes)
        if jam is not None and loops and loops[-1].extent > MOST_UNROLLED:
            for outer in _points(point, loops[:-1], 1):
                for inner in outer.vectors(loops[-1], 1, reductions):
                    advance(inner, totals)
        else:
            for inner in _points(point, loops, MOST_UNROLLED):
                advance(inner, totals)
        return [total.get() for total in totals]

    lanes = FOLD_VECTORS * point.target.vector_bytes // 4
    length = loops[-1].extent
    counts = [lanes, length % lanes] if length >= lanes else [length]
    totals_of = {count: begin(power_of_two(count)) for count in counts if count}
    for outer in _points(point, loops[:-1], 1):
        for inner in outer.vectors(loops[-1], lanes, reductions):
            advance(inner, totals_of[inner.count])
    return [
        _across_lanes(
            point, reduction, {n: totals[number].get() for n, totals in totals_of.items()}
        )
        for number, (_, reduction) in enumerate(copies)
    ]


def _masks(reduction: Reduction, factor: Scalar) -> list[Scalar]:
    """The stored bools that make a sum's factor zero where they are false, as in a dead row."""
    found: list[Scalar] = []
    while reduction.function == "add" and isinstance(factor, Apply) and factor.function == "select":
        condition, factor, other = factor.arguments
        if not isinstance(other, Immediate) or other.value != 0:
            break
        if isinstance(condition, Load):
            found.append(condition)
    return found


def _points(point: Point, loops: Sequence[Variable], most_unrolled: int) -> Iterator[Point]:
    """Runs the caller's loop body at each point, unrolling the innermost loops."""
    rolled = next(
        n for n in range(len(loops) + 1) if math.prod(v.extent for v in loops[n:]) <= most_unrolled
    )
    with ExitStack() as stack:
        for loop in loops[:rolled]:
            point = point.bind(loop, stack.enter_context(point.code.loop(0, loop.extent)))
        for iterations in itertools.product(*[range(loop.extent) for loop in loops[rolled:]]):
            inner = point
            for loop, iteration in zip(loops[rolled:], iterations, strict=True):
                inner = inner.fix(loop, iteration)
            yield inner


def _across_lanes(point: Point, reduction: Reduction, vectors: dict[int, Register]) -> Register:
    """Reduces vectors to one scalar. Each is keyed by the number of its lanes that count."""
    code, lanes = point.code, power_of_two(max(vectors))
    used = [code.shuffle(vector, vector, range(count)) for count, vector in vectors.items()]
    total, *rest = [code.widen(vector, lanes, reduction.start.value) for vector in used]
    for vector in rest:
        total = point.apply(reduction.function, [total, vector], reduction.dtype)
    while (half := total.lanes // 2) > 0:
        halves = [code.shuffle(total, total, range(at, at + half)) for at in (0, half)]
        total = point.apply(reduction.function, halves, reduction.dtype)
    return total
