"""One plan for a model that leaves out some of its layers, as LayerDrop does.

Weights are inputs, so two recordings with equally many layers have one form already. To *complete*
a trace is to add copies of its last layer until it has as many as the model's list. Each layer then
goes behind a *gate*: a select that gives either its result or what it was given. A copy's gate is
shut, so it changes nothing whatever it computes, and its rows are never computed at all.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import torch

from refold.ir.dtypes import BOOL
from refold.ir.elementwise import select
from refold.ir.graph import Graph, parameter
from refold.ir.types import TensorType
from refold.torch.capture.calls import Result
from refold.torch.layouts import Layout, layout_of
from refold.torch.recording.operations import MOST_OPERATIONS, Operation, backward_operation
from refold.torch.recording.traces import Input, Trace, TracedCall

FEWEST_LAYERS = 3  # the first may differ from the others, and two of those show what they pass on

# For each list by its name: the layers that were called, or None once those have been seen to vary.
Called: TypeAlias = dict[str, frozenset[int] | None]


class LayerList(NamedTuple):
    """A `ModuleList` whose layers are all of one class."""

    name: str
    length: int

    def layer_of(self, call: TracedCall) -> int | None:
        prefix = f"{self.name}." if self.name else ""
        number = call.name.removeprefix(prefix).partition(".")[0]
        return int(number) if call.name.startswith(prefix) and number.isdigit() else None


class Completion(NamedTuple):
    trace: Trace
    inputs: Sequence[int | torch.Tensor]  # each as a position among the first trace's, or a gate
    results: Sequence[int]  # where each of the first trace's is now

    @classmethod
    def of(cls, trace: Trace) -> Completion:
        """Returns one that adds nothing."""
        return cls(trace, range(len(trace.inputs)), range(len(trace.results)))


def lists_that_drop(trace: Trace, lists: Sequence[LayerList], called: Called) -> list[LayerList]:
    """Notes which layers a training step has called, and returns the lists in which those vary."""
    named = {call.name: call for call in trace.calls}.values()
    for layers in lists:
        numbers = frozenset(x for call in named if (x := layers.layer_of(call)) is not None)
        if len(numbers) >= FEWEST_LAYERS:
            has_gap = max(numbers) - min(numbers) >= len(numbers)
            if called.setdefault(layers.name, numbers) != numbers or has_gap:
                called[layers.name] = None
    return [layers for layers in lists if called.get(layers.name, ()) is None]


def completed(trace: Trace, lists: Sequence[LayerList]) -> Completion:
    """Completes each of the lists whose layers follow one another and are alike."""
    whole = Completion.of(trace)
    for layers in lists:
        if (blocks := _blocks(whole.trace, layers)) and (passed := _passed_on(whole.trace, blocks)):
            new = _Rewriter(whole.trace, passed).completion(blocks, layers.length)
            inputs = [whole.inputs[x] if isinstance(x, int) else x for x in new.inputs]
            whole = Completion(new.trace, inputs, [new.results[at] for at in whole.results])
    return whole


class Gate(Operation):
    """Takes a bool, and gives its second input if that holds. Otherwise it gives its third, or
    zeros if it has none."""

    def __init__(self, layout: Layout, learning: tuple[bool, ...]) -> None:
        self.learns_from, self.results = (False, *learning), (Result(layout, any(learning)),)

    def __repr__(self) -> str:
        return f"Gate({self.results}, {self.learns_from})"

    def _graph(self) -> Graph:
        is_open = parameter("gate", TensorType((), BOOL))
        given = [parameter("value", self.results[0].layout.working) for _ in self.learns_from[1:]]
        other = given[1] if len(given) > 1 else 0
        return Graph((is_open, *given), (select(is_open, given[0], other),))


_gate = lru_cache(MOST_OPERATIONS)(Gate)
_SHUT, _OPEN = (torch.tensor(is_open, device="cpu") for is_open in (False, True))


def _blocks(trace: Trace, layers: LayerList) -> list[range]:
    """Returns the positions of the calls of each layer but the first, if they are equally many."""
    starts: dict[int, int] = {}
    for position, call in enumerate(trace.calls):
        if (number := layers.layer_of(call)) is not None and not call.is_backward:
            starts.setdefault(number, position)
    _, *firsts = starts.values() or [0]
    if len(firsts) < FEWEST_LAYERS - 1:
        return []
    length = firsts[1] - firsts[0]
    blocks = [range(first, first + length) for first in firsts]
    calls = trace.calls[firsts[0] : blocks[-1].stop]
    is_regular = firsts == [firsts[0] + n * length for n in range(len(firsts))]
    is_plain = all(call.is_checked and not call.is_backward for call in calls)
    has_one_pass = sum(call.role == "finish" for call in trace.calls) == 1
    return blocks if is_regular and is_plain and has_one_pass else []


class _Passed(NamedTuple):
    """A value that each layer makes for the next. All three count from the start of a layer."""

    result: int  # its reference in the layer that makes it
    call: int  # the first call that reads it, in the next
    argument: int


def _passed_on(trace: Trace, blocks: Sequence[range]) -> list[_Passed]:
    """Returns nothing unless every layer has such results and arguments, of one type."""
    made = range(trace.firsts[blocks[-2].start], trace.firsts[blocks[-2].stop])
    found: dict[int, _Passed] = {}
    for call, position in enumerate(blocks[-1]):
        for argument, reference in enumerate(trace.calls[position].inputs):
            if reference in made:
                found.setdefault(reference, _Passed(reference - made.start, call, argument))
    for block in blocks:
        if trace.firsts[block.stop] - trace.firsts[block.start] != len(made):
            return []
        for result, call, argument in found.values():
            given = trace.calls[block[call]].inputs[argument : argument + 1]
            wanted = trace.layouts[trace.firsts[block.start] + result].working
            if [trace.layouts[x].working for x in given] != [wanted]:
                return []
            if given[0] >= trace.firsts[block.start]:
                return []
    return list(found.values())


class _Rewriter:
    """Writes a trace out again. A reference is *old* in the first trace and *new* in this."""

    def __init__(self, trace: Trace, passed: Sequence[_Passed]) -> None:
        self._old, self._passed = trace, passed
        self._inputs: list[Input] = []
        self._sources: list[int | torch.Tensor] = []
        self._calls: list[TracedCall] = []
        self._made: list[Result] = []  # by new reference
        self._new: dict[int, int] = {}  # by old reference
        self._copies: list[tuple[int, int]] = []  # an old reference, and its like in a copied layer

    def completion(self, blocks: Sequence[range], length: int) -> Completion:
        old = self._old
        for position in range(blocks[0].start):
            self._copy(position)
        for block in blocks:
            self._layer(block, set(), _OPEN)
        own = self._read_only_by(blocks[-1])
        for _ in range(length - 1 - len(blocks)):
            self._layer(blocks[-1], own, _SHUT)
        for position in range(blocks[-1].stop, len(old.calls)):
            if old.calls[position].role == "finish":
                self._finish(position)
            else:
                self._copy(position)
        wanted = [self._renamed(x) for x in old.results]
        # The copies' results are thrown away. With them, the form is the same however many.
        results = sorted({*wanted, *[new for x, new in self._copies if x in set(old.results)]})
        places = {reference: at for at, reference in enumerate(results)}
        trace = Trace(tuple(self._inputs), tuple(self._calls), tuple(results), old.device)
        return Completion(trace, self._sources, [places[x] for x in wanted])

    def _read_only_by(self, block: range) -> set[int]:
        """Returns the inputs that are one layer's own: its weights and its random keys."""
        read: tuple[set[int], set[int]] = set(), set()
        for position, call in enumerate(self._old.calls):
            if call.role != "finish":
                read[position in block].update(x for x in call.inputs if x < 0)
        return read[True] - read[False]

    def _layer(self, block: range, own: set[int], state: torch.Tensor) -> None:
        """Adds a layer behind its gate. A shut one is a copy, with inputs of its `own`."""
        old, first = self._old, self._old.firsts[block.start]
        gate, name = self._input(Input("gate", layout_of(state)), state), old.calls[block[0]].name
        taken = [old.calls[block[x.call]].inputs[x.argument] for x in self._passed]
        outputs = [first + x.result for x in self._passed]
        entering = list(map(self._renamed, outputs if state is _SHUT else taken))
        given = dict(zip(taken, entering, strict=True))
        inside: dict[int, int] = {}

        def read(reference: int) -> int:
            if reference in inside:
                return inside[reference]
            if reference in own:
                new = self._input(old.inputs[-1 - reference], -1 - reference)
            elif reference < 0 and reference not in self._new:  # a weight of its own
                new = self._renamed(reference)
            else:
                new = given[reference] if reference in given else self._renamed(reference)
                if self._result(new).requires_grad:  # not even a NaN may come back from a copy
                    new = self._gated(gate, [new], name)
            return inside.setdefault(reference, new)

        for position in block:
            call = old.calls[position]
            made = self._add(call._replace(inputs=tuple(map(read, call.inputs))))
            inside.update(zip(range(*old.firsts[position : position + 2]), made, strict=True))
        results = {x: new for x, new in inside.items() if x >= first or x in own}
        if state is _SHUT:
            self._copies += [pair for pair in results.items() if pair[0] not in outputs]
        else:
            self._new.update(results)
        for output, before in zip(outputs, entering, strict=True):
            self._new[output] = self._gated(gate, [inside[output], before], name)

    def _finish(self, position: int) -> None:
        """Asks for the gradients of the copies' weights too, all in the order of the inputs."""
        call, first = self._old.calls[position], self._old.firsts[position]
        link, *sources = call.inputs
        gradients = {source: first + 1 + at for at, source in enumerate(sources)}
        copies = [(x, new) for x, new in self._copies if x in gradients]
        wanted = sorted([*map(self._renamed, sources), *[new for _, new in copies]], reverse=True)
        operation = backward_operation("finish", tuple([self._result(x).layout for x in wanted]))
        self._new[first], *made = self._add(
            call._replace(operation=operation, inputs=(self._renamed(link), *wanted))
        )
        found = dict(zip(wanted, made, strict=True))
        self._new.update({gradients[x]: found[self._renamed(x)] for x in sources})
        self._copies += [(gradients[x], found[new]) for x, new in copies]

    def _gated(self, gate: int, values: Sequence[int], name: str) -> int:
        results = [self._result(x) for x in values]
        operation = _gate(results[0].layout, tuple([x.requires_grad for x in results]))
        return self._add(TracedCall(operation, (gate, *values), (), name, False, True))[0]

    def _copy(self, position: int) -> None:
        call = self._old.calls[position]
        made = self._add(call._replace(inputs=tuple(map(self._renamed, call.inputs))))
        self._new.update(zip(range(*self._old.firsts[position : position + 2]), made, strict=True))

    def _renamed(self, reference: int) -> int:
        if reference not in self._new:
            self._new[reference] = self._input(self._old.inputs[-1 - reference], -1 - reference)
        return self._new[reference]

    def _input(self, given: Input, source: int | torch.Tensor) -> int:
        self._inputs.append(given)
        self._sources.append(source)
        return -len(self._inputs)

    def _add(self, call: TracedCall) -> range:
        self._calls.append(call)
        self._made += call.operation.results
        return range(len(self._made) - len(call.operation.results), len(self._made))

    def _result(self, new: int) -> Result:
        if new >= 0:
            return self._made[new]
        return Result(self._inputs[-1 - new].layout, self._inputs[-1 - new].requires_grad)
