"""An optimizer as part of an executor's step, or as one step for many weights."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

from refold.errors import Error
from refold.mx.compat.nested import present_leaves
from refold.mx.context import device_of
from refold.mx.imperative.evaluation import compile_update
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.optimizer.base import Index
from refold.mx.optimizer.traced import TracedOptimizer, foreign_state
from refold.mx.optimizer.updater import Updater
from refold.runtime.frame import Frame
from refold.settings import current_options
from refold.train.updates import Combine, Update, update_graph


class Weight(NamedTuple):
    key: Index
    name: str
    array: NDArray


class CompiledUpdate:
    """An optimizer's update as a graph. It works on the updater's own states, so steps taken here
    and by hand can be mixed."""

    def __init__(
        self,
        optimizer: TracedOptimizer,
        updater: Updater,
        weights: Sequence[Weight],
        adds: bool,
        combine: Combine | None,
    ) -> None:
        """`adds` and `combine` are passed to `update_graph`."""
        self.optimizer, self._updater, self._weights = optimizer, updater, weights
        self._updates = [self._update_of(weight) for weight in weights]
        pairs = list(zip(weights, self._updates, strict=True))
        self.names = [weight.name for weight in weights]
        self.graph = update_graph([(w.name, update) for w, update in pairs], adds, combine)
        self.state_bytes = sum(type.nbytes for update in self._updates for type in update.states)
        self._numbers = [NDArray._zeros(update.numbers, w.array.context) for w, update in pairs]
        self._states: list[NDArray] | None = None

    def _update_of(self, weight: Weight) -> Update:
        optimizer, array = self.optimizer, weight.array
        master = optimizer._has_master_copy(array.dtype)
        return optimizer._update_of(weight.key, array, optimizer._state_count, master)

    def _arrays(self, weight: Weight, update: Update) -> list[NDArray]:
        state = self._updater._state(weight.key, weight.array)
        is_pair = update.master and isinstance(state, tuple)
        return present_leaves(self.optimizer._ordered(state) if is_pair else state)

    def advance(self) -> list[NDArray]:
        """Counts a step, and gives the states and the numbers for it."""
        states = list(map(self._arrays, self._weights, self._updates))
        flat = [array for group in states for array in group]
        if self._states is None or list(map(id, flat)) != list(map(id, self._states)):
            self._check(states)
            self._states = flat
        for weight, numbers in zip(self._weights, self._numbers, strict=True):
            numbers[...] = self.optimizer._advance(weight.key)
        return [*flat, *self._numbers]

    def _check(self, states: Sequence[Sequence[NDArray]]) -> None:
        """Checks the states' types, since they may come from a file and native code trusts their
        sizes."""
        for weight, update, group in zip(self._weights, self._updates, states, strict=True):
            if [getattr(array, "_type", None) for array in group] != update.states:
                needs = foreign_state(weight.name, self.optimizer, len(update.states))
                raise Error(f"{needs} for a weight of shape {weight.array.shape}")


class UpdateStep:
    """Updates weights of one context in a single call, from gradients that exist already."""

    def __init__(
        self, optimizer: TracedOptimizer, updater: Updater, weights: Sequence[Weight]
    ) -> None:
        """Raises if the updater has states that the optimizer would not make now."""
        self._update = update = CompiledUpdate(optimizer, updater, weights, False, None)
        update._check(list(map(update._arrays, weights, update._updates)))
        self._weights, device = [x.array for x in weights], device_of(weights[0].array.context)
        self._executable = compile_update(update.graph, len(weights), current_options(), device)
        self._frame: Frame | None = None
        self._bound: list[NDArray] = []

    def __call__(self, gradients: Sequence[NDArray]) -> None:
        arrays = [*self._weights, *gradients, *self._update.advance()]
        if self._frame is None or any(map(operator.is_not, arrays, self._bound)):
            self._frame, self._bound = Frame(self._executable, [x._tensor for x in arrays]), arrays
        self._frame.run()
