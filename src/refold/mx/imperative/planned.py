"""A whole symbol as a function of arrays: one planned step, and one entry on the tape."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from refold.compiler.function import Call, CompiledFunction, Variant
from refold.compiler.ledger import footprint
from refold.compiler.padded_calls import PaddedCall, SharedPlans, can_be_shared, padded_step
from refold.errors import Error
from refold.extents.analysis import Sizing
from refold.extents.families import Fit, Member
from refold.extents.steps import ForwardProgram
from refold.ir.composites import stop_gradient
from refold.ir.graph import Graph
from refold.ir.step import Arguments, Results, Step
from refold.ir.types import TensorType
from refold.mx.context import Context, device_of
from refold.mx.graph.inference import infer_from
from refold.mx.graph.lowering import learning, lower, lower_natively, reads_head_gradient
from refold.mx.graph.nodes import Net, Output, SymbolNode
from refold.mx.imperative.late_states import LateStates, write_late_states
from refold.mx.imperative.modes import modes
from refold.mx.imperative.routines import Pullback, has_loss, is_repeatable, with_key
from refold.mx.imperative.sparse_rows import rows_at, sparse_lookups
from refold.mx.imperative.tape import (
    Entry,
    Home,
    Leaf,
    Saved,
    Seeds,
    Tracked,
    gradients_of,
    preserve_saved,
    wanted_among,
)
from refold.plan import Plan
from refold.runtime.tensors import Tensor
from refold.settings import Options
from refold.train.differentiate import reached_by_gradients


class _Kind(NamedTuple):
    """All that decides which step a call runs."""

    types: tuple[TensorType, ...]
    training: bool
    requests: tuple[str, ...]  # "write", "add" or "null" for each input
    context: Context
    unused: tuple[int, ...]  # the outputs that get no gradient


class _Definition:
    """One kind of call of a net. It keeps no graph, which is larger than the executable."""

    def __init__(self, net: Net, kind: _Kind, weights: Collection[int]) -> None:
        self.net, self.kind = net, kind
        self.wanted = [at for at, request in enumerate(kind.requests) if request != "null"]
        step = self._forward()
        self.has_key, self.output_types = step.has_key, [y.type for y in step.outputs]
        self.states, self.is_loss = step.states, has_loss(step)
        self.is_repeatable, self.late_states = is_repeatable(step), LateStates(step.graph)
        self.differentiable = _differentiable_outputs(step, self.wanted)
        outputs = _with_gradients_stopped(step, kind.unused).outputs
        self.seeded = [at for at, y in enumerate(outputs) if reads_head_gradient(y)]
        self.program: ForwardProgram | None = None  # while it may share a plan with other shapes
        if can_be_shared(step):
            data = Sizing.DATA if weights else Sizing.UNKNOWN
            sizings = {
                at: Sizing.WEIGHT if at in weights else data for at in range(len(kind.types))
            }
            on_a_gpu = kind.context._gpu is not None
            self.program = ForwardProgram.of(step, self._forward, sizings, self.wanted, on_a_gpu)
        self._first_forward: Step | None = step  # saves lowering it again for the first plan

    def step(self) -> Step:
        forward = self._first_forward or self._forward()
        if self.is_repeatable:  # otherwise `late_states` refers to this graph's own operators
            self._first_forward = None
        return self.with_backward(forward)

    def forget_graph(self) -> None:
        self._first_forward = None

    def with_backward(self, forward: Step) -> Step:
        if not self.wanted:
            return forward
        stopped = _with_gradients_stopped(forward, self.kind.unused)
        return learning(stopped, self.kind.requests, self.seeded)

    def _forward(self) -> Step:
        net, kind = self.net, self.kind
        inference = infer_from(net, dict(zip(inputs_of(net), kind.types, strict=True)))
        if self.wanted:
            return lower_natively(inference, kind.training)
        return lower(inference, kind.training, kind.context)

    @cached_property
    def pullback(self) -> Pullback:
        """Unlike the planned backward pass, this can be differentiated in turn."""
        unseeded = [at for at in range(len(self.output_types)) if at not in self.seeded]
        return Pullback(self._forward(), self.wanted, unseeded)

    def tensors_of(self, arrays: Sequence[Tracked]) -> Arguments[Tensor]:
        """Groups the inputs and the random key that follows them."""
        inputs = [x.tensor for x in arrays]
        key = inputs.pop() if self.has_key else None
        return Arguments(inputs, key)


class _PaddedDefinition(NamedTuple):
    """The same kind of call, at any shapes that fit the member's padding."""

    member: Member[ForwardProgram]
    first: _Definition

    def step(self) -> Step:
        return self.first.with_backward(padded_step(self.member))


def _differentiable_outputs(step: Step, wanted: Sequence[int]) -> list[int]:
    """Returns the positions of the outputs whose gradients can reach a wanted parameter."""
    _, found = reached_by_gradients(step.graph, [step.graph.parameters[at] for at in wanted])
    return [at for at, y in enumerate(step.outputs) if y in found and reads_head_gradient(y)]


def _with_gradients_stopped(step: Step, outputs: Sequence[int]) -> Step:
    if not outputs:
        return step
    results = [stop_gradient(y) if at in outputs else y for at, y in enumerate(step.graph.results)]
    return replace(step, graph=Graph(step.graph.parameters, tuple(results)))


def inputs_of(net: Net) -> list[SymbolNode]:
    return [*net.arguments, *net.states]


class PlannedNet:
    """A net as a compiled function. Threads may share one."""

    def __init__(self, net: Net, sibling: PlannedNet | None = None) -> None:
        """A `sibling` is the same network for other shapes. They share their memory, and the plans
        that serve several shapes."""
        self.net = net
        # The indices of sparse embeddings may be computed inside, so they are further outputs.
        self._lookups = sparse_lookups(net)
        self._extended = Net([*net.heads, *[x for found in self._lookups.values() for x in found]])
        self.plan: Plan | None = None  # of the last call
        self.unused: tuple[int, ...] = ()  # as in the last backward pass, so a loop never replays
        self._function: CompiledFunction[_Definition] = CompiledFunction()
        self._shared = SharedPlans()
        if sibling:
            self.unused = sibling.unused
            self._function, self._shared = sibling._function, sibling._shared
        self._weights: Collection[int] = ()

    def __call__(
        self,
        inputs: Sequence[Tracked],
        context: Context,
        options: Options,
        weights: Collection[int] = (),
    ) -> list[Tracked]:
        """Takes the arguments, and then the auxiliary states. Those at the positions `weights`
        outlast the call, and so count against a size while other blocks run."""
        requests = ["null"] * len(inputs)
        for at in wanted_among(inputs):
            source = inputs[at].source
            requests[at] = source.request if isinstance(source, Leaf) else "write"
        types = tuple([x.type for x in inputs])
        self._weights = weights
        unused = self.unused if set(requests) - {"null"} else ()
        variant = self.variant(_Kind(types, modes.training, tuple(requests), context, unused))
        definition = variant.definition
        arguments = with_key([x.suiting(context) for x in inputs], definition.has_key, context)
        call = self._new_call(variant, arguments, options, weights)
        self.plan = call.plan

        for at in definition.states:
            preserve_saved(inputs[at].storage)
        outputs = [Tracked.empty(type, context) for type in definition.output_types]
        call.forward(definition.tensors_of(arguments), Results([y.tensor for y in outputs]))
        for at in definition.states:
            if arguments[at] is not inputs[at]:
                inputs[at].write(arguments[at].memory)
        count = len(self.net.heads)
        if not definition.wanted:
            call.close()
            return outputs[:count]

        entry, indices = (
            _PlannedEntry(self, call, variant, arguments, outputs),
            iter(outputs[count:]),
        )
        for table, found in self._lookups.items():
            at = self.net.arguments.index(table)
            rows = [rows_at(next(indices).memory, len(inputs[at].memory)) for _ in found]
            entry.lookups[at] = np.concatenate(rows)
        return entry.tracking(outputs[:count])

    def variant(self, kind: _Kind) -> Variant[_Definition]:
        return self._function.variant(
            (self.net, kind), lambda: _Definition(self._extended, kind, self._weights)
        )

    def padded_variant(
        self, definition: _Definition, member: Member[ForwardProgram]
    ) -> Variant[_PaddedDefinition]:
        definition.forget_graph()
        key = member, definition.kind._replace(types=())
        return self._shared.function.variant(key, lambda: _PaddedDefinition(member, definition))

    def _new_call(
        self,
        variant: Variant[_Definition],
        arguments: Sequence[Tracked],
        options: Options,
        weights: Collection[int],
    ) -> Call:
        definition = variant.definition
        ledger = self._function.ledger(options, device_of(definition.kind.context))
        counted: list[Tracked] = []
        if ledger.has_size:
            lasting = [arguments[at] for at in weights]
            lasting += gradients_of(lasting)
            self._function.keep_between_calls(ledger, footprint(x.memory for x in lasting))
            counted = [*arguments, *gradients_of(arguments[at] for at in definition.wanted)]
        arrays = footprint(x.memory for x in counted)

        def padded(fit: Fit[ForwardProgram]) -> PaddedCall:
            shared = self.padded_variant(definition, fit.member)
            return PaddedCall(shared, options, ledger, fit, arrays)

        program = definition.program
        call: Call | None = self._shared.call(program, padded) if program else None
        if call is None:
            call = Call(variant, options, ledger, arrays, can_replay=definition.is_repeatable)
            definition.program = None  # it has a plan of its own now, for good
        ledger.set_aside(sum(type.nbytes for type in definition.output_types), arrays)
        return call


class _PlannedEntry(Entry):
    def __init__(
        self,
        planned: PlannedNet,
        call: Call,
        variant: Variant[_Definition],
        arguments: Sequence[Tracked],
        outputs: Sequence[Tracked],
    ) -> None:
        super().__init__(arguments, outputs)
        self._variant, definition = variant, variant.definition
        self._planned, self._call, self.is_loss = planned, call, definition.is_loss
        self.ledger = call.ledger if call.ledger.has_size else None
        # Every training call changes the running statistics, and no gradient depends on them.
        self._states = {at: arguments[at] for at in definition.states}
        arrays = enumerate([*arguments, *outputs])
        self.saved = {at: Saved(x) for at, x in arrays if at not in self._states}

    def pull_back(self, seeds: Seeds, homes: Mapping[int, Home]) -> Mapping[int, Tracked]:
        found = self._states | {at: saved.read() for at, saved in self.saved.items()}
        arrays = [found[at] for at in sorted(found)]
        variant = self._variant
        unused = tuple([at for at in variant.definition.differentiable if seeds[at] is None])
        if variant.definition.is_repeatable and unused != variant.definition.kind.unused:
            self._planned.unused = unused
            variant = self._planned.variant(variant.definition.kind._replace(unused=unused))
        definition = variant.definition
        filled = self.zero_filled(seeds, definition.seeded)
        if modes.recording:
            arrays += [arrays[at] for at in definition.states]
            needed = [arrays[at] for at in definition.pullback.needs]
            gradients = definition.pullback(self, needed, filled, homes)
        else:
            gradients = self._planned_backward(variant, arrays, filled, homes)
        if unused != definition.kind.unused:
            _require_no_nan(gradients.values(), unused)
        return gradients

    def _planned_backward(
        self,
        variant: Variant[_Definition],
        arrays: Sequence[Tracked],
        seeds: Seeds,
        homes: Mapping[int, Home],
    ) -> dict[int, Tracked]:
        """`arrays` are the arguments and then the outputs, as the forward pass left them."""
        definition, context = variant.definition, variant.definition.kind.context
        inputs, outputs = arrays[: self.input_count], arrays[self.input_count :]
        if not (definition.is_repeatable or self._call.holds_forward):
            outputs = [Tracked.empty(y.type, context) for y in outputs]  # a replay may give others
        if self.ledger:
            homeless = [at for at in definition.wanted if not _is_home(homes, definition, at)]
            self.ledger.set_aside(sum(inputs[at].type.nbytes for at in homeless))
        gradients: dict[int, Tracked] = {}
        added: dict[int, Tensor] = {}
        written: dict[int, Tensor] = {}
        for at in definition.wanted:
            adds = definition.kind.requests[at] == "add"
            if _is_home(homes, definition, at):
                gradients[at] = homes[at].array
            else:
                gradients[at] = (Tracked.zeros if adds else Tracked.empty)(inputs[at].type, context)
            (added if adds else written)[at] = gradients[at].tensor
        given = {at: dy.suiting(context).tensor for at in definition.seeded if (dy := seeds[at])}
        arguments = replace(definition.tensors_of(inputs), seeds=given, accumulators=added)
        results = Results([y.tensor for y in outputs], gradients=written)
        self._variant = variant
        if isinstance(call := self._call, PaddedCall):
            call.backward(arguments, results, self._planned.padded_variant(definition, call.member))
        else:
            call.backward(arguments, results, variant)
        write_late_states(definition.late_states.bound_to(inputs))
        return gradients

    def as_symbol(self, inputs: Sequence[Output]) -> Sequence[Output]:
        net = self._planned.net
        return net.copy(dict(zip(inputs_of(net), inputs, strict=False))).heads

    def release(self) -> None:
        super().release()
        self._states = {}
        self._call.close()


def _is_home(homes: Mapping[int, Home], definition: _Definition, at: int) -> bool:
    """Returns whether the step can leave that input's gradient where it belongs."""
    return at in homes and homes[at].adds == (definition.kind.requests[at] == "add")


def _require_no_nan(gradients: Iterable[Tracked], unused: Sequence[int]) -> None:
    """A step with an operator written in Python cannot run again without its unused outputs. They
    get zeros for gradients, which is exact unless a derivative is infinite."""
    if any(np.isnan(np.asarray(gradient.memory)).any() for gradient in gradients):
        raise Error(
            f"a gradient is NaN, perhaps only through output {unused[0]}, which the loss does not "
            "use; in a block with a Custom operator, pass such an output through stop_gradient"
        )
