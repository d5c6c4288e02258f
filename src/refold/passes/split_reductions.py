"""Splits long reductions into blocks, and a reduction of the blocks' results.

Blocks run in parallel, stay in the cache, and keep the rounding error of a sum small. They follow
from the shape alone, so a sum has the same bits however it is fused, and on any number of threads.
"""

import math
from dataclasses import replace

from refold.ir.graph import Graph, Node, Stage, Value
from refold.ir.reductions import Reduce
from refold.ir.types import divisors
from refold.ir.views import pad, reshape, transpose
from refold.ir.windows import LARGE_PICTURE
from refold.passes.simplify import simplify

BLOCK_ELEMENTS = 16384
LONGEST_ROW = 32768
FEWEST_ROWS = 64  # in a block of a column sum, so that the blocks' results are few
FEWEST_ALONG_ROWS = 2048  # elements, where a sum along vectors must end in a sum across one
MOST_BLOCKS = 4096  # that are summed in one go


def split_reductions(graph: Graph, stage: Stage) -> Graph:
    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if isinstance(node.op, Reduce) and is_long(node):
            return reshape(
                _blocked(node.op, inputs, by_rows=stage is Stage.FORWARD), node.outputs[0].shape
            )
        return None

    def is_long(node: Node) -> bool:
        is_ours = isinstance(node.op, Reduce) and node.origin.stage is stage
        return is_ours and node.inputs[0].size >= 2 * FEWEST_ROWS * node.outputs[0].size

    return simplify(graph.rewrite(visit)) if any(map(is_long, graph.nodes)) else graph


def _blocked(
    op: Reduce, factors: tuple[Value, ...], most_rows: int = 0, by_rows: bool = False
) -> Value:
    """Reduces block by block, and then the blocks' results.

    Fewer than `most_rows` rows are one block. With `by_rows`, no block takes from two rows of a
    large picture, which a strip might part.
    """
    shape = factors[0].shape
    long = [axis for axis, size in enumerate(shape) if size > 1]
    along = [axis for axis in long[-1:] if axis in op.axes]  # the axis that vectors run along
    outer = [axis for axis in long if axis in op.axes and axis not in along]
    rows, row = math.prod(shape[a] for a in outer), math.prod(shape[a] for a in along)

    if row > LONGEST_ROW:
        size = _block_size([row], BLOCK_ELEMENTS // 4)
        cut = [_cut(op, reshape(x, shape[: along[0] + 1]), along[0], size) for x in factors]
        partial = replace(op, axes=(along[0] + 1,))(*cut)
        return _blocked(replace(op, axes=(*outer, along[0])), (partial,), MOST_BLOCKS)

    fewest = -(-FEWEST_ALONG_ROWS // row) if along else FEWEST_ROWS
    target = max(fewest, min(BLOCK_ELEMENTS * rows // factors[0].size, 16 * fewest))
    if rows < max(2 * target, most_rows):
        return op(*factors)
    size = _block_size([shape[axis] for axis in outer], target)
    pixels = [shape[axis] for axis in outer if axis]
    line = math.prod(pixels[1:])
    is_picture = math.prod(pixels) * row >= LARGE_PICTURE and line * row >= FEWEST_ROWS
    if by_rows and pixels and is_picture and line % size:
        sizes = [n for n in divisors(line) if n * row >= FEWEST_ROWS]
        size = min(sizes, key=lambda n: abs(math.log2(n / target)))
    others = [axis for axis in range(len(shape)) if axis not in outer]
    flat = (rows, *[shape[axis] for axis in others])
    cut = [_cut(op, reshape(transpose(x, outer + others), flat), 0, size) for x in factors]
    partial = replace(op, axes=(1, *[2 + others.index(axis) for axis in along]))(*cut)
    return _blocked(replace(op, axes=(0,)), (partial,), MOST_BLOCKS)


def _block_size(sizes: list[int], target: int) -> int:
    """Chooses a block size near `target`, for axes of these sizes.

    Best is a size that ends where one of the axes does. One that straddles steps of the first axis,
    which is usually the batch, would keep that from being streamed.
    """

    def misfit(size: int) -> float:
        aligned = all(
            size % inner == 0 or inner % size == 0
            for inner in (math.prod(sizes[axis:]) for axis in range(len(sizes)))
        )
        straddles = len(sizes) > 1 and math.prod(sizes[1:]) % size > 0
        cost = abs(math.log2(size / target))
        if not aligned:
            cost += 1
        if straddles:
            cost += 2
        return cost

    total = math.prod(sizes)
    best = min(divisors(total), key=misfit)
    return best if misfit(best) < 3.5 and best < total else target


def _cut(op: Reduce, x: Value, axis: int, size: int) -> Value:
    """Splits an axis into blocks of `size`, padding the last."""
    x = pad(x, axis, 0, -x.shape[axis] % size, op.identity(x.dtype))
    return reshape(x, (*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :]))
