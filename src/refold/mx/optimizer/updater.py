"""An optimizer together with the state of each weight."""

import io
import json
import zipfile
import zlib
from typing import Any

import numpy as np

from refold.errors import Error
from refold.mx.context import Context, cpu
from refold.mx.formats.files import FileName, reading, writing
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.optimizer.base import Index, Optimizer


class Updater:
    """Call it with `(index, grad, weight)` to update a weight."""

    _unplaced: frozenset[Index] = frozenset()  # loaded, and not yet moved to their weight's context

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.states: dict[Index, Any] = {}

    def __call__(self, index: Index, grad: NDArray, weight: NDArray) -> None:
        self.optimizer.update_multi_precision(index, weight, grad, self._state(index, weight))

    def _state(self, index: Index, weight: NDArray) -> Any:
        if index not in self.states:
            self.states[index] = self.optimizer.create_state_multi_precision(index, weight)
        elif index in self._unplaced:
            self._unplaced -= {index}
            self.states[index] = _placed(self.states[index], weight.context)
        return self.states[index]

    def _summary(self) -> str:
        """What workers compare, since each updates its own copy of the weights."""
        optimizer = self.optimizer
        names = "learning_rate", "rescale_grad", "wd", "clip_gradient", "num_update"
        own = getattr(optimizer, "_settings", ())
        numbers = {name: getattr(optimizer, name, None) for name in (*names, *own)}
        settings = ", ".join(f"{n}={float(x):.9g}" for n, x in numbers.items() if x is not None)
        factors = [sorted(map(repr, x.items())) for x in (optimizer.lr_mult, optimizer.wd_mult)]
        return (
            f"{type(optimizer).__name__}({settings}), {len(self.states)} states, and lr_mult and "
            f"wd_mult of checksum {zlib.crc32(repr(factors).encode()):08x}"
        )

    def get_states(self, dump_optimizer: bool = False) -> bytes:
        """The states as a NumPy archive; with `dump_optimizer`, the step counts too."""
        arrays: dict[str, Any] = {}

        def describe(state: Any) -> Any:
            if isinstance(state, NDArray):
                arrays[name := f"array{len(arrays)}"] = state._values
                return {"array": name}
            if isinstance(state, tuple | list):
                return list(map(describe, state))
            if state is None or isinstance(state, int | float | str):
                return state
            raise Error(f"cannot save an optimizer state that holds a {type(state).__name__}")

        counts = self.optimizer._index_update_count if dump_optimizer else {}
        layout = [[i, describe(state), counts.get(i)] for i, state in self.states.items()]
        archive = io.BytesIO()
        np.savez(archive, layout=json.dumps(layout), **arrays)
        return archive.getvalue()

    def set_states(self, states: bytes) -> None:
        def rebuild(part: Any) -> Any:
            if isinstance(part, dict):
                return NDArray._holding(archive[part["array"]], cpu())
            return tuple(map(rebuild, part)) if isinstance(part, list) else part

        try:
            with np.load(io.BytesIO(states), allow_pickle=False) as archive:
                layout = json.loads(str(archive["layout"]))
                self.states = {index: rebuild(state) for index, state, _ in layout}
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            raise Error(
                "these are not optimizer states saved by Refold; MXNet's are pickles, which are "
                "never loaded"
            ) from None
        self._unplaced = frozenset(self.states)
        if counts := {index: count for index, _, count in layout if count is not None}:
            self.optimizer._index_update_count = counts
            self.optimizer.num_update = max(counts.values())

    def _save(self, fname: FileName, dump_optimizer: bool = False) -> None:
        with writing(fname) as file:
            file.write(self.get_states(dump_optimizer))

    def _load(self, fname: FileName) -> None:
        with reading(fname) as file:
            self.set_states(file.read())


def _placed(state: Any, context: Context) -> Any:
    if isinstance(state, tuple):
        return tuple(_placed(part, context) for part in state)
    return state.as_in_context(context) if isinstance(state, NDArray) else state


def get_updater(optimizer: Optimizer) -> Updater:
    return Updater(optimizer)
