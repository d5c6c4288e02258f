"""Optimizers whose rule is a graph, which is evaluated by hand or compiled into a step."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations
from types import SimpleNamespace
from typing import Any, TypeGuard

import numpy as np

from refold.compile import Arena, Program, compile_step
from refold.errors import Error
from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Origin, Value, parameter, working_for
from refold.ir.types import FLOAT32, TensorType, widened
from refold.ir.views import reshape, slice_axis
from refold.mx.context import runtime_of
from refold.mx.ndarray.ndarray import NDArray, deliver
from refold.mx.optimizer.base import Index, Optimizer
from refold.runtime.base import Runtime, may_share_memory
from refold.runtime.reference import evaluate
from refold.settings import Options, current_options
from refold.step import Step

_WORTH_COMPILING = 2**18  # elements; on fewer, NumPy takes less time than compiling would

Numbers = SimpleNamespace  # the settings of one step, each a value of no dimensions


class Traced(Optimizer):
    """Every number that the rule reads is an input of its graph, so any may change between steps
    at no cost."""

    _settings: tuple[str, ...] = ()  # the attributes that the rule reads
    _derived: tuple[str, ...] = ()  # the further numbers that `_derive` gives

    @property
    def _state_count(self) -> int:
        """How many arrays like the weight it keeps."""
        raise NotImplementedError

    @staticmethod
    def _rule(n: Numbers, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
        """The next weight and states. `grad` is already rescaled, but not yet clipped."""
        raise NotImplementedError

    def _derive(self, step: int) -> Sequence[float]:
        return ()

    def _advance(self, index: Index) -> list[float]:
        """Counts a step for one weight, and gives its numbers in the order of `Form.names`."""
        self._update_count(index)
        clip = self.clip_gradient
        return [
            self._get_lr(index),
            self._get_wd(index),
            self.rescale_grad,
            math.inf if clip is None or clip < 0 else clip,
            *[getattr(self, name) for name in self._settings],
            *self._derive(self._index_update_count[index]),
        ]

    def create_state(self, index: Index, weight: NDArray) -> Any:
        states = [NDArray._zeros(weight._type, weight.context) for _ in range(self._state_count)]
        return tuple(states) if len(states) > 1 else next(iter(states), None)

    def update(self, index: Index, weight: NDArray, grad: NDArray, state: Any) -> None:
        states = arrays_in(state)
        for array in (grad, *states):
            if array.shape != weight.shape:
                name = self.idx2name.get(index, index)
                raise Error(f"weight {name!r} has shape {weight.shape}, not {array.shape}")
        form = Form(type(self), weight._type, len(states))
        numbers = NDArray._holding(
            np.array(self._advance(index), form.numbers.dtype), weight.context
        )
        given = [weight, grad.astype(weight.dtype, copy=False), *states, numbers]
        is_worthwhile = weight.size >= _WORTH_COMPILING or weight.context._gpu is not None
        if is_worthwhile and _suit_native_code(given, _alone(form)):
            _run_natively(form, given)
        else:
            results = evaluate(_alone(form), [array._values for array in given])
            deliver(results, weight.context, out=[weight, *states])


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

    optimizer: type[Traced]
    weight: TensorType
    state_count: int
    master: bool = False  # one more state comes first: the weight, in float32

    @property
    def names(self) -> tuple[str, ...]:
        return ("lr", "wd", "rescale", "clip", *self.optimizer._settings, *self.optimizer._derived)

    @property
    def numbers(self) -> TensorType:
        return TensorType((len(self.names),), widened(self.weight.dtype))

    @property
    def states(self) -> list[TensorType]:
        type = TensorType(self.weight.shape, FLOAT32) if self.master else self.weight
        return [type] * (self.master + self.state_count)

    def apply(
        self, weight: Value, grad: Value, states: Sequence[Value], numbers: Value
    ) -> list[Value]:
        """The next weight and states. 16-bit floats are worked on in 32 bits."""
        scalars = [reshape(slice_axis(numbers, 0, i, i + 1), ()) for i in range(numbers.size)]
        n = Numbers(**dict(zip(self.names, scalars, strict=True)))
        first, *rest = (cast(x, numbers.dtype) for x in [weight, *states][self.master :])
        new = list(self.optimizer._rule(n, first, cast(grad, numbers.dtype) * n.rescale, *rest))
        pairs = zip(new[: self.master] + new, [weight, *states], strict=True)
        return [cast(value, old.dtype) for value, old in pairs]


def optimizer_graph(forms: Sequence[tuple[str, Form]]) -> Graph:
    """Updates the named weights, in the form that `Step.optimizer` takes."""
    weights = [parameter(name, form.weight) for name, form in forms]
    grads = [parameter(name, form.weight) for name, form in forms]
    states = [[parameter(name, type) for type in form.states] for name, form in forms]
    numbers = [parameter(name, form.numbers) for name, form in forms]
    new = []
    for i, (name, form) in enumerate(forms):
        with working_for(Origin(name)):
            new.append(form.apply(weights[i], grads[i], states[i], numbers[i]))
    return Graph(
        (*weights, *grads, *[state for group in states for state in group], *numbers),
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
    options, runtime = replace(current_options(), memory="keep"), runtime_of(arrays[0].context)
    program = _program(form, options, runtime, threading.get_ident())
    try:
        program.bind(arrays)
        program.forward()
    finally:
        program.bind(())
        for position in _replaced(form):
            arrays[position]._storage.version += 1


def _replaced(form: Form) -> tuple[int, ...]:
    return (0, *range(2, 2 + form.state_count))


@lru_cache(maxsize=256)
def _program(form: Form, options: Options, runtime: Runtime, thread: int) -> Program:
    """A program is bound to one set of arrays at a time, so each thread has its own."""
    return compile_step(Step(_alone(form), states=_replaced(form)), options, Arena(runtime))
