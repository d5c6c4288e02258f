"""Passes on grouped products: adapters on a stack of experts, and devices without the kernel."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from refold.ir.contractions import MatMul, swap_last
from refold.ir.dtypes import FLOAT64
from refold.ir.elementwise import add, multiply
from refold.ir.graph import Graph, Node, Value
from refold.ir.grouped import Grouped, GroupedMatMul
from refold.ir.views import Broadcast, Fill, Reshape, Transpose
from refold.target import Target


class _Term(NamedTuple):
    """A product of stacks of matrices, times some scalars."""

    matrices: tuple[Value, ...]
    scalars: tuple[Value, ...] = ()


def keep_adapters_apart(graph: Graph) -> Graph:
    """Rewrites `x @ (w + a @ b * s)`, for groups of rows, as `x @ w + x @ a @ b * s`.

    The sum is as large as all the experts, and so is its gradient.
    """

    def applies(node: Node) -> bool:
        terms = _terms(node.inputs[1]) if isinstance(node.op, GroupedMatMul) else ()
        return any(len(term.matrices) > 1 for term in terms)

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if not applies(node):
            return None
        x, stack, *groups = inputs

        def applied(term: _Term) -> Value:
            y = reduce(lambda rows, matrices: node.op(rows, matrices, *groups), term.matrices, x)
            return reduce(multiply, [_as_scalar(scalar) for scalar in term.scalars], y)

        return reduce(add, map(applied, _terms(stack)))

    return graph.rewrite(visit) if any(map(applies, graph.nodes)) else graph


def _terms(stack: Value) -> list[_Term]:
    """Writes a stack of matrices as a sum, in which each product of low rank stands apart."""
    op, inputs, found = stack.op, stack.node.inputs, list[_Term]()
    if type(op) is MatMul and 2 * inputs[0].shape[-1] <= min(stack.shape[-2:]):
        found = [_Term(inputs)]
    elif op == Transpose((0, 2, 1)):
        found = [_Term(tuple(map(swap_last, x[::-1])), scalars) for x, scalars in _terms(inputs[0])]
    elif op == add:
        found = [*_terms(inputs[0]), *_terms(inputs[1])]
    elif op == multiply and _is_scalar(inputs[1]):
        found = [_Term(x, (*scalars, inputs[1])) for x, scalars in _terms(inputs[0])]
    return found if any(len(term.matrices) > 1 for term in found) else [_Term((stack,))]


def _is_scalar(x: Value) -> bool:
    return isinstance(x.op, Fill) or (isinstance(x.op, Broadcast) and x.node.inputs[0].size == 1)


def _as_scalar(x: Value) -> Value | float:
    return x.op.value if isinstance(x.op, Fill) else Reshape(())(x.node.inputs[0])


def spell_out_groups(graph: Graph, target: Target) -> Graph:
    """A GPU's kernel has no float64. There, all the rows are multiplied by every group."""

    def applies(node: Node) -> bool:
        return isinstance(node.op, Grouped) and node.outputs[0].dtype == FLOAT64

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | Sequence[Value] | None:
        return node.op.expand(*inputs) if isinstance(node.op, Grouped) and applies(node) else None

    return (
        graph.rewrite(visit)
        if target.library_products and any(map(applies, graph.nodes))
        else graph
    )
