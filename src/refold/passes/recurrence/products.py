"""Makes the matrix products of a scan efficient, though each trip has few rows.

- A product of a scanned value and a weight is done for all trips at once, before the loop.
- In a gradient, so is one that no later trip needs, after the loop. A weight's gradient, which is a
  sum of products over the trips, is then one deep product.
- A product that stays reads a copy of its weight that was packed before the loop.
"""

import itertools
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass, replace

from refold.ir.contractions import MatMul, swap_last
from refold.ir.dtypes import widened
from refold.ir.elementwise import add
from refold.ir.graph import Graph, Node, Value
from refold.ir.recurrence import Recurrence, Source, Use, computed_from
from refold.ir.scanning import varying_values
from refold.ir.views import Reshape, Transpose, pad, reshape, slice_axis
from refold.passes.pack import from_panels, to_panels
from refold.target import CpuTarget, Target

MANY_ROWS = 512  # with which a product runs at nearly its full speed


@dataclass(frozen=True)
class TripCompiler:
    """Makes the loop of a recurrence. `settle` takes its body through the passes of part 2."""

    target: Target
    settle: Callable[[Graph], Graph]

    def forward(self, scan: Recurrence, sources: Collection[Source]) -> dict[Source, Value]:
        """Where a product is done never depends on the sources, so neither do its bits."""
        graph = scan.graph([source.value for source in sources])
        early = {}
        for y in products_with_weights(scan, graph):
            if stack := scan.stack_at_hand(y.node.inputs[0]):
                early[y] = _for_all_trips(y, stack, scan)
        return replace(scan, scanned={**scan.scanned, **early}).run(sources, self._improve)

    def backward(self, scan: Recurrence, sources: Collection[Source]) -> dict[Source, Value]:
        """Takes the products that no later trip needs out of a gradient's loop."""
        graph = scan.graph([source.value for source in sources])
        with_weights = set(products_with_weights(scan, graph))
        terms = {x: _terms(x.value, graph) for x in sources if x.use is Use.SUMMED}
        factors = {
            y: (Source(Use.STACKED, swap_last(y.node.inputs[0])), _stacked_input(y, 1))
            for group in terms.values()
            for y in group
            if _is_shallow_product(y, graph)
        }
        late = {
            x: y
            for x in sources
            if x.use is Use.STACKED
            and (y := _only_reshaped_to(x.value, graph))
            and y in with_weights
        }
        inside = [x for x in sources if x not in terms and x not in late]
        inside += [_stacked_input(y, 0) for y in late.values()]
        for y in itertools.chain(*terms.values()):
            inside += factors.get(y, [Source(Use.SUMMED, y)])
        made = self.forward(scan, inside)

        def total(y: Value) -> Value:
            if y not in factors:
                return made[Source(Use.SUMMED, y)]
            a, b = (_as_rows(made[factor]) for factor in factors[y])
            return MatMul()(swap_last(a), b)

        for source, y in late.items():
            stack = _for_all_trips(y, made[_stacked_input(y, 0)], scan)
            made[source] = scan.without_idle_trips(
                reshape(stack, (scan.length, *source.value.shape))
            )
        totals = {y: total(y) for y in itertools.chain(*terms.values())}
        sums = {x: computed_from([x.value], {y: totals[y] for y in terms[x]})[0] for x in terms}
        return made | sums

    def _improve(self, body: Graph, shared: Collection[Value]) -> Graph:
        if isinstance(self.target, CpuTarget):
            body = _with_packed_weights(body, shared, self.target)
        return self.settle(body)


def products_with_weights(scan: Recurrence, graph: Graph) -> list[Value]:
    """The products, in a part of a scan's body, whose second factor is the same on every trip."""
    return _products(graph, varying_values(graph, [*scan.first, *scan.scanned]))


def _products(graph: Graph, varying: Container[Value]) -> list[Value]:
    products = [node.outputs[0] for node in graph.nodes if _is_product(node.outputs[0])]
    return [y for y in products if y in varying and y.node.inputs[1] not in varying]


def _is_product(y: Value) -> bool:
    return type(y.op) is MatMul and y.rank == 2 and y.dtype.kind == "f"


def _is_shallow_product(y: Value, graph: Graph) -> bool:
    is_computed = y not in graph.parameters
    return is_computed and _is_product(y) and y.node.inputs[0].shape[1] < MANY_ROWS


def _stacked_input(y: Value, position: int) -> Source:
    return Source(Use.STACKED, y.node.inputs[position])


def _as_rows(stack: Value) -> Value:
    return reshape(stack, (stack.shape[0] * stack.shape[1], stack.shape[2]))


def _for_all_trips(y: Value, stack: Value, scan: Recurrence) -> Value:
    """Computes a product with a weight, given its first factor on every trip."""
    (weight,) = computed_from(y.node.inputs[1:], scan.shared)
    return reshape(MatMul()(_as_rows(stack), weight), (scan.length, *y.shape))


def _only_reshaped_to(result: Value, graph: Graph) -> Value | None:
    """The value that a result is a reshape of, unless the trip has another use for it."""
    value, is_free = result, not graph.readers[result]
    while is_free and isinstance(value.op, Reshape) and value not in graph.parameters:
        value = value.node.inputs[0]
        is_free = graph.has_one_use(value)
    return value if is_free else None


def _terms(value: Value, graph: Graph) -> list[Value]:
    """Splits a value into those that it adds and rearranges, as far as that uncovers products."""
    is_linear = value.op == add or isinstance(value.op, Reshape | Transpose)
    if is_linear and value not in graph.parameters:
        terms = [term for x in value.node.inputs for term in _terms(x, graph)]
        if any(_is_shallow_product(term, graph) for term in terms):
            return terms
    return [value]


def _with_packed_weights(body: Graph, shared: Collection[Value], target: CpuTarget) -> Graph:
    """The packing depends on no trip, so it leaves the loop when that is built."""
    varying = varying_values(body, set(body.parameters) - set(shared))
    products = set(_products(body, varying))

    def is_worthwhile(y: Value) -> bool:
        """A product of one row becomes a sum, which is faster if the weight is in the cache.
        Otherwise it is given a second row, of zeros."""
        weight = y.node.inputs[1]
        fewest_rows = 1 if weight.type.nbytes > target.cached_bytes else 2
        return y.shape[0] >= fewest_rows and min(weight.shape) > 1

    def visit(node: Node, inputs: tuple[Value, ...]) -> Value | None:
        if (y := node.outputs[0]) not in products or not is_worthwhile(y):
            return None
        (x, weight), (rows, columns), dtype = inputs, y.shape, widened(y.dtype)
        lanes = target.lanes(dtype)
        panel = min(target.panel(dtype, columns), -(-columns // lanes) * lanes)
        packed = to_panels(pad(swap_last(weight), 0, 0, -columns % panel), panel)
        product = MatMul()(pad(x, 0, 0, max(2 - rows, 0)), swap_last(from_panels(packed)))
        return slice_axis(slice_axis(product, 0, 0, rows), 1, 0, columns)

    return body.rewrite(visit)
