"""An optimizer as part of an executor's step."""

from collections.abc import Sequence
from typing import NamedTuple

from refold.errors import Error
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.optimizer.base import Index
from refold.mx.optimizer.traced import (
    Combine,
    Form,
    Traced,
    arrays_in,
    foreign_state,
    optimizer_graph,
)
from refold.mx.optimizer.updater import Updater


class Weight(NamedTuple):
    key: Index
    name: str
    array: NDArray


class CompiledUpdate:
    """Works on the updater's own states, so steps taken here and by hand can be mixed."""

    def __init__(
        self,
        optimizer: Traced,
        updater: Updater,
        weights: Sequence[Weight],
        adds: bool,
        combine: Combine | None,
    ) -> None:
        """The last two are for `optimizer_graph`."""
        self.optimizer, self._updater, self._weights = optimizer, updater, weights
        self._forms = [self._form(weight) for weight in weights]
        pairs = list(zip(weights, self._forms, strict=True))
        self.names = [weight.name for weight in weights]
        self.graph = optimizer_graph([(w.name, form) for w, form in pairs], adds, combine)
        self.state_bytes = sum(type.nbytes for form in self._forms for type in form.states)
        self._numbers = [NDArray._zeros(form.numbers, w.array.context) for w, form in pairs]
        self._states: list[NDArray] | None = None

    def _form(self, weight: Weight) -> Form:
        optimizer, array = self.optimizer, weight.array
        master = optimizer._has_master_copy(array.dtype)
        return optimizer._form(weight.key, array, optimizer._state_count, master)

    def _arrays(self, weight: Weight, form: Form) -> list[NDArray]:
        state = self._updater._state(weight.key, weight.array)
        is_pair = form.master and isinstance(state, tuple)
        return arrays_in(self.optimizer._ordered(state) if is_pair else state)

    def advance(self) -> list[NDArray]:
        """Counts a step, and gives the states and the numbers for it."""
        states = list(map(self._arrays, self._weights, self._forms))
        flat = [array for group in states for array in group]
        if self._states is None or list(map(id, flat)) != list(map(id, self._states)):
            self._check(states)
            self._states = flat
        for weight, numbers in zip(self._weights, self._numbers, strict=True):
            numbers[...] = self.optimizer._advance(weight.key)
        return [*flat, *self._numbers]

    def _check(self, states: Sequence[Sequence[NDArray]]) -> None:
        """States may come from a file, and native code trusts their sizes."""
        for weight, form, group in zip(self._weights, self._forms, states, strict=True):
            if [getattr(array, "_type", None) for array in group] != form.states:
                needs = foreign_state(weight.name, self.optimizer, len(form.states))
                raise Error(f"{needs} for a weight of shape {weight.array.shape}")
