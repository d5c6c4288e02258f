"""`mx.kv`: a store of arrays by key, inside one process."""

from collections.abc import Callable, Iterator
from typing import Any

from refold.errors import Error
from refold.mx.binding import require_like
from refold.mx.formats.files import FileName
from refold.mx.messages import require_known
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.optimizer import Optimizer, Updater
from refold.mx.optimizer.base import Index
from refold.mx.refusals import refuse

__all__ = ["KVStore", "create"]

_LOCAL = (
    "local",
    "device",
    "nccl",
    "local_update_cpu",
    "local_allreduce_cpu",
    "local_allreduce_device",
)


class KVStore:
    """Each method takes a key or a list of keys, and for each an array or a list of arrays."""

    rank, num_workers = 0, 1

    def __init__(self, type: str) -> None:
        self.type = type
        self._values: dict[Index, NDArray] = {}
        self._updater: Callable[[Any, NDArray, NDArray], object] | None = None

    def init(self, key: Any, value: Any) -> None:
        for name, arrays in _grouped(key, value):
            if name in self._values:
                raise Error(f"the kvstore already has the key {name!r}")
            self._values[name] = arrays[0].copy()

    def _entries(self, key: Any, value: Any) -> Iterator[tuple[Index, NDArray, list[NDArray]]]:
        for name, arrays in _grouped(key, value):
            if name not in self._values:
                raise Error(f"the kvstore has no key {name!r}; call init first")
            for array in arrays:
                require_like(self._values[name], array.shape, f"an array for the key {name!r}")
            yield name, self._values[name], arrays

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        """The sum of the arrays replaces the stored one or, with an optimizer, is its gradient."""
        for name, stored, arrays in self._entries(key, value):
            total = sum(arrays[1:], arrays[0])
            if self._updater is None:
                stored[...] = total
            else:
                self._updater(name, total, stored)

    def pull(
        self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = True
    ) -> None:
        for _, stored, arrays in self._entries(key, out):
            for array in arrays:
                array[...] = stored

    def pushpull(self, key: Any, value: Any, out: Any = None, priority: int = 0) -> None:
        self.push(key, value)
        self.pull(key, value if out is None else out)

    def broadcast(self, key: Any, value: Any, out: Any, priority: int = 0) -> None:
        self.init(key, value)
        self.pull(key, out)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        self._set_updater(Updater(optimizer))

    def _set_updater(self, updater: Callable[[Any, NDArray, NDArray], object]) -> None:
        self._updater = updater

    def save_optimizer_states(self, fname: FileName, dump_optimizer: bool = False) -> None:
        self._optimizing()._save(fname, dump_optimizer)

    def load_optimizer_states(self, fname: FileName) -> None:
        self._optimizing()._load(fname)

    def _optimizing(self) -> Updater:
        if not isinstance(self._updater, Updater):
            raise Error("this kvstore has no optimizer; call set_optimizer first")
        return self._updater


def _grouped(key: Any, value: Any) -> Iterator[tuple[Index, list[NDArray]]]:
    keys, values = (key, value) if isinstance(key, list | tuple) else ([key], [value])
    if not isinstance(values, list | tuple) or len(keys) != len(values):
        raise Error(f"the kvstore needs a value for each of {len(keys)} keys")
    for name, given in zip(keys, values, strict=True):
        arrays = list(given) if isinstance(given, list | tuple) else [given]
        if not arrays or not all(isinstance(array, NDArray) for array in arrays):
            raise Error(f"the value for the key {name!r} must be an NDArray or a list of them")
        yield name, arrays


def create(name: str = "local") -> KVStore:
    """All the local kinds are the same store."""
    if str(name).startswith(("dist", "horovod", "byteps")):
        refuse(f"kvstore {name!r}", "distributed training")
    require_known([str(name).lower()], _LOCAL, "kvstore")
    return KVStore(name)
