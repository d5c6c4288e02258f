"""An optimizer together with the state of each weight."""

import zlib
from typing import Any

from refold.mx.context import Context
from refold.mx.formats.files import FileName, reading, writing
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.optimizer import saving
from refold.mx.optimizer.base import Index, Optimizer
from refold.runtime.frame import interrupts_deferred


class Updater:
    """Updates a weight when called with `(index, grad, weight)`, or with a list of each."""

    _unplaced: frozenset[Index] = frozenset()  # loaded, and not yet moved to their weight's context

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.states: dict[Index, Any] = {}

    @interrupts_deferred()
    def __call__(self, index: Any, grad: Any, weight: Any) -> None:
        if isinstance(index, list | tuple):
            for each in zip(index, grad, weight, strict=True):
                self(*each)
        else:
            self.optimizer.update_multi_precision(index, weight, grad, self._state(index, weight))

    def _state(self, index: Index, weight: NDArray) -> Any:
        if index not in self.states:
            self.states[index] = self.optimizer.create_state_multi_precision(index, weight)
        elif index in self._unplaced:
            self._unplaced -= {index}
            self.states[index] = self.sync_state_context(self.states[index], weight.context)
        return self.states[index]

    def sync_state_context(self, state: Any, context: Context) -> Any:
        """Returns the state with its arrays on that context."""
        if isinstance(state, tuple | list):
            parts = [self.sync_state_context(part, context) for part in state]
            return tuple(parts) if isinstance(state, tuple) else parts
        if isinstance(state, dict):
            return {key: self.sync_state_context(part, context) for key, part in state.items()}
        return state.as_in_context(context) if isinstance(state, NDArray) else state

    def _summary(self) -> str:
        """Describes the optimizer for workers to compare, since each updates its own copy of the
        weights."""
        optimizer = self.optimizer
        names = "learning_rate", "rescale_grad", "wd", "clip_gradient", "num_update"
        own = *getattr(optimizer, "_settings", ()), *getattr(optimizer, "_sources", ())
        numbers = {name: getattr(optimizer, name, None) for name in (*names, *own)}
        settings = ", ".join(f"{n}={float(x):.9g}" for n, x in numbers.items() if x is not None)
        factors = [sorted(map(repr, x.items())) for x in (optimizer.lr_mult, optimizer.wd_mult)]
        return (
            f"{type(optimizer).__name__}({settings}), {len(self.states)} states, and lr_mult and "
            f"wd_mult of checksum {zlib.crc32(repr(factors).encode()):08x}"
        )

    def get_states(self, dump_optimizer: bool = False) -> bytes:
        """Returns the states and how far the optimizer has come; with `dump_optimizer`, its kind,
        its settings and its schedule too."""
        return saving.dumps(self.states, self.optimizer, dump_optimizer)

    def set_states(self, states: bytes) -> None:
        self.states, self.optimizer = saving.loads(states, self.optimizer)
        self._unplaced = frozenset(self.states)

    def _save(self, fname: FileName, dump_optimizer: bool = False) -> None:
        with writing(fname) as file:
            file.write(self.get_states(dump_optimizer))

    def _load(self, fname: FileName) -> None:
        with reading(fname) as file:
            self.set_states(file.read())


def get_updater(optimizer: Optimizer) -> Updater:
    return Updater(optimizer)
