"""When compiling an operator repays the time that it takes.

Nobody knows how often a graph will run. So it stays in NumPy until the time that it has lost there
would have paid for compiling it, which costs at most twice as much as knowing would. The times are
estimates from the graph, so a script compiles at the same calls in every run.
"""

from collections.abc import Iterator

from refold.ir.checks import Check
from refold.ir.contractions import Convolution
from refold.ir.elementwise import Elementwise, sqrt
from refold.ir.graph import Graph, Kind, Node
from refold.ir.indexing import Gather, Scatter
from refold.ir.loop import Loop
from refold.ir.windows import Unfold
from refold.mx.imperative.interpreter import Interpreter, interpreter_of

# Below all of these a graph is small: NumPy takes a fraction of a millisecond.
MANY_MULTIPLY_ADDS = 2**19
MANY_ELEMENTS = 2**18
MANY_TRIPS = 16
FEW_PASSES = 3  # over the data, which NumPy makes about as fast as a kernel would, at any size

# No plan counts the arrays between the calls of NumPy. A graph with this much is compiled at once.
MANY_BYTES = 2**25

COMPILING_SECONDS = 0.06
COMPILING_LOOP_SECONDS = 0.3
FEW_CALLS = 8

# Roughly what NumPy loses against a kernel, in seconds. Its matrix products lose little.
_LOST_ON_CALL = 2e-6
_LOST_ON_ELEMENT = 1e-9
_LOST_ON_MULTIPLY_ADD = 3e-12
_LOST_ON_CONVOLVING = 5e-10  # for each multiply-add, since it unfolds the windows in float64
_LAUNCH_SECONDS = 8e-5  # what a kernel loses, on each call

# The functions that NumPy computes in several passes, with branches, or without vectors.
_PASSES = {"exp": 2, "maximum": 4, "minimum": 4, "select": 4, "power": 20, "erf": 80}


class Payback:
    """`calls` is how many should run in NumPy, or None if all should."""

    def __init__(self, graph: Graph, interpreter: Interpreter, is_random: bool = False) -> None:
        self.is_large = self.has_products = False
        self.calls: int | None = None
        hosts = [node.op for node in interpreter.nodes if node.op.kind is Kind.HOST]
        if not all(isinstance(op, Check | Loop) for op in hosts):
            return
        runs = list(_runs(interpreter))
        multiply_adds = sum(node.op.multiply_adds(node) * times for node, times in runs)
        elements = sum(_passes(node) * _size(node) * times for node, times in runs)
        largest = max([_size(node) for node, _ in runs], default=0)
        if multiply_adds < MANY_MULTIPLY_ADDS and elements <= FEW_PASSES * largest:
            return
        trips = max([op.slices for op in hosts if isinstance(op, Loop)], default=0)
        self.has_products = multiply_adds > 0
        self.is_large = (
            multiply_adds >= MANY_MULTIPLY_ADDS or elements >= MANY_ELEMENTS or trips >= MANY_TRIPS
        )
        stored = sum(y.type.nbytes * times for node, times in runs for y in node.outputs)
        lost = sum(_seconds_lost(node, times) for node, times in runs) - _LAUNCH_SECONDS
        if stored - sum(y.type.nbytes for y in graph.results) >= MANY_BYTES:
            self.calls = 0
        elif lost > 0:
            self.calls = int((COMPILING_LOOP_SECONDS if trips else COMPILING_SECONDS) / lost)
        if self.calls and is_random and any(_is_approximate(node) for node, _ in runs):
            # A seed must give the same bits whatever ran before it, so this choice is for good.
            self.calls = 0 if self.calls <= FEW_CALLS else None


def _runs(interpreter: Interpreter, times: int = 1) -> Iterator[tuple[Node, int]]:
    """Yields the nodes that NumPy stores, and how often a call computes each."""
    for node in interpreter.nodes:
        if isinstance(node.op, Loop):
            for body, trips in node.op.iterations:
                yield from _runs(interpreter_of(body), times * trips)
        elif node.op.kind is not Kind.VIEW or isinstance(node.op, Unfold):
            yield node, times


def _is_approximate(node: Node) -> bool:
    """Returns whether it is a function such as `log`, whose last bit differs between libraries."""
    return isinstance(node.op, Elementwise) and node.op.cost > sqrt.cost


def _size(node: Node) -> int:
    """Returns how many elements a node works on."""
    read = () if isinstance(node.op, Gather) else node.inputs
    return max([value.size for value in (*read, *node.outputs)])


def _passes(node: Node) -> int:
    """Returns for how many simple passes over its data NumPy takes to run a node."""
    op = node.op
    if isinstance(op, Elementwise):
        return _PASSES.get(op.function, 1)
    return FEW_PASSES + 1 if isinstance(op, Scatter | Unfold) else 1


def _seconds_lost(node: Node, times: int) -> float:
    if multiply_adds := node.op.multiply_adds(node):
        rate = _LOST_ON_CONVOLVING if isinstance(node.op, Convolution) else _LOST_ON_MULTIPLY_ADD
        # A compiled loop packs its weights once, and NumPy on every trip.
        return times * multiply_adds * rate + (times - 1) * _size(node) * _LOST_ON_ELEMENT
    return times * (_LOST_ON_CALL + _passes(node) * _size(node) * _LOST_ON_ELEMENT)
