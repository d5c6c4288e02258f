"""A whole symbol as a function of arrays: one planned step, and one entry on the tape."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from refold.compiler import compile_step
from refold.errors import Error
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
    preserve_saved,
    wanted_among,
)
from refold.plan import Plan
from refold.recent import Recent
from refold.runtime.arena import Arena
from refold.runtime.executable import Executable
from refold.runtime.frame import Frame
from refold.runtime.tensors import Tensor
from refold.settings import Options
from refold.train.differentiate import reached_by_gradients

MOST_VARIANTS = 64  # training and inference, on a few dozen lengths


class _Variant(NamedTuple):
    """Which step runs."""

    types: tuple[TensorType, ...]
    training: bool
    requests: tuple[str, ...]  # "write", "add" or "null" for each input
    context: Context
    options: Options
    unused: tuple[int, ...]  # the outputs that get no gradient


class _Compiled:
    """It keeps no graph, which for a large network is larger than the executable."""

    def __init__(self, net: Net, variant: _Variant) -> None:
        self.net, self.variant = net, variant
        self.wanted = [at for at, request in enumerate(variant.requests) if request != "null"]
        step = self._forward()
        self.has_key, self.output_types = step.has_key, [y.type for y in step.outputs]
        self.states, self.is_loss = step.states, has_loss(step)
        self.is_repeatable, self.late_states = is_repeatable(step), LateStates(step.graph)
        self.differentiable = _differentiable_outputs(step, self.wanted)
        step = _with_gradients_stopped(step, variant.unused)
        self.seeded = [at for at, y in enumerate(step.outputs) if reads_head_gradient(y)]
        if self.wanted:
            step = learning(step, variant.requests, self.seeded)
        self.executable = compile_step(step, variant.options, device_of(variant.context))

    def _forward(self) -> Step:
        net, variant = self.net, self.variant
        inference = infer_from(net, dict(zip(inputs_of(net), variant.types, strict=True)))
        if self.wanted:
            return lower_natively(inference, variant.training)
        return lower(inference, variant.training, variant.context)

    @cached_property
    def pullback(self) -> Pullback:
        """Unlike the planned backward pass, this can be differentiated in turn."""
        unseeded = [at for at in range(len(self.output_types)) if at not in self.seeded]
        return Pullback(self._forward(), self.wanted, unseeded)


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


class _Room:
    """An arena, and the frames that have a claim on it."""

    def __init__(self, arena: Arena) -> None:
        self.arena, self.lock = arena, threading.Lock()
        self.claims: WeakSet[_Call] = WeakSet()


class PlannedNet:
    """Compiles once for each variant. Threads may share one."""

    def __init__(self, net: Net) -> None:
        self.net = net
        # The indices of sparse embeddings may be computed inside, so they are further outputs.
        self._lookups = sparse_lookups(net)
        self._extended = Net([*net.heads, *[x for found in self._lookups.values() for x in found]])
        self.plan: Plan | None = None  # of the last call
        self._compiled: Recent[_Compiled] = Recent(MOST_VARIANTS)
        # A further arena goes with its call, unless a backward pass shows that it will serve again.
        self._rooms: WeakValueDictionary[int, _Room] = WeakValueDictionary()
        self._lasting: set[_Room] = set()
        self._options: Options | None = None  # that the rooms have grown under
        self._unused: tuple[int, ...] = ()  # as in the last backward pass, so a loop never replays
        self._lock = threading.Lock()

    def __call__(
        self, inputs: Sequence[Tracked], context: Context, options: Options
    ) -> list[Tracked]:
        """Takes the arguments, and then the auxiliary states."""
        requests = ["null"] * len(inputs)
        for at in wanted_among(inputs):
            source = inputs[at].source
            requests[at] = source.request if isinstance(source, Leaf) else "write"
        types = tuple([x.type for x in inputs])
        unused = self._unused if set(requests) - {"null"} else ()
        variant = _Variant(types, modes.training, tuple(requests), context, options, unused)
        with self._lock:
            compiled = self._compiled.get(variant, lambda: _Compiled(self._extended, variant))
            call = _Call(compiled, inputs, self._room_for(compiled))
        self.plan = compiled.executable.plan
        for at in compiled.states:
            preserve_saved(inputs[at].storage)
        outputs = call.forward()
        for at in compiled.states:
            if call.arguments[at] is not inputs[at]:
                inputs[at].write(call.arguments[at].memory)
        count = len(self.net.heads)
        if not compiled.wanted:
            return outputs[:count]
        entry, indices = _PlannedEntry(self, call), iter(outputs[count:])
        for table, found in self._lookups.items():
            at = self.net.arguments.index(table)
            rows = [rows_at(next(indices).memory, len(inputs[at].memory)) for _ in found]
            entry.lookups[at] = np.concatenate(rows)
        return entry.tracking(outputs[:count])

    def without(self, unused: tuple[int, ...], compiled: _Compiled) -> _Compiled:
        """Returns the same step for a backward pass in which those outputs get no gradient."""
        variant = compiled.variant._replace(unused=unused)
        with self._lock:
            self._unused = unused
            return self._compiled.get(variant, lambda: _Compiled(self._extended, variant))

    def _room_for(self, compiled: _Compiled) -> _Room:
        """A call that awaits its backward pass keeps its arena, as long as the budget has space for
        another. If not, it gives way, and later runs its forward pass again."""
        executable, options = compiled.executable, compiled.variant.options
        if options != self._options:
            self._options, self._rooms, self._lasting = options, WeakValueDictionary(), set()
        rooms = [room for room in self._rooms.values() if room.arena.device is executable.device]
        if idle := next((room for room in rooms if not room.claims), None):
            return idle
        if rooms and compiled.is_repeatable and not _fits_beside(executable, rooms, options):
            return rooms[-1]
        room = _Room(Arena(executable.device))
        self._rooms[id(room)] = room
        if not (rooms and compiled.wanted):
            self._lasting.add(room)
        return room

    def keep(self, room: _Room) -> None:
        with self._lock:
            if id(room) in self._rooms:
                self._lasting.add(room)


def _fits_beside(executable: Executable, rooms: Sequence[_Room], options: Options) -> bool:
    taken = sum(room.arena.block.size for room in rooms)
    return isinstance(options.memory, str) or taken + executable.plan.peak_bytes <= options.memory


class _Call:
    """From its forward pass to its last backward pass."""

    def __init__(self, compiled: _Compiled, inputs: Sequence[Tracked], room: _Room) -> None:
        self.compiled, self.room, context = compiled, room, compiled.variant.context
        suited = [x.suiting(context) for x in inputs]
        self.arguments = with_key(suited, compiled.has_key, context)
        room.claims.add(self)

    def forward(self) -> list[Tracked]:
        with self.room.lock:
            self._run_forward(update_states=True)
        return self.outputs

    def _run_forward(self, update_states: bool) -> None:
        """A forward pass touches no gradient, so any array of the same type holds its place."""
        compiled = self.compiled
        self.outputs = [Tracked.empty(y, compiled.variant.context) for y in compiled.output_types]
        given, made = self._tensors(self.outputs, dict(enumerate(self.arguments)))
        self._frame = Frame(compiled.executable, given, made, self.room.arena)
        self._frame.forward(update_states)

    def _tensors(
        self, seeds: Seeds, gradients: Mapping[int, Tracked]
    ) -> tuple[Arguments[Tensor], Results[Tensor]]:
        """The step's arguments and its results."""
        signature = self.compiled.executable.signature
        inputs = [x.tensor for x in self.arguments]
        key = inputs.pop() if self.compiled.has_key else None
        arguments = Arguments(
            inputs,
            key,
            seeds={at: seed.tensor for at in signature.arguments.seeds if (seed := seeds[at])},
            accumulators={at: gradients[at].tensor for at in signature.arguments.accumulators},
        )
        written = {at: gradients[at].tensor for at in signature.results.gradients}
        return arguments, Results([y.tensor for y in self.outputs], gradients=written)

    def backward(self, seeds: Seeds, homes: Mapping[int, Home]) -> dict[int, Tracked]:
        compiled, context = self.compiled, self.compiled.variant.context

        def place(at: int) -> Tracked:
            adds, home = compiled.variant.requests[at] == "add", homes.get(at)
            if home and home.adds == adds:
                return home.array
            return (Tracked.zeros if adds else Tracked.empty)(self.arguments[at].type, context)

        gradients = {at: place(at) for at in compiled.wanted}
        suited = [seed and seed.suiting(context) for seed in seeds]
        with self.room.lock:
            if self._frame.executable is not compiled.executable or not self._frame.holds_forward:
                self._run_forward(update_states=False)
            self._frame.bind(*self._tensors(suited, gradients))
            self._frame.backward()
            write_late_states(compiled.late_states.bound_to(self.arguments))
        return gradients


class _PlannedEntry(Entry):
    is_planned = True

    def __init__(self, planned: PlannedNet, call: _Call) -> None:
        super().__init__(call.arguments, call.outputs)
        self._call: _Call | None = call
        self._planned, self.is_loss = planned, call.compiled.is_loss
        # Every training call changes the running statistics, and no gradient depends on them.
        arrays, states = [*call.arguments, *call.outputs], call.compiled.states
        self.saved = {at: Saved(x) for at, x in enumerate(arrays) if at not in states}

    def pull_back(self, seeds: Seeds, homes: Mapping[int, Home]) -> Mapping[int, Tracked]:
        call = self._call
        assert call is not None
        arrays = [*call.arguments, *call.outputs]
        for at, saved in self.saved.items():
            arrays[at] = saved.read()
        call.arguments, call.outputs = arrays[: self.input_count], arrays[self.input_count :]
        unused = tuple([at for at in call.compiled.differentiable if seeds[at] is None])
        if call.compiled.is_repeatable and unused != call.compiled.variant.unused:
            call.compiled = self._planned.without(unused, call.compiled)
        compiled = call.compiled
        filled = self.zero_filled(seeds, compiled.seeded)
        if modes.recording:
            arrays += [arrays[at] for at in compiled.states]
            needed = [arrays[at] for at in compiled.pullback.needs]
            gradients = compiled.pullback(self, needed, filled, homes)
        else:
            gradients = call.backward(filled, homes)
            self._planned.keep(call.room)
        if unused != compiled.variant.unused:
            _require_no_nan(gradients.values(), unused)
        return gradients

    def as_symbol(self, inputs: Sequence[Output]) -> Sequence[Output]:
        net = self._planned.net
        return net.copy(dict(zip(inputs_of(net), inputs, strict=False))).heads

    def release(self) -> None:
        super().release()
        self._call = None


def _require_no_nan(gradients: Iterable[Tracked], unused: Sequence[int]) -> None:
    """A step with an operator written in Python cannot run again without its unused outputs. They
    get zeros for gradients, which is exact unless a derivative is infinite."""
    if any(np.isnan(np.asarray(gradient.memory)).any() for gradient in gradients):
        raise Error(
            f"a gradient is NaN, perhaps only through output {unused[0]}, which the loss does not "
            "use; in a block with a Custom operator, pass such an output through stop_gradient"
        )
