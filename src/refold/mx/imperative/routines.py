"""A forward step as a function of arrays, which is one entry on the tape.

Its gradient is another such function. That reads the inputs and results, and computes again
whatever lay between them, so the tape keeps no other values.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refold.compiler.ledger import Claim, Ledger, footprint
from refold.errors import Error
from refold.ir.composites import Composite, StopGradient, definition
from refold.ir.dtypes import BOOL, UINT32
from refold.ir.elementwise import maximum, minimum
from refold.ir.graph import Graph, Node, Primitive, Value, parameter
from refold.ir.host import HostPrimitive
from refold.ir.loop import Loop
from refold.ir.reductions import Reduce
from refold.ir.scanning import unreshaped
from refold.ir.step import Step
from refold.ir.views import is_zero
from refold.mx.context import Context, device_of
from refold.mx.graph.nodes import Output, SymbolNode
from refold.mx.imperative.evaluation import Evaluator
from refold.mx.imperative.late_states import LateStates, write_late_states
from refold.mx.imperative.modes import modes, recording_memory
from refold.mx.imperative.sparse_rows import is_sparse_lookup, rows_at
from refold.mx.imperative.tape import (
    Entry,
    Home,
    Port,
    Saved,
    Seeds,
    Tracked,
    gradients_of,
    wanted_among,
)
from refold.mx.imperative.tracing import is_traced
from refold.mx.random import next_key
from refold.train.differentiate import differentiate


class Routine:
    """`node` is the use of an operator that it was lowered from, if there is one."""

    def __init__(self, step: Step, node: SymbolNode | None = None) -> None:
        may_compile = not (node and node.op and node.op.ever_new_shapes)
        self.step, self.node = step, node
        self.evaluate = Evaluator(step.graph, may_compile, is_random=step.has_key)
        self.is_loss, self.is_repeatable = has_loss(step), is_repeatable(step)
        self.is_sparse_lookup = node is not None and is_sparse_lookup(node)
        self.late_states = LateStates(step.graph)
        self._result_bytes = sum(y.type.nbytes for y in step.graph.results)
        self._pullbacks: dict[tuple[tuple[int, ...], tuple[int, ...]], Pullback] = {}

    def __call__(self, inputs: Sequence[Tracked], context: Context) -> list[Tracked]:
        """Updates the inputs that are states, and gives the outputs."""
        if modes.trace and (self.step.has_key or is_traced(inputs)):
            return self._traced(inputs)
        arguments = with_key(inputs, self.step.has_key, context)
        if modes.recording and isinstance(size := recording_memory(), int):
            Ledger.shared(device_of(context), size).set_aside(self._result_bytes)
        results = self.evaluate(arguments, context)
        for state, result in self.step.result_positions.states.items():
            inputs[state].write(results[result].memory)
        return self.recorded(arguments, results)

    def recorded(self, arguments: Sequence[Tracked], results: Sequence[Tracked]) -> list[Tracked]:
        """The outputs among `results`, on the tape if they belong there."""
        outputs = self.outputs_among(results)
        if not (wanted := wanted_among(arguments)):
            return outputs
        if modes.trace:
            return self._traced(arguments)
        return _RoutineEntry(self, wanted, arguments, results).tracking(outputs)

    def _traced(self, inputs: Sequence[Tracked]) -> list[Tracked]:
        outputs: list[Tracked] = modes.trace.call(
            self.node, inputs, [y.type for y in self.step.outputs]
        )
        return outputs

    def outputs_among(self, results: Sequence[Tracked]) -> list[Tracked]:
        return [results[at] for at in self.step.result_positions.outputs]

    def pullback(self, wanted: tuple[int, ...], unused: tuple[int, ...] = ()) -> Pullback:
        if (wanted, unused) not in self._pullbacks:
            self._pullbacks[wanted, unused] = Pullback(self.step, wanted, unused)
        return self._pullbacks[wanted, unused]


def with_key(inputs: Sequence[Tracked], has_key: bool, context: Context) -> Sequence[Tracked]:
    """Returns the arguments of a forward step: the inputs, and a new key if it takes one."""
    if not has_key:
        return inputs
    return [*inputs, Tracked.holding(np.array(next_key(), UINT32), context)]


def has_loss(step: Step) -> bool:
    return any(node.op.is_loss for node in step.graph.nodes)


def is_repeatable(step: Step) -> bool:
    hosts = (node.op for node in step.graph.nodes if isinstance(node.op, HostPrimitive))
    return all(op.repeatable for op in hosts)


class Ends(NamedTuple):
    """Positions among the arguments of a step, its results, and the gradients of its outputs."""

    arguments: list[int]
    results: list[int]
    seeds: list[int]


class Pullback:
    """The gradients of a step's `wanted` parameters, as a graph of the ends that it `reads`.
    The `unused` outputs get no gradient."""

    def __init__(self, step: Step, wanted: Sequence[int], unused: Sequence[int]) -> None:
        given, outputs = step.graph.parameters, step.outputs
        seeds = [parameter("seed", y.type) for y in outputs]
        arriving = [None if x.dtype == BOOL or at in unused else x for at, x in enumerate(seeds)]
        found = differentiate(Graph(given, outputs), arriving, [given[i] for i in wanted])
        gradients = {i: dx for i, dx in zip(wanted, found, strict=True) if not is_zero(dx)}
        # A gradient that is a seed itself, as in a sum, is passed on without a copy.
        self._passed = {i: seeds.index(dx) for i, dx in gradients.items() if dx in seeds}
        gradients = {i: dx for i, dx in gradients.items() if i not in self._passed}
        self.gives = list(gradients)

        stand_ins = [parameter("result", y.type) for y in step.graph.results]
        saved = zip(step.graph.results, stand_ins, strict=True)
        new = {y: stand_in for y, stand_in in saved if not _is_computed_extreme(y)}
        new |= {x: x for x in (*given, *seeds)}
        for node in Graph(tuple(new), tuple(gradients.values())).nodes:
            made = node.again(new[x] for x in node.inputs)
            for old, value in zip(node.outputs, made, strict=True):
                new.setdefault(old, value)
        results, ends = tuple(new[dx] for dx in gradients.values()), (given, stand_ins, seeds)
        readers = Graph((*given, *stand_ins, *seeds), results).readers
        self.reads = Ends(
            *([i for i, x in enumerate(end) if readers[x] or x in results] for end in ends)
        )
        read = [end[i] for end, positions in zip(ends, self.reads, strict=True) for i in positions]
        self._evaluate = Evaluator(Graph(tuple(read), results))
        # The positions of what must be saved, among the arguments followed by the results.
        self.needs = [*self.reads.arguments, *[len(given) + at for at in self.reads.results]]

    def __call__(
        self, entry: Entry, saved: Sequence[Tracked], seeds: Seeds, homes: Mapping[int, Home]
    ) -> dict[int, Tracked]:
        """`saved` holds the arrays that it `needs`."""
        gradients = {}
        for at, number in self._passed.items():
            if seed := seeds[number]:
                gradients[at] = seed.suiting(entry.context)
        if not self.gives:
            return gradients
        arguments = [*saved, *[seed for at in self.reads.seeds if (seed := seeds[at])]]
        if modes.recording:  # for a gradient of this gradient, which passes through the outputs too
            first = len(self.reads.arguments)
            for at, number in enumerate(self.reads.results, first):
                if number < len(seeds):
                    arguments[at] = arguments[at]._replace(source=Port(entry, number))
            found = self._differentiable(arguments, entry.context)
        elif not homes:
            found = self._evaluate(arguments, entry.context)
        else:
            offers = enumerate(map(homes.get, self.gives))
            empty = {at: home.array for at, home in offers if home and not home.adds}
            found = self._evaluate(arguments, entry.context, empty)
        gradients.update(zip(self.gives, found, strict=True))
        return gradients

    @cached_property
    def _differentiable(self) -> Routine:
        return Routine(Step.forward(self._evaluate.graph.rewrite(_spelled_out)))


def _is_computed_extreme(y: Value) -> bool:
    """Returns whether it is the largest or smallest of values that the gradient computes again.

    The gradient looks for it among them. NumPy and kernels round them differently, and the two
    passes need not run the same way, so it must be computed again too.
    """
    is_extreme = isinstance(y.op, Reduce) and y.op.combine in (maximum, minimum)
    return is_extreme and bool(unreshaped(y.node.inputs[0]).node.inputs)


def _spelled_out(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
    """A composite's own gradient covers only its first output, and only once."""
    op = node.op
    if isinstance(op, Composite) and not isinstance(op, StopGradient):
        return definition(op, tuple(x.type for x in inputs)).rewrite(_spelled_out).inline(inputs)
    if isinstance(op, Loop):
        iterations = tuple(x._replace(body=x.body.rewrite(_spelled_out)) for x in op.iterations)
        return replace(op, iterations=iterations).apply(*inputs)
    has_gradient = any(
        getattr(type(op), rule) is not getattr(Primitive, rule) for rule in ("gradient", "pullback")
    )
    is_real = all(any(x.dtype.kind == "f" for x in end) for end in (inputs, node.outputs))
    if is_real and not has_gradient and not isinstance(op, StopGradient):
        raise Error(f"create_graph=True needs the gradient of {op.name}, which Refold lacks")
    return None


class _RoutineEntry(Entry):
    def __init__(
        self,
        routine: Routine,
        wanted: tuple[int, ...],
        arguments: Sequence[Tracked],
        results: Sequence[Tracked],
    ) -> None:
        super().__init__(arguments, routine.outputs_among(results))
        self._routine, self._wanted, self.is_loss = routine, wanted, routine.is_loss
        self._late_states = routine.late_states.bound_to(arguments)
        if needs := routine.pullback(wanted).needs:
            arrays = [*arguments, *results]
            self.saved = {at: Saved(arrays[at]) for at in needs}
        if routine.is_sparse_lookup:
            indices, table = arguments
            self.lookups[1] = rows_at(indices.memory, len(table.memory))
        self._claim: Claim | None = None
        if isinstance(size := recording_memory(), int):
            self._claim = self._claimed(size, arguments, results)

    def _claimed(
        self, size: int, arguments: Sequence[Tracked], results: Sequence[Tracked]
    ) -> Claim:
        """Counts what the entry keeps against the size. Raises BudgetError."""
        kept = [*[saved.read() for saved in self.saved.values()], *gradients_of(arguments)]
        # Its backward pass will need the gradients of its results and of its arguments at once.
        self._gradient_bytes = sum(arguments[at].memory.nbytes for at in self._wanted)
        working = self._gradient_bytes + sum(x.memory.nbytes for x in results)
        self.ledger = Ledger.shared(device_of(self.context), size)
        return self.ledger.admit(
            footprint(x.memory for x in kept),
            working,
            "what the backward pass will read. Operators outside a hybridized block keep all of "
            "it: put the network in one HybridBlock, and call hybridize()",
        )

    def release(self) -> None:
        super().release()
        self._claim = None

    def pull_back(self, seeds: Seeds, homes: Mapping[int, Home]) -> Mapping[int, Tracked]:
        unused = tuple([at for at, seed in enumerate(seeds) if seed is None])
        pullback = self._routine.pullback(self._wanted, unused)
        if self.ledger:
            self.ledger.set_aside(self._gradient_bytes)
        gradients = pullback(self, [self.saved[at].read() for at in pullback.needs], seeds, homes)
        if self._late_states:
            write_late_states(self._late_states)
        return gradients

    def as_symbol(self, inputs: Sequence[Output]) -> Sequence[Output] | None:
        if (node := self._routine.node) is None:
            return None
        twin = SymbolNode(node.op, node.name, node.attrs)
        twin.connect(inputs[: len(node.input_names) or None])  # without the key
        return twin.outputs
