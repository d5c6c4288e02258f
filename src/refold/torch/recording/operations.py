"""Operations: each distinct call of an operator is traced once, and after that only looked up.

An operation changes nothing. Where the operator writes to a tensor, the operation has a further
result, which is that tensor's new value.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from refold.errors import Error
from refold.extents.outlines import Form, Outline, form_of, outline_of
from refold.ir.graph import Graph, Origin, Value, origin_scope, parameter, trace
from refold.ir.losses import Surrogate
from refold.ir.types import TypeMismatch
from refold.ir.views import full
from refold.runtime.reference import evaluate
from refold.support.recent import Recent
from refold.torch import internals, memories
from refold.torch.capture.calls import Captured, Given, Made, Operand, Result, capture
from refold.torch.capture.operators import facts_of, leaves_of, replaced
from refold.torch.capture.recorder import Precision
from refold.torch.capture.refusal import Uncapturable
from refold.torch.capture.tensors import written_through
from refold.torch.faults import Fault
from refold.torch.layouts import CPU, Layout, layout_of
from refold.torch.memories import shared

MOST_OPERATIONS = 2**11  # of each kind, that are kept though they have not been used lately

Numbers = tuple[float, ...]

_lowering = threading.RLock()


@dataclass(frozen=True, slots=True)
class Number:
    """Stands for a Python number that may differ from call to call, by its position among them."""

    position: int


@dataclass(frozen=True, eq=False)
class Lowered:
    graph: Graph

    @cached_property
    def outline(self) -> Outline:
        return outline_of(self.graph)


class Operation:
    """What a record does. Equal operations are one object."""

    learns_from: tuple[bool, ...] = ()  # for each input, whether it gets a gradient
    results: tuple[Result, ...] = ()
    faults: tuple[Fault, ...] = ()
    is_view = False  # its results are had from its one input for nothing
    is_random = False  # its last input is a random key
    rounds = False  # autocast gives it bfloat16 results, so its products may round their factors

    @cached_property
    def learns(self) -> bool:
        return any(self.learns_from) and any(y.requires_grad for y in self.results)

    @cached_property
    def size(self) -> float:
        """The elements of its largest result. It is infinite if only a step may compute that."""
        return max([y.layout.size for y in self.results], default=0)

    @cached_property
    def kind(self) -> object:
        """The same for the same call at another length, and seldom for another call."""
        return type(self), tuple([(y.layout.dtype, y.layout.pattern) for y in self.results])

    @cached_property
    def form(self) -> Form:
        """All that a step depends on, but for its graph."""
        return form_of(
            (
                type(self),
                self.rounds,
                self.learns_from,
                tuple([y.requires_grad for y in self.results]),
            )
        )

    def lowered(self, numbers: Numbers) -> Lowered:
        """Its graph gives its results, and then for each fault whether to raise it."""
        return self._lowered

    @cached_property
    def _lowered(self) -> Lowered:
        with origin_scope(Origin()):
            return Lowered(self._graph())

    def _graph(self) -> Graph:
        raise NotImplementedError

    def eagerly(self, inputs: Sequence[torch.Tensor], numbers: Numbers) -> list[torch.Tensor]:
        """Computes its results in eager PyTorch."""
        raise NotImplementedError


class OperatorCall(NamedTuple):
    """A call with `Given` in place of its tensors, and `Number` in place of some numbers."""

    key: Hashable  # equal for equal calls
    op: Any
    args: Any
    kwargs: Any


class AtenOperation(Operation):
    """An operator on tensors of given layouts. Making one raises Uncapturable, or whatever PyTorch
    raises for those shapes."""

    def __init__(
        self,
        call: OperatorCall,
        operands: Sequence[Operand],
        precision: Precision,
        numbers: Numbers,
    ) -> None:
        self.call, self.operands, self.precision = call, tuple(operands), precision
        self.device = _device_of(call, operands)
        first = self._capture(numbers)
        self._first = Lowered(first.graph)
        self._by_numbers = Recent[Lowered]() if numbers else None
        if self._by_numbers is not None:
            self._by_numbers.get(repr(numbers), lambda: self._first)
        self.returned, self.results, self.written = first.returned, first.results, first.written
        self.faults, self.is_random = first.faults, first.is_random
        self.learns_from = (*[x.learns for x in operands], *([False] if self.is_random else []))
        is_narrow = any(y.layout.dtype is precision.autocast for y in self.results)
        self.rounds = is_narrow and precision.autocast is torch.bfloat16
        self.is_view = bool(self.results) and all(y.view_offset is not None for y in self.results)

    def __repr__(self) -> str:
        op, args, kwargs = self.call[1:]
        unrounded = sorted(map(str, self.precision.unrounded))
        return repr((op, args, kwargs, self.operands, self.results, unrounded, self.precision[1]))

    @cached_property
    def size(self) -> float:
        """PyTorch would round the results that a step leaves unrounded.

        On a GPU the floats that it reads count too, since a loss would allocate as many.
        """
        is_rounded = any(y.layout.dtype in self.precision.unrounded for y in self.results)
        if is_rounded:
            return math.inf
        floats = [x.layout.size for x in self.operands if x.layout.dtype.is_floating_point]
        return max([super().size, *(floats if memories.is_gpu(self.device) else ())])

    @cached_property
    def kind(self) -> object:
        return self.call.op, super().kind

    def _with_numbers(self, numbers: Sequence[Any]) -> tuple[Any, Any]:
        return replaced(self.call.args, Number, lambda x: numbers[x.position]), self.call.kwargs

    def _capture(self, numbers: Numbers) -> Captured:
        def traced() -> Captured:
            arguments = self._with_numbers(numbers)
            with internals.ordinary_dispatch(), internals.functions_left_alone():
                return capture(self.call.op, *arguments, self.operands, self.device, self.precision)

        return internals.outside_any_backward_pass(traced)

    def lowered(self, numbers: Numbers) -> Lowered:
        if self._by_numbers is None:
            return self._first
        with _lowering:
            return self._by_numbers.get(
                repr(numbers), lambda: Lowered(self._capture(numbers).graph)
            )

    def eagerly(self, inputs: Sequence[torch.Tensor], numbers: Numbers) -> list[torch.Tensor]:
        tensors = [x.clone() if at in self.written else x for at, x in enumerate(inputs)]
        args, kwargs = replaced(self._with_numbers(numbers), Given, lambda x: tensors[x.position])
        if (
            self.call.op is torch.ops.aten.as_strided.default
            and len(args) > 3
            and args[3] is not None
        ):
            args = (*args[:3], args[3] + args[0].storage_offset())  # it was counted from the input
        with internals.autocast(self.device, self.precision.autocast):
            returned = self.call.op(*args, **kwargs)
        pairs = zip(leaves_of([self.returned]), leaves_of([returned]), strict=True)
        made = [y for place, y in pairs if isinstance(place, Made)]
        return [*made, *[tensors[at] for at in self.written]]

    @cached_property
    def checked_inputs(self) -> list[int]:
        """The positions of the inputs on which its faults depend."""
        graph = self._first.graph
        readers = Graph(graph.parameters, graph.results[len(self.results) :]).readers
        return [at for at, x in enumerate(graph.parameters) if readers[x]]

    def check(self, tensors: Sequence[torch.Tensor]) -> None:
        """Raises any fault that these `checked_inputs` give cause for."""
        graph = self._conditions
        # Not by `Tensor.numpy`, after which every later call would have to copy the tensor.
        arrays = [
            np.asarray(shared(x.to(getattr(torch, value.dtype.name)).contiguous()).memory)
            for x, value in zip(tensors, graph.parameters, strict=True)
        ]
        for fault, holds in zip(self.faults, evaluate(graph, arrays), strict=True):
            if holds:
                raise fault.kind(fault.message)

    @cached_property
    def _conditions(self) -> Graph:
        graph = self._first.graph
        parameters = tuple(graph.parameters[at] for at in self.checked_inputs)
        return Graph(parameters, graph.results[len(self.results) :])


def _device_of(call: OperatorCall, operands: Sequence[Operand]) -> torch.device:
    """Returns where the operator runs. A number on the CPU may take part anywhere."""
    named = [x for x in leaves_of([*call.args, *call.kwargs.values()]) if type(x) is torch.device]
    if named and facts_of(call.op).name == "refold::decode":  # its parts are paged from the host
        return named[0]
    devices = {x.layout.device for x in operands if x.layout.shape or x.layout.device != CPU}
    devices.update(torch.empty(0, device=device).device for device in named)
    if named and operands:
        devices.add(operands[0].layout.device)
    if len(devices) > 1 or any(device.type not in ("cpu", "cuda") for device in devices):
        raise Uncapturable("it moves data between devices, or to one that Refold lacks")
    return devices.pop() if devices else CPU


# By a call's key, operands and precision. None is for a call that no graph can stand for.
known: dict[Hashable, AtenOperation | None] = {}
# Each new length brings new operations. So `known` starts afresh when it is full, and takes back
# from here those that are still in use.
_older: dict[Hashable, AtenOperation | None] = {}


def aten_operation(
    call: OperatorCall, operands: tuple[Operand, ...], precision: Precision, numbers: Numbers = ()
) -> AtenOperation | None:
    key = call.key, operands, precision
    if key in known:
        return known[key]
    try:
        found = _older[key] if key in _older else AtenOperation(call, operands, precision, numbers)
    except Uncapturable:
        found = None
    if len(known) >= MOST_OPERATIONS:
        _older.clear()
        _older.update(known)
        known.clear()
    known[key] = found
    return found


class View(NamedTuple):
    """One link in the chain that leads from a base to a view of it."""

    operation: AtenOperation
    number: int  # of the result
    is_tracked: bool  # by autograd, unlike `detach` or a view made under no_grad

    def on(self, layout: Layout, requires_grad: bool) -> AtenOperation:
        """Returns the same operation for a later value of its input."""
        operand = Operand(layout, self.is_tracked and requires_grad)
        found = aten_operation(self.operation.call, (operand,), self.operation.precision)
        return found or self.operation


class WriteBack(Operation):
    """Takes a base and the new value of a view of it, and gives the new base.

    Unless autograd tracks the write, gradients go on as if it had never happened.
    """

    def __init__(
        self, layout: Layout, views: tuple[View, ...], is_tracked: bool, learning: tuple[bool, bool]
    ) -> None:
        self._views, self._is_tracked = views, is_tracked
        self.learns_from = learning if is_tracked else (learning[0], False)
        self.results = (Result(layout, any(self.learns_from)),)
        try:
            self.lowered(())
        except TypeMismatch:
            raise Error(
                "Refold cannot follow a write through this view; write to a clone"
            ) from None

    def __repr__(self) -> str:
        return f"WriteBack({self._views}, {self._is_tracked}, {self.learns_from})"

    def _view_of(self, value: Value) -> Value:
        for view in self._views:
            value = view.operation.lowered(()).graph.inline([value])[view.number]
        return value

    def _graph(self) -> Graph:
        base = parameter("base", self.results[0].layout.working)
        new = parameter("new", self._view_of(base).type)
        written = written_through(base, self._view_of, new) if self._views else new
        is_passed_by = self.learns and not self._is_tracked
        return Graph((base, new), (Surrogate()(written, base) if is_passed_by else written,))

    def eagerly(self, inputs: Sequence[torch.Tensor], numbers: Numbers) -> list[torch.Tensor]:
        part = base = inputs[0].clone()
        with torch.set_grad_enabled(self._is_tracked and torch.is_grad_enabled()):
            for view in self._views:
                part = view.operation.eagerly([part], ())[view.number]
            part.copy_(inputs[1])
        return [base]


class Alias(Operation):
    """Its input's value with no history, which may then begin another."""

    is_view, learns_from = True, (False,)

    def __init__(self, layout: Layout, requires_grad: bool) -> None:
        self.results = (Result(layout, requires_grad),)

    def __repr__(self) -> str:
        return f"Alias({self.results})"

    def _graph(self) -> Graph:
        return trace(lambda x: x, self.results[0].layout.working)

    def eagerly(self, inputs: Sequence[torch.Tensor], numbers: Numbers) -> list[torch.Tensor]:
        return [inputs[0].detach()]


# A backward pass is a chain of the operations below. Each takes the one before as its first input
# and gives itself as its first result, so that they are lowered in order.

_LINK = Result(layout_of(torch.empty(0)), requires_grad=False)


@dataclass(frozen=True, eq=False)
class BackwardOperation(Operation):
    """`role` is one of these:

    start    Begins a backward pass. It takes no input.
    seed     Adds its third input to the gradient of its second.
    take     Gives the gradient of its second input, which then goes no further unless seeded again.
    finish   Gives the gradients of its other inputs, which are tensors with data.
    """

    role: str
    results: tuple[Result, ...] = ()

    @cached_property
    def form(self) -> Form:
        return form_of(self.role)


class Ones(Operation):
    """The gradient that a backward pass starts from, unless it is given another."""

    def __init__(self, layout: Layout) -> None:
        self.results = (Result(layout, requires_grad=False),)

    def __repr__(self) -> str:
        return f"Ones({self.results})"

    def _graph(self) -> Graph:
        type = self.results[0].layout.working
        return Graph((), (full(type.shape, 1, type.dtype),))

    def eagerly(self, inputs: Sequence[torch.Tensor], numbers: Numbers) -> list[torch.Tensor]:
        layout = self.results[0].layout
        return [torch.ones(layout.shape, dtype=layout.dtype, device=layout.device)]


write_back = lru_cache(MOST_OPERATIONS)(WriteBack)
alias = lru_cache(MOST_OPERATIONS)(Alias)
ones = lru_cache(MOST_OPERATIONS)(Ones)


@lru_cache(MOST_OPERATIONS)
def backward_operation(role: str, layouts: tuple[Layout, ...] = ()) -> BackwardOperation:
    """Returns the operation of that role which gives gradients of these layouts."""
    return BackwardOperation(role, (_LINK, *[Result(x, requires_grad=False) for x in layouts]))
