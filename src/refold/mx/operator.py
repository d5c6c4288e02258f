"""`mx.operator`: operators written in Python. Each runs once a step, and is never recomputed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.ir.graph import Gradients, Node, Value
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType
from refold.ir.views import full_like
from refold.mx import ndarray as nd
from refold.mx.compat.dtypes import as_dtype, as_shape
from refold.mx.context import cpu
from refold.mx.imperative.late_states import Stateful
from refold.mx.ops import custom
from refold.mx.ops.registry import OPERATORS, LoweringContext
from refold.mx.ops.relations import Slots, open_sizes

__all__ = ["CustomOp", "CustomOpProp", "get_all_registered_operators", "register"]

_Prop = TypeVar("_Prop", bound=type["CustomOpProp"])


class CustomOp:
    """The computation. Its methods get lists of NDArrays, and write their results by `assign`."""

    def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        """Fills `out_data`, which starts as zeros."""

    def backward(
        self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
    ) -> None:
        """Fills `in_grad`, which starts as zeros."""

    def assign(self, dst: Any, req: str, src: Any) -> None:
        if req != "null":
            dst[:] = dst + nd.array(src, dtype=dst.dtype) if req == "add" else src


class CustomOpProp:
    """The names, shapes and types of an operator. A subclass gets its options as strings.

    Without `need_top_grad` the operator is a loss: its gradient starts with its own `backward`.
    """

    need_top_grad_ = True

    def __init__(self, need_top_grad: bool = True) -> None:
        self.need_top_grad_ = need_top_grad

    def list_arguments(self) -> list[str]:
        return ["data"]

    def list_outputs(self) -> list[str]:
        return ["output"]

    def list_auxiliary_states(self) -> list[str]:
        return []

    def infer_shape(self, in_shape: Any) -> Any:
        """Returns the shapes of the inputs, outputs and states. An unknown shape comes as []."""
        return in_shape, [in_shape[0]] * len(self.list_outputs()), []

    def infer_type(self, in_type: Any) -> Any:
        first = in_type[0] if in_type else np.float32
        groups = in_type, self.list_outputs(), self.list_auxiliary_states()
        return tuple([first] * len(group) for group in groups)

    def declare_backward_dependency(self, out_grad: Any, in_data: Any, out_data: Any) -> Any:
        """Returns those of the given numbers whose arrays `backward` reads. The other arrays are
        not kept."""
        return [*(out_grad if self.need_top_grad_ else ()), *in_data, *out_data]

    def create_operator(self, ctx: Any, in_shapes: Any, in_dtypes: Any) -> CustomOp:
        return CustomOp()


def register(reg_name: str) -> Callable[[_Prop], _Prop]:
    """Decorates a subclass of CustomOpProp, which `Custom(op_type=reg_name)` then uses."""

    def decorate(prop: _Prop) -> _Prop:
        custom.define(reg_name, lambda options: _PropDefinition(reg_name, prop, options))
        return prop

    return decorate


def get_all_registered_operators() -> list[str]:
    return sorted(OPERATORS)


class _PropDefinition:
    def __init__(self, name: str, prop: type[CustomOpProp], options: dict[str, str]) -> None:
        self.name = name
        with self.calling("__init__"):
            self.prop: CustomOpProp = prop(**options)  # type: ignore[arg-type]
        self.inputs, self.outputs = self.prop.list_arguments(), self.prop.list_outputs()
        self.states = self.prop.list_auxiliary_states()

    @contextmanager
    def calling(self, method: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise Error(f"{method} of custom operator {self.name!r} failed: {cause}") from error

    def _inferred(self, method: str, given: list[Any], read: Callable[[Any], Any]) -> list[Any]:
        """Calls a user's inference method, and returns what it says of each input, state and
        output. `given` is what is known of the inputs and states."""
        if len(given) != len(names := [*self.inputs, *self.states]):
            raise Error(f"{self.name!r} takes the inputs {', '.join(names)}")
        with self.calling(method):
            inputs, outputs, *rest = getattr(self.prop, method)(given[: len(self.inputs)])
            states = rest[0] if rest else []
            answers, asked = (inputs, states, outputs), (self.inputs, self.states, self.outputs)
            if list(map(len, answers)) != list(map(len, asked)):
                raise ValueError("it must answer for each input, output and auxiliary state")
            return [read(answer) for group in answers for answer in group]

    def relate_shapes(self, inputs: Slots, outputs: Slots) -> None:
        if inputs and not inputs[0].complete:
            return
        given = [list(slot.shape or ()) if slot.complete else [] for slot in inputs]
        try:
            shapes = self._inferred("infer_shape", given, as_shape)
        except Error:
            if all(given[: len(self.inputs)]):
                raise
            return  # it may need a shape that is yet to be found
        for slot, shape in zip((*inputs, *outputs), shapes, strict=False):
            slot.learn_shape(open_sizes(shape))

    def relate_dtypes(self, inputs: Slots, outputs: Slots) -> None:
        known = [slot.dtype for slot in inputs]
        if known and known[0] is None:
            return
        given = [np.dtype(dtype or known[0]).type for dtype in known]
        dtypes = self._inferred("infer_type", given, as_dtype)
        for slot, dtype in zip((*inputs, *outputs), dtypes, strict=False):
            if slot.dtype is None or slot in outputs:
                slot.learn_dtype(dtype)

    def lower(self, inputs: Sequence[Value], run: LoweringContext) -> Sequence[Value]:
        shapes = self._inferred("infer_shape", [list(x.shape) for x in inputs], as_shape)
        dtypes = self._inferred("infer_type", [x.dtype.type for x in inputs], as_dtype)
        results = tuple(map(TensorType, shapes, dtypes))[len(inputs) :]
        types, count = tuple(x.type for x in inputs), len(self.inputs)
        use = _Application(self, types[:count], types[count:], results)
        made = (_Forward if self.prop.need_top_grad_ else _CustomLoss)(use, run.training).apply(
            *inputs
        )
        run.updates.update(zip(inputs[count:], made[len(results) :], strict=True))
        return made[: len(results)]


@dataclass(frozen=True, eq=False, repr=False)
class _Application:
    """One node, whose forward and backward passes share an instance of the user's class."""

    definition: _PropDefinition
    inputs: tuple[TensorType, ...]
    states: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    late_states: list[Array] = field(default_factory=list)  # as the last backward left them

    @cached_property
    def instance(self) -> CustomOp:
        shapes, dtypes = [list(x.shape) for x in self.inputs], [x.dtype.type for x in self.inputs]
        with self.definition.calling("create_operator"):
            return self.definition.prop.create_operator(cpu(), shapes, dtypes)

    @cached_property
    def dependencies(self) -> tuple[int, ...]:
        """The positions of what `backward` reads, among the outputs' gradients, the inputs and the
        outputs."""
        first, second = len(self.outputs), len(self.outputs) + len(self.inputs)
        groups = map(list, (range(first), range(first, second), range(second, second + first)))
        with self.definition.calling("declare_backward_dependency"):
            return tuple(sorted(set(self.definition.prop.declare_backward_dependency(*groups))))

    def __repr__(self) -> str:
        return repr(self.definition.name)


def _copied(array: Array) -> Any:
    """Copies an array for the user's code, which may keep it or write to it."""
    return nd.array(array, cpu(), array.dtype)


def _zeros(types: Sequence[TensorType]) -> list[Any]:
    return [nd.zeros(type.shape, cpu(), type.dtype) for type in types]


@dataclass(frozen=True)
class _Call(HostPrimitive):
    repeatable = False
    use: _Application

    def operations(self, node: Node) -> float:
        return 100 * sum(value.size for value in (*node.inputs, *node.outputs))

    def working_bytes(self, node: Node) -> int:
        """Counts the copies that the user's code is given. What that code allocates cannot be
        known."""
        return sum(value.type.nbytes for value in (*node.inputs, *node.outputs))


@dataclass(frozen=True)
class _Forward(_Call, Stateful):
    """The forward pass of a user's operator. The states follow the inputs, and their new values
    follow the outputs."""

    training: bool

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        return self.use.outputs + self.use.states

    def reference(self, *arrays: Array) -> tuple[Array, ...]:
        instance, results = self.use.instance, _zeros(self.use.outputs)
        given, count = [_copied(array) for array in arrays], len(self.use.inputs)
        with self.use.definition.calling("forward"):
            instance.forward(
                is_train=self.training,
                req=["write"] * len(results),
                in_data=given[:count],
                out_data=list(results),
                aux=given[count:],
            )
        return tuple(map(np.asarray, results + given[count:]))

    def pullback(self, node: Node, arriving: Gradients) -> Gradients:
        use = self.use
        outputs, states = node.outputs[: len(use.outputs)], node.outputs[len(use.outputs) :]
        heads = [dy or full_like(y, 0) for dy, y in zip(arriving, outputs, strict=False)]
        known = [*heads, *node.inputs[: len(use.inputs)], *outputs]
        read = [*states, *[known[position] for position in use.dependencies]]
        after = [] if set(read) & set(node.outputs) else outputs[:1]  # so that forward runs
        return [*_Backward(use).apply(*read, *after), *[None] * len(states)]

    @property
    def state_count(self) -> int:
        return len(self.use.states)

    def take_late_states(self) -> list[Array]:
        states, self.use.late_states[:] = list(self.use.late_states), []
        return states


@dataclass(frozen=True)
class _CustomLoss(_Forward):
    is_loss = True


@dataclass(frozen=True)
class _Backward(_Call):
    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        return self.use.inputs

    def reference(self, *arrays: Array) -> tuple[Array, ...]:
        use, count = self.use, len(self.use.outputs)
        known, results = _zeros([*use.outputs, *use.inputs, *use.outputs]), _zeros(use.inputs)
        states = [_copied(array) for array in arrays[: len(use.states)]]
        for position, array in zip(use.dependencies, arrays[len(states) :], strict=False):
            known[position] = _copied(array)
        with use.definition.calling("backward"):
            use.instance.backward(
                req=["write"] * len(results),
                out_grad=known[:count],
                in_data=known[count:-count],
                out_data=known[-count:],
                in_grad=list(results),
                aux=list(states),
            )
        use.late_states[:] = map(np.asarray, states)
        return tuple(map(np.asarray, results))
