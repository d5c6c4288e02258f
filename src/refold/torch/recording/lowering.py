"""From a trace to a step: each operation's graph in turn, and then the backward pass."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from refold.extents.padder import Padder, variable_parameters
from refold.extents.padding import Padding
from refold.ir.composites import Composite, stop_gradient
from refold.ir.dtypes import INT32
from refold.ir.elementwise import Copy, cast, select
from refold.ir.graph import Gradients, Graph, Origin, Stage, Value, origin_scope, parameter
from refold.ir.step import Arguments, Results, Step
from refold.ir.types import TensorType, inverse
from refold.ir.views import Widen, full, transpose
from refold.passes.pipeline import before_differentiation
from refold.support.progress import progress
from refold.torch.layouts import Layout
from refold.torch.memories import working_type
from refold.torch.recording.operations import Ones
from refold.torch.recording.traces import Trace
from refold.train.differentiate import Differentiation

FIRST_GRADIENT = 2**30


@dataclass(frozen=True)
class Tap(Composite):
    """Its input, at a point where a backward pass may pause. The number keeps taps from merging."""

    number: int

    def expand(self, x: Value) -> Value:
        return x

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [dy]


class Lowering:
    """Builds the `step` of a trace.

    A result that the forward pass computes is an output. Any other is among the step's gradients,
    under the key that `gradient_key` gives. If the trace has faults, the number of the one to
    raise, or 0, follows the results. A paused trace has such a number for each of its passes.

    The variables of a `padding` follow the inputs of the pass in which they are known.
    """

    def __init__(self, trace: Trace, padding: Padding | None = None) -> None:
        self.trace, self._padding = trace, padding
        self.parameters = [
            parameter(x.name, self._stored_type(-1 - at)) for at, x in enumerate(trace.inputs)
        ]
        self._variables = variable_parameters(padding) if padding else {}
        self._padder = Padder(padding, self._variables.__getitem__) if padding else None
        self._values: dict[int, Value] = {}  # by reference
        self._conditions: dict[int, Sequence[Value]] = {}  # of each call's faults, by its position
        self._requires_grad = [y.requires_grad for x in trace.calls for y in x.operation.results]
        self._requires_grad += [x.requires_grad for x in reversed(trace.inputs)]
        self._tapped = {x.inputs[1] for x in trace.calls if x.role == "take"}
        self._late = self._calls_of_the_backward_pass()
        with progress("Lowering") as advance:
            for position in range(len(trace.calls)):
                advance(position / len(trace.calls))
                if position not in self._late:
                    self._lower(position)
        self._mask_results()
        self._simplify()
        self._forward = dict(self._values)
        self.results = self.go_back()
        self.fault: Value | None = None
        self.step = self._assembled()

    def _stored_type(self, reference: int) -> TensorType:
        layout = self.trace.layouts[reference]
        if self._padding is None:
            return layout.stored
        shape = self._padding.bounds.shape(self._padding.analysis.axes[reference])
        return TensorType(tuple(shape[axis] for axis in layout.order), layout.stored.dtype)

    def _graph(self, results: Iterable[Value]) -> Graph:
        return Graph((*self.parameters, *self._variables.values()), tuple(results))

    # The forward pass

    def _calls_of_the_backward_pass(self) -> dict[int, None]:
        """Returns the positions of the calls made during one, and of all that reads from those."""
        late, references = dict[int, None](), set[int]()
        for position, call in enumerate(self.trace.calls):
            if call.is_backward or not references.isdisjoint(call.inputs):
                late[position] = None
                references.update(range(*self.trace.firsts[position : position + 2]))
        return late

    def _stage(self, position: int) -> Stage:
        pause = self.trace.pause
        is_late = position in self._late or (pause is not None and position >= pause.calls)
        return Stage.BACKWARD if is_late else Stage.FORWARD

    def _value(self, reference: int) -> Value:
        """An input is loaded when it is first read, so that its tap follows all earlier work."""
        if reference not in self._values:
            given, layout = (
                self.parameters[-1 - reference],
                self.trace.inputs[-1 - reference].layout,
            )
            pause = self.trace.pause
            is_late = pause is not None and -1 - reference >= pause.inputs
            stage = Stage.BACKWARD if is_late else Stage.FORWARD
            with origin_scope(Origin(given.node.origin.name, stage=stage)):
                is_narrow = given.dtype != working_type(layout.dtype, self.trace.device)
                loaded = transpose(Widen()(given) if is_narrow else given, inverse(layout.order))
                self._define(reference, loaded)
        return self._values[reference]

    def _define(self, reference: int, value: Value) -> None:
        self._values[reference] = Tap(reference)(value) if reference in self._tapped else value

    def _lower(self, position: int) -> None:
        call = self.trace.calls[position]
        operation, inputs = call.operation, [self._value(x) for x in call.inputs]
        with origin_scope(Origin(call.name, stage=self._stage(position), rounds=operation.rounds)):
            for at, learns in enumerate(operation.learns_from):
                if self._requires_grad[call.inputs[at]] and not learns:
                    inputs[at] = stop_gradient(inputs[at])
            if self._padder and self._padding:
                piece = self._padding.analysis.pieces[position]
                made = self._padder.inline(piece, inputs, operation.learns_from)
            else:
                made = operation.lowered(call.numbers).graph.inline(inputs)
            for number, (value, result) in enumerate(zip(made, operation.results, strict=False)):
                if any(operation.learns_from) and not result.requires_grad:
                    value = stop_gradient(value) if value.dtype.kind == "f" else value
                self._define(self.trace.firsts[position] + number, value)
        if not call.is_checked:
            self._conditions[position] = made[len(operation.results) :]

    def _mask_results(self) -> None:
        """Nobody reads the padding of a result, so nothing need be computed for it."""
        self._masked: dict[int, Value] = {}
        for reference in self.trace.results:
            if self._padder and self._padding and (y := self._values.get(reference)):
                with origin_scope(y.node.origin):
                    axes = self._padding.analysis.axes[reference]
                    self._masked[reference] = self._padder.masked(y, axes)

    def _simplify(self) -> None:
        """Runs the passes that precede differentiation, on all that is still to be read."""
        if not self._late:
            return
        trace = self.trace
        read = [*[x for x in trace.results if x not in self._masked], *self._tapped]
        for position in self._late:
            call = trace.calls[position]
            read += call.inputs[:1] if call.role == "finish" else call.inputs
        kept = {x: self._value(x) for x in read if x < 0 or x in self._values}
        conditions = [x for group in self._conditions.values() for x in group]
        graph = self._graph([*kept.values(), *self._masked.values(), *conditions])
        new = iter(before_differentiation(Step.forward(graph)).outputs)
        self._values = {reference: next(new) for reference in kept}
        self._masked = {reference: next(new) for reference in self._masked}
        self._conditions = {at: [next(new) for _ in x] for at, x in self._conditions.items()}

    # The backward pass

    def go_back(self, factor: Value | None = None) -> list[Value]:
        """Adds the backward pass, and returns the results as they are stored. It may be called
        again, with a factor for the gradient that the pass starts from."""
        self._values = dict(self._forward)
        passes: dict[int, Differentiation] = {}  # by the reference of each link in its chain
        taken: set[tuple[Differentiation, int]] = set()
        for position in self._late:
            call, first = self.trace.calls[position], self.trace.firsts[position]
            if (role := call.role) is None:
                self._lower(position)
                if factor is not None and isinstance(call.operation, Ones):
                    with origin_scope(Origin(stage=Stage.BACKWARD)):
                        ones = self._values[first]
                        self._values[first] = ones * cast(factor, ones.dtype)
                continue
            current = self._differentiation(first) if role == "start" else passes[call.inputs[0]]
            passes[first] = current
            if role == "seed":
                target, gradient = map(self._value, call.inputs[1:])
                if (current, call.inputs[1]) in taken:
                    (target,) = target.node.inputs  # what lies behind the tap
                current.add([target], [gradient])
            elif role == "take":
                self._values[first + 1] = current.take(self._value(call.inputs[1]))
                taken.add((current, call.inputs[1]))
            elif role == "finish":
                for reference, source in enumerate(call.inputs[1:], first + 1):
                    self._values[reference] = self._input_gradient(current, -1 - source)
        layouts = self.trace.layouts
        return [
            _stored(self._masked.get(x) or self._value(x), layouts[x]) for x in self.trace.results
        ]

    def _differentiation(self, start: int) -> Differentiation:
        """Begins the backward pass whose chain starts at that reference."""
        link, seeded, wanted = start, list[Value](), list[Value]()
        for position in self._late:
            call = self.trace.calls[position]
            if (role := call.role) and call.inputs[:1] == (link,):
                link = self.trace.firsts[position]
                if role == "finish":
                    wanted += [self.parameters[-1 - source] for source in call.inputs[1:]]
                else:
                    (seeded if role == "seed" else wanted).append(self._value(call.inputs[1]))
        return Differentiation(self._graph([*seeded, *wanted]), wanted)

    def _input_gradient(self, differentiation: Differentiation, position: int) -> Value:
        layout = self.trace.inputs[position].layout
        stored = differentiation.take(self.parameters[position])
        with origin_scope(Origin(stored.node.origin.name, stage=Stage.BACKWARD)):
            dtype = working_type(layout.dtype, self.trace.device)
            return transpose(cast(_in_the_backward_pass(stored), dtype), inverse(layout.order))

    # The step

    def _fault_number(self, positions: Sequence[int]) -> list[Value]:
        """Returns the number of the first fault among those calls', if they can have any."""
        conditions = [x for at in positions for x in self._conditions.get(at, ())]
        if not conditions:
            return []
        stage = max(self._stage(at) for at in positions if at in self._conditions)
        with origin_scope(Origin(stage=stage)):
            number = full((), 0, INT32)
            for position, condition in reversed(list(enumerate(conditions, 1))):
                number = select(condition, position, number)
        return [number]

    def _assembled(self) -> Step:
        trace, pause, positions = self.trace, self.trace.pause, range(len(self.trace.calls))
        groups = self._padding.groups if self._padding else ([], [])
        early, late = ([self._variables[x] for x in group] for group in groups)
        if pause is None:
            faults = self._fault_number(positions)
            self.fault, values = faults[0] if faults else None, [*self.results, *faults]
            outputs = [x for x in values if x.node.origin.stage is Stage.FORWARD]
            later = {at: x for at, x in enumerate(values) if x.node.origin.stage is Stage.BACKWARD}
            arguments = Arguments([*self.parameters, *early])
        else:
            outputs = [
                *self.results[: pause.results],
                *self._fault_number(positions[: pause.calls]),
            ]
            values = [*self.results[pause.results :], *self._fault_number(positions[pause.calls :])]
            later = dict(enumerate(map(_in_the_backward_pass, values)))
            late_inputs = dict(enumerate([*self.parameters[pause.inputs :], *late]))
            arguments = Arguments([*self.parameters[: pause.inputs], *early], seeds=late_inputs)
        gradients = {gradient_key(at): x for at, x in later.items()}
        step = Step.of(arguments, Results(outputs, gradients=gradients))
        data = [
            at
            for at, given in enumerate(trace.inputs[: pause.inputs if pause else None])
            if not given.is_weight and given.layout.size > 1
        ]
        axes = [(at, axis) for at in data[:2] for axis in range(min(self.parameters[at].rank, 2))]
        return replace(step, joint=pause is None and bool(gradients), batch_axes=tuple(axes))


def gradient_key(position: int) -> int:
    """Returns the key of a result among a step's gradients. It is that of no input."""
    return FIRST_GRADIENT + position


def _stored(value: Value, layout: Layout) -> Value:
    with origin_scope(value.node.origin):
        return transpose(cast(value, layout.stored.dtype), layout.order)


def _in_the_backward_pass(value: Value) -> Value:
    if value.node.origin.stage is Stage.BACKWARD:
        return value
    with origin_scope(Origin(value.node.origin.name, stage=Stage.BACKWARD)):
        return Copy()(value)
