"""Emits reductions. The reductions of one nest share their loops, and so their loads.

A reduction's order follows from its length alone: its terms are dealt round so many lanes, and
neighbouring lanes are then combined in pairs. `tl.sum` would follow the layout that Triton picks,
which varies with what is fused, and so would the bits.
"""

import math
from collections.abc import Sequence

from refold.codegen.scalar import Reduction
from refold.codegen.triton.arithmetic import cast
from refold.codegen.triton.expressions import PointBlock, stored_type
from refold.codegen.triton.source import LANES, POINTS, Term
from refold.ir.dtypes import BOOL, INT32
from refold.ir.index import Guard, Index, Variable
from refold.ir.types import power_of_two

MOST_UNROLLED = 32  # terms
MOST_LANES = 1024
MOST_STRIDED_LANES = 128  # which leaves a block enough neighbouring points to fill a memory sector
TERMS_TO_A_LANE = 8


def count_lanes(reduction: Reduction) -> int:
    """The number of lanes that a reduction's terms are dealt round."""
    terms = math.prod(loop.extent for loop in reduction.loops)
    if reduction.in_lanes:
        return min(power_of_two(terms), MOST_LANES)
    if terms <= MOST_UNROLLED:
        return 1
    return min(power_of_two(terms // TERMS_TO_A_LANE), MOST_STRIDED_LANES)


def emit_reductions(block: PointBlock, reductions: Sequence[Reduction]) -> list[Term]:
    code = block.code
    loops = reductions[0].loops
    lanes = count_lanes(reductions[0])
    terms = math.prod(loop.extent for loop in loops)
    starts = [block.value(reduction.start) for reduction in reductions]

    def advance(outer: PointBlock, number: Index, totals: list[Term]) -> list[Term]:
        at = outer.counting(loops, number)
        exists = at.holds([Guard(number, terms)])
        advanced = []
        for reduction, total in zip(reductions, totals, strict=True):
            factors = [at.value(factor) for factor in reduction.factors]
            if len(factors) == 2:
                new = at.apply("fma", [*factors, total], reduction.dtype)
            else:
                new = at.apply(reduction.function, [total, *factors], reduction.dtype)
            if exists is not None:
                new = at.apply("select", [exists, new, total], reduction.dtype)
            advanced.append(new)
        return advanced

    if lanes == 1:
        for number in range(terms):
            starts = advance(block, Index({}, number), starts)
        return starts

    iteration, lane = Variable("iteration", -(-terms // lanes)), Variable("lane", lanes)
    block = block.bind(lane, code.let(f"tl.arange(0, {lanes})[None, :]", INT32, axes=LANES))
    blocks = [block.repeated(start, POINTS | LANES) for start in starts]
    totals = [code.variable(str(start), start.dtype, start.axes) for start in blocks]
    with code.loop(iteration.extent) as counter:
        advanced = advance(
            block.bind(iteration, counter), iteration.index * lanes + lane.index, totals
        )
        for total, new in zip(totals, advanced, strict=True):
            code.write(f"{total} = {new}")
    totals = [code.variable(str(x), x.dtype, x.axes) for x in totals]  # see `variable`
    return [
        _across_lanes(block, reduction, total)
        for reduction, total in zip(reductions, totals, strict=True)
    ]


def _across_lanes(block: PointBlock, reduction: Reduction, total: Term) -> Term:
    """Combines the lanes of a reduction into one value for each point."""
    code = block.code
    points, lanes = block.shape

    def reduced(x: Term, combine: str) -> Term:
        return code.variable(f"tl.reduce({x}, 1, {combine}, keep_dims=True)", x.dtype, POINTS)

    if reduction.function in ("maximum", "minimum"):  # any order gives the same
        combine = reduction.function.upper()
        x = cast(code, total, stored_type(reduction.dtype))
        if reduction.dtype.kind != "f":
            return cast(code, reduced(x, combine), reduction.dtype)
        is_nan = block.apply("not_equal", [x, x], BOOL)  # which Triton's would skip
        best = reduced(
            block.apply("select", [is_nan, block.value(reduction.start), x], x.dtype), combine
        )
        any_nan = cast(code, reduced(cast(code, is_nan, INT32), "MAXIMUM"), BOOL)
        return block.apply("select", [any_nan, code.constant(math.nan, x.dtype), best], x.dtype)
    while lanes := lanes // 2:
        pairs = f"tl.reshape({total}, [{points}, {lanes}, 2])"
        if reduction.function == "add":
            total = code.variable(f"tl.reduce({pairs}, 2, ADD)", reduction.dtype, POINTS)
        else:
            code.write(f"{total}a, {total}b = tl.split({pairs})")
            total = code.variable(f"{total}a * {total}b", reduction.dtype, POINTS)
    return total
