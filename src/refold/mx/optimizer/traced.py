"""Optimizers whose rule is a graph, which is evaluated by hand or compiled into a step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations
from typing import Any, TypeGuard

import numpy as np

from refold.compiler import compile_step
from refold.errors import Error
from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Origin, Value, origin_scope, parameter
from refold.ir.step import Step
from refold.ir.types import FLOAT32, TensorType, widened
from refold.ir.views import reshape, slice_axis
from refold.mx.context import device_of
from refold.mx.ndarray.ndarray import NDArray, deliver
from refold.mx.optimizer.base import Index, Optimizer
from refold.runtime.device import Device
from refold.runtime.executable import Executable
from refold.runtime.frame import Frame
from refold.runtime.reference import evaluate
from refold.runtime.tensors import may_share_memory
from refold.settings import Options, current_options
from refold.train.optimizers import Formula, Numbers

_WORTH_COMPILING = 2**18  # elements; on fewer, NumPy takes less time than compiling would

Combine = Callable[[Sequence[Value]], list[Value]]


class Traced(Optimizer):
    """Every number that the rule reads is an input of its graph, so any may change between steps
    at no cost."""

    _rule: Formula
    _clips_at_zero = False  # MXNet's optimizers differ on whether clip_gradient=0 means none
    _settings: tuple[str, ...] = ()  # the attributes that the rule reads
    _derived: tuple[str, ...] = ()  # the further numbers that `_derive` gives
    _sources: tuple[str, ...] = ()  # the numeric attributes that only `_derive` reads

    @property
    def _state_count(self) -> int:
        """How many arrays like the weight it keeps."""
        raise NotImplementedError

    def _state_shape(self, weight: NDArray) -> tuple[int, ...]:
        return weight.shape

    def _rule_for(self, index: Index) -> Formula:
        return self._rule

    def _derive(self, index: Index, step: int) -> Sequence[float]:
        return ()

    def _form(self, index: Index, weight: NDArray, state_count: int, master: bool) -> "Form":
        names = "lr", "wd", "rescale", "clip", *self._settings, *self._derived
        shapes = (self._state_shape(weight),) * state_count
        return Form(self._rule_for(index), names, weight._type, shapes, master)

    def _advance(self, index: Index) -> list[float]:
        """Counts a step for one weight, and gives its numbers in the order of `Form.names`."""
        self._update_count(index)
        clip = self.clip_gradient if self._clips_at_zero else self.clip_gradient or None
        return [
            self._get_lr(index),
            self._get_wd(index),
            self.rescale_grad,
            math.inf if clip is None or clip < 0 else clip,
            *[getattr(self, name) for name in self._settings],
            *self._derive(index, self._index_update_count[index]),
        ]

    def _first_state(self, weight: NDArray) -> Any:
        type = TensorType(self._state_shape(weight), weight._type.dtype)
        states = [NDArray._zeros(type, weight.context) for _ in range(self._state_count)]
        return tuple(states) if len(states) > 1 else next(iter(states), None)

    def create_state(self, index: Index, weight: NDArray) -> Any:
        return self._first_state(weight)

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """Takes one of each, or a list of each."""
        if isinstance(index, list | tuple):
            for each in zip(index, weight, grad, state, strict=True):
                Traced.update(self, *each)
            return
        name, states = self.idx2name.get(index, index), arrays_in(state)
        # The one state that may come and go is that of a momentum which a script changes.
        if len(states) != self._state_count and (
            abs(len(states) - self._state_count) > 1 or not hasattr(self, "momentum")
        ):
            raise Error(foreign_state(name, self, self._state_count))
        form = self._form(index, weight, len(states), master=False)
        require_shapes(f"weight {name!r}", form, grad, states)
        take_step(form, weight, grad, states, self._advance(index))


def foreign_state(name: Index, optimizer: Traced, count: int) -> str:
    return (
        f"the optimizer state of {name!r} was made for another weight or optimizer: "
        f"{type(optimizer).__name__} needs {count} arrays"
    )


def require_shapes(what: str, form: "Form", grad: NDArray, states: Sequence[NDArray]) -> None:
    for type, array in zip((form.weight, *form.states), (grad, *states), strict=True):
        if array.shape != type.shape:
            raise Error(f"{what} has shape {form.weight.shape}, not {array.shape}")


def take_step(
    form: "Form", weight: NDArray, grad: NDArray, states: Sequence[NDArray], values: Sequence[float]
) -> None:
    """Changes the weight and its states in place."""
    numbers = NDArray._holding(np.array(values, form.numbers.dtype), weight.context)
    given = [weight, grad.astype(weight.dtype, copy=False), *states, numbers]
    is_worthwhile = weight.size >= _WORTH_COMPILING or weight.context._gpu is not None
    if is_worthwhile and _suit_native_code(given, _alone(form)):
        _run_natively(form, given)
    else:
        results = evaluate(_alone(form), [array._values for array in given])
        # A result may be one of the inputs, which an earlier result would overwrite.
        deliver([np.array(result) for result in results], weight.context, out=[weight, *states])


def is_compilable(optimizer: Optimizer) -> TypeGuard[Traced]:
    """Whether its rule is all that it does to a weight."""
    hooks = "update", "update_multi_precision", "create_state", "create_state_multi_precision"
    return isinstance(optimizer, Traced) and all(
        getattr(getattr(optimizer, name), "__func__", None) is getattr(Traced, name)
        for name in hooks
    )


def arrays_in(state: Any) -> list[NDArray]:
    if isinstance(state, tuple | list):
        return [array for part in state for array in arrays_in(part)]
    return [] if state is None else [state]


@dataclass(frozen=True)
class Form:
    """All that the graph for one weight depends on."""

    rule: Formula
    names: tuple[str, ...]  # of the numbers that it reads
    weight: TensorType
    state_shapes: tuple[tuple[int, ...], ...]
    master: bool = False  # one more state comes first: the weight, in float32

    @property
    def numbers(self) -> TensorType:
        return TensorType((len(self.names),), widened(self.weight.dtype))

    @property
    def states(self) -> list[TensorType]:
        shapes = (self.weight.shape,) * self.master + self.state_shapes
        return [TensorType(x, FLOAT32 if self.master else self.weight.dtype) for x in shapes]

    def apply(
        self, weight: Value, grad: Value, states: Sequence[Value], numbers: Value
    ) -> list[Value]:
        """The next weight and states. 16-bit floats are worked on in 32 bits."""
        scalars = [reshape(slice_axis(numbers, 0, i, i + 1), ()) for i in range(numbers.size)]
        n = Numbers(**dict(zip(self.names, scalars, strict=True)))
        first, *rest = (cast(x, numbers.dtype) for x in [weight, *states][self.master :])
        new = list(self.rule(n, first, cast(grad, numbers.dtype) * n.rescale, *rest))
        pairs = zip(new[: self.master] + new, [weight, *states], strict=True)
        return [cast(value, old.dtype) for value, old in pairs]


def optimizer_graph(
    forms: Sequence[tuple[str, Form]], adds: bool = False, combine: Combine | None = None
) -> Graph:
    """Updates the named weights, in the form that `Step.optimizer` takes. If it `adds`, its last
    parameters are further terms of the gradients. The gradients then go through `combine`."""
    weights = [parameter(name, form.weight) for name, form in forms]
    grads = [parameter(name, form.weight) for name, form in forms]
    states = [[parameter(name, type) for type in form.states] for name, form in forms]
    numbers = [parameter(name, form.numbers) for name, form in forms]
    terms = [parameter(name, form.weight) for name, form in forms if adds]
    totals = list(grads)
    for i, term in enumerate(terms):
        with origin_scope(Origin(forms[i][0])):
            totals[i] += term
    totals = combine(totals) if combine else totals
    new = []
    for i, (name, form) in enumerate(forms):
        with origin_scope(Origin(name)):
            new.append(form.apply(weights[i], totals[i], states[i], numbers[i]))
    return Graph(
        (*weights, *grads, *[state for group in states for state in group], *numbers, *terms),
        (*[group[0] for group in new], *[state for group in new for state in group[1:]]),
    )


@lru_cache(maxsize=1024)
def _alone(form: Form) -> Graph:
    return optimizer_graph([("weight", form)])


def _suit_native_code(arrays: Sequence[NDArray], graph: Graph) -> bool:
    memory = [array._array for array in arrays]
    return (
        [array._type for array in arrays] == [value.type for value in graph.parameters]
        and len({array.context._gpu for array in arrays}) == 1
        and all(values.flags.c_contiguous for values in memory)
        and not any(may_share_memory(*pair) for pair in combinations(memory, 2))
    )


def _run_natively(form: Form, arrays: Sequence[NDArray]) -> None:
    """Takes the weight, the gradient, the states and the numbers."""
    options, device = replace(current_options(), memory="keep"), device_of(arrays[0].context)
    Frame(_executable(form, options, device), [array._tensor for array in arrays]).run()


@lru_cache(maxsize=256)
def _executable(form: Form, options: Options, device: Device) -> Executable:
    replaced = (0, *range(2, 2 + len(form.states)))
    return compile_step(Step.forward(_alone(form), states=replaced), options, device)
