"""Optimizers whose rule is a graph, which is evaluated by hand or compiled into a step."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, TypeGuard

from refold.errors import Error
from refold.ir.types import TensorType
from refold.mx.compat.nested import present_leaves
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.ndarray.stepping import require_shapes, take_step
from refold.mx.optimizer.base import Index, Optimizer
from refold.runtime.frame import interrupts_deferred
from refold.train.optimizers import Formula
from refold.train.updates import Update


class TracedOptimizer(Optimizer):
    """An optimizer whose rule is a graph. Every number that the rule reads is an input of its
    graph, so any may change between steps at no cost."""

    _rule: Formula
    _clips_at_zero = False  # MXNet's optimizers differ on whether clip_gradient=0 means none
    _settings: tuple[str, ...] = ()  # the attributes that the rule reads
    _derived: tuple[str, ...] = ()  # the further numbers that `_derive` gives
    _sources: tuple[str, ...] = ()  # the numeric attributes that only `_derive` reads

    @property
    def _state_count(self) -> int:
        """How many arrays like the weight the optimizer keeps."""
        raise NotImplementedError

    def _is_lazy(self) -> bool:
        """Returns whether the optimizer skips the rows that a row-sparse gradient lacks."""
        return False

    def _state_shape(self, weight: NDArray) -> tuple[int, ...]:
        return weight.shape

    def _rule_for(self, index: Index) -> Formula:
        return self._rule

    def _derive(self, index: Index, step: int) -> Sequence[float]:
        return ()

    def _update_of(self, index: Index, weight: NDArray, state_count: int, master: bool) -> Update:
        names = "lr", "wd", "rescale", "clip", *self._settings, *self._derived
        shapes = (self._state_shape(weight),) * state_count
        return Update(self._rule_for(index), names, weight._type, shapes, master)

    def _advance(self, index: Index) -> list[float]:
        """Counts a step for one weight, and gives its numbers in the order of `Update.names`."""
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

    @interrupts_deferred()
    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """Updates a weight and its state in place. Each argument may be a list."""
        given = index, weight, grad, state
        step = type(self).step if _has_own_step(self) else TracedOptimizer.step
        step(self, *(given if isinstance(index, list | tuple) else [[x] for x in given]))

    @interrupts_deferred()
    def step(self, indices: Any, weights: Any, grads: Any, states: Any) -> None:
        for each in zip(indices, weights, grads, states, strict=True):
            self._apply_rule(*each)

    def _apply_rule(self, index: Index, weight: NDArray, grad: NDArray, state: Any) -> None:
        name, states = self.idx2name.get(index, index), present_leaves(state)
        # The one state that may come and go is that of a momentum which a script changes.
        if len(states) != self._state_count and (
            abs(len(states) - self._state_count) > 1 or not hasattr(self, "momentum")
        ):
            raise Error(foreign_state(name, self, self._state_count))
        update = self._update_of(index, weight, len(states), master=False)
        require_shapes(f"weight {name!r}", update, grad, states)
        lazy = updates_lazily(self, grad)
        take_step(update, weight, grad, states, self._advance(index), lazy)


def _has_own_step(optimizer: TracedOptimizer) -> bool:
    """Returns whether a subclass writes MXNet 2's `step`. Older ones may reuse the name."""
    step = type(optimizer).step
    is_own = step is not TracedOptimizer.step and inspect.isfunction(step)
    return is_own and len(inspect.signature(step).parameters) == 5


def updates_lazily(optimizer: Optimizer, gradient: NDArray) -> bool:
    """Returns whether the optimizer skips the rows that this gradient lacks, which no compiled step
    does."""
    return (
        gradient._is_row_sparse and isinstance(optimizer, TracedOptimizer) and optimizer._is_lazy()
    )


def foreign_state(name: Index, optimizer: TracedOptimizer, count: int) -> str:
    return (
        f"the optimizer state of {name!r} was made for another weight or optimizer: "
        f"{type(optimizer).__name__} needs {count} arrays"
    )


def is_compilable(optimizer: Optimizer) -> TypeGuard[TracedOptimizer]:
    """Returns whether the optimizer's rule is all that it does to a weight."""
    hooks = "update", "update_multi_precision", "create_state", "create_state_multi_precision"
    if not isinstance(optimizer, TracedOptimizer) or _has_own_step(optimizer):
        return False
    return all(
        getattr(getattr(optimizer, name), "__func__", None) is getattr(TracedOptimizer, name)
        for name in hooks
    )
