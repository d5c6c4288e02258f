"""The pass that gives contractions and attention the masks of the rows that count.

A value is *partial* if it may be dead outside the mask in which it is needed. Only what follows a
masked node is partial, so a graph with nothing to skip stays as it is.
"""

from collections.abc import Sequence
from dataclasses import replace

from refold.ir.attention import AttentionGradient, TiledAttention
from refold.ir.contractions import Contraction
from refold.ir.dtypes import BOOL
from refold.ir.elementwise import select
from refold.ir.graph import Graph, Node, Origin, Stage, Value, origin_scope, parameter
from refold.ir.masked import MaskedContraction, Merge
from refold.ir.step import Step
from refold.ir.types import TensorType
from refold.ir.views import full_like, reshape
from refold.passes.hoist import hoist
from refold.passes.rows.arrays import MaskArrays
from refold.passes.rows.demand import Demand, Read
from refold.passes.rows.masks import ALL, Mask, implies
from refold.passes.rows.support import find_supports
from refold.passes.simplify import simplify
from refold.target import Target

FEWEST_MULTIPLY_ADDS = 2**20  # in a step that is worth its masks
FEWEST_ELEMENTS = 2**18  # in elementwise work that is worth a mask of its own


def skip_rows(step: Step, target: Target) -> Step:
    """It changes no bit of a forward value. A library's products cannot skip, and stay whole."""
    graph = step.graph
    work = sum(node.op.multiply_adds(node) for node in graph.nodes)
    if target.library_products or work < FEWEST_MULTIPLY_ADDS:
        return step
    with origin_scope(Origin("rows that count")):
        arrays = MaskArrays(step)
        demand = Demand(graph, find_supports(graph, arrays), arrays)
        if not demand.skips and all(queries == ALL for queries, _ in demand.tokens.values()):
            return step
        return replace(step, graph=_Rewrite(graph, demand, arrays).run())


class _Rewrite:
    def __init__(self, graph: Graph, demand: Demand, arrays: MaskArrays) -> None:
        self.graph, self.demand, self.arrays = graph, demand, arrays
        self.new = {x: x for x in graph.parameters}
        self.partial: set[Value] = set()  # of the old graph
        self.masks: list[Value] = []

    def run(self) -> Graph:
        graph = self.graph
        for node in graph.nodes:
            with origin_scope(node.origin):
                self.new.update(zip(node.outputs, self._rebuilt(node), strict=True))
        results = []
        for y, read in zip(graph.results, self.demand.results, strict=True):
            with origin_scope(y.node.origin):
                results.append(self._operand(y, read)[0])
        # The masks read the old graph's light values, which `simplify` joins with the new one's.
        early = set(Graph(graph.parameters, tuple(self.masks)).nodes)
        return simplify(hoist(Graph(graph.parameters, tuple(results)), early))

    def _array(self, mask: Mask, shape: tuple[int, ...]) -> Value:
        with origin_scope(Origin("rows that count")):
            self.masks.append(self.arrays.array(mask, shape))
        return self.masks[-1]

    def _operand(self, x: Value, read: Read) -> tuple[Value, bool]:
        """Returns `x` with zeros where it is dead but touched, and whether that is partial."""
        if x not in self.partial or implies(read.touched, self.demand.needed[x]):
            return self.new[x], x in self.partial
        wanted, touched = (self._array(mask, x.shape) for mask in (read.wanted, read.touched))
        return Merge()(wanted, self.new[x], full_like(x, 0), touched), read.touched != ALL

    def _rebuilt(self, node: Node) -> Sequence[Value]:
        op, reads = node.op, self.demand.reads[node]
        operands = list(map(self._operand, node.inputs, reads))
        inputs, is_partial = [x for x, _ in operands], any(partial for _, partial in operands)
        made: Sequence[Value] | None = None
        if skip := self.demand.skips.get(node):
            assert isinstance(op, Contraction)
            made = MaskedContraction(op, skip.depth).apply(
                *inputs, self._array(skip.mask, skip.shape)
            )
            is_partial = not skip.depth
        elif isinstance(op, TiledAttention):
            if is_partial := is_partial or self.demand.tokens.get(node, [ALL])[0] != ALL:
                made = self._attention(op, node, inputs)
        elif op == select and is_partial:
            made = self._choice(node, inputs)
        elif op == select and self._starts_dead_rows(node):
            y, is_partial = node.outputs[0], True
            made = Merge().apply(*inputs, self._array(self.demand.needed[y], y.shape))
        if is_partial:
            self.partial.update(y for y in node.outputs if self.demand.needed[y] != ALL)
        return made or node.again(inputs)

    def _starts_dead_rows(self, node: Node) -> bool:
        """Whether a select masks the rows of a large value that is whole so far. As a merge, it
        lets the work on both sides of it skip."""
        y, masks = node.outputs[0], self.arrays.condition(node.inputs[0]).mask != ALL
        is_large = node.origin.stage is Stage.FORWARD and y.size >= FEWEST_ELEMENTS
        return masks and is_large and self.demand.needed[y] != ALL

    def _attention(self, op: TiledAttention, node: Node, inputs: list[Value]) -> Sequence[Value]:
        (batch, queries, _, _), keys = inputs[0].shape, inputs[1].shape[1]
        live_queries, live_keys = self.demand.tokens[node]
        masks = (
            reshape(self._array(live_queries, (batch, queries)), (batch, 1, queries, 1)),
            reshape(self._array(live_keys, (batch, keys)), (batch, 1, 1, keys)),
        )
        op = replace(op, score=_widened(op.score), weight=_widened(op.weight), skips_rows=True)
        if isinstance(op, AttentionGradient):
            op = replace(op, slope=_widened(op.slope))
        return op.apply(*inputs, *masks)

    def _choice(self, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        """Drops a select whose needed elements all take one branch. One that hides a dead branch
        becomes a merge."""
        y, condition = node.outputs[0], self.arrays.condition(node.inputs[0])
        needed = self.demand.needed[y]
        for chosen, branch in zip((condition, condition.otherwise), inputs[1:], strict=True):
            if chosen.is_exact and implies(needed, chosen.mask):
                return [branch]
        if all(read.touched == needed for read in self.demand.reads[node]):
            return None
        return Merge().apply(*inputs, self._array(needed, y.shape))


def _widened(function: Graph) -> Graph:
    """The same function of scalars, with two more terms that it does not read."""
    further = [parameter("live", TensorType((), BOOL)) for _ in range(2)]
    return Graph((*function.parameters, *further), function.results)
