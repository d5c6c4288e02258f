"""A model's arrays, on each of its contexts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refold.compiler.padded_calls import SharedPlans
from refold.errors import Error
from refold.ir.types import TensorType
from refold.mx.context import Context, device_of
from refold.mx.executor import reused
from refold.mx.imperative.sparse_rows import looked_up, note_lookups
from refold.mx.imperative.tape import preserve_saved
from refold.mx.ndarray.ndarray import NDArray
from refold.runtime.arena import Arena
from refold.settings import current_options

HALF_UPDATED = (
    "training failed in the middle of an update, so only some parameters have had it; "
    "load the last checkpoint"
)


def add_into(total: NDArray, part: NDArray) -> None:
    """Adds `part` to `total` in place. Unlike `+=`, it allocates nothing on one device, and takes
    no GPU's total to the host."""
    preserve_saved(total._storage)
    rows = looked_up(total._storage)
    if total.context._gpu is None:
        with np.errstate(all="ignore"):
            np.add(total._values, part._values, out=total._values)
    else:
        target = total._as_torch()
        target.add_(part._as_torch().to(target.device))
    total._storage.version += 1
    note_lookups(total._storage, rows, looked_up(part._storage))


class Replica:
    """What the bindings of a model share on one context, whatever their shapes or buckets."""

    def __init__(self, context: Context) -> None:
        self.context, self.options = context, current_options()
        self.arena = Arena(device_of(context))
        self.plans = SharedPlans()
        self.arguments: dict[str, NDArray] = {}
        self.states: dict[str, NDArray] = {}
        self.gradients: dict[str, NDArray] = {}
        self.trained = False  # whether its auxiliary states may differ from the other contexts'
        self._buffers: dict[object, NDArray] = {}

    def kept(self, group: dict[str, NDArray], name: str, type: TensorType) -> NDArray:
        """Returns the one array of that name in `group`."""
        if name not in group:
            group[name] = NDArray._zeros(type, self.context)
        if (held := group[name]._type) != type:
            raise Error(f"parameter {name!r} is {held}, but these inputs need it to be {type}")
        return group[name]

    def buffer(self, role: object, type: TensorType) -> NDArray:
        """Returns the array for an input or an output. Arrays of one role overlap, since one
        binding runs at a time."""
        largest = self._buffers.get((role, type.dtype))
        if largest is None or largest.size < type.size:
            largest = self._buffers[role, type.dtype] = NDArray._zeros(type, self.context)
        return reused(largest, type)


class Replicas:
    """A store for each context. The first has the weights that are set, updated and saved. Each
    other device has one copy of them, whatever its number of contexts."""

    def __init__(self, contexts: Sequence[Context]) -> None:
        self.stores = [Replica(context) for context in contexts]
        self.first = self.stores[0]
        self.broadcast = False  # whether other workers have had the values that were last set
        self.half_updated = False  # an update stopped part way
        self._owners: dict[int | None, Replica] = {}  # of each device's weights
        for store in self.stores:
            self._owners.setdefault(store.context._gpu, store)

    def take_over(self, old: Replicas) -> None:
        old.unify_states()
        self.first.arguments, self.first.states = old.first.arguments, old.first.states
        self.half_updated = old.half_updated

    def require_consistent(self) -> None:
        if self.half_updated:
            raise Error(HALF_UPDATED)

    def furnish(self, store: Replica) -> None:
        """Gives a store whichever of the first one's weights and states it lacks."""
        owner, context = self._owners[store.context._gpu], store.context
        for name in self.first.arguments.keys() - store.arguments.keys():
            if name not in owner.arguments:
                owner.arguments[name] = self.first.arguments[name].copyto(owner.context)
            weight = owner.arguments[name]
            same = weight.context == context
            store.arguments[name] = (
                weight if same else NDArray(weight._array, context, weight._storage)
            )
        for name in self.first.states.keys() - store.states.keys():
            store.states[name] = self.first.states[name].copyto(context)

    def spread_weights(self) -> None:
        for store in list(self._owners.values())[1:]:
            for name, array in store.arguments.items():
                array[...] = self.first.arguments[name]

    def mean_states(self) -> dict[str, NDArray]:
        """Returns the auxiliary states, averaged over the contexts that have trained."""
        trained = [store.states for store in self.stores if store.trained]
        if not any(store.trained for store in self.stores[1:]):
            return self.first.states
        means = {}
        for name, own in self.first.states.items():
            found = [states[name].asnumpy() for states in trained if name in states]
            mean = np.mean(found, axis=0, dtype=np.float64)
            means[name] = NDArray._holding(np.asarray(mean), own.context, own.dtype)
        return means

    def unify_states(self) -> None:
        """Gives every context the mean of the auxiliary states."""
        means = self.mean_states()
        for store in self.stores:
            for name, array in store.states.items():
                if array is not means[name]:
                    array[...] = means[name]
            store.trained = False

    def spread(self) -> None:
        """Copies the first store's values to the others."""
        for store in self.stores:
            store.trained = False
        self.spread_weights()
        self.unify_states()
