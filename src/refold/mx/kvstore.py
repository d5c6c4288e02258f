"""`mx.kv`: a store of arrays by key, in one process or alike in several."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from refold.errors import Error
from refold.mx.compat.messages import require_known
from refold.mx.compat.refusals import refuse
from refold.mx.formats.files import FileName
from refold.mx.ndarray.ndarray import NDArray, require_like
from refold.mx.optimizer import Optimizer, Updater
from refold.mx.optimizer.base import Index
from refold.mx.optimizer.summing import sum_over_workers
from refold.runtime.collectives import Workers, joined
from refold.runtime.frame import interrupts_deferred
from refold.runtime.tensors import Tensor

__all__ = ["KVStore", "create"]

_LOCAL = (
    "local",
    "device",
    "nccl",
    "local_update_cpu",
    "local_allreduce_cpu",
    "local_allreduce_device",
)
_DISTRIBUTED = ("dist_sync", "dist_device_sync", "dist_sync_device", "dist_device", "dist")


class _Total(NamedTuple):
    key: Index
    stored: NDArray
    pushed: NDArray  # the sum of what was pushed


class KVStore:
    """A store of arrays by key. Each method takes a key or a list of keys, and for each an array or
    a list of arrays.

    If it is distributed, every worker holds all the values, and must make the same calls of `init`
    and `push` in the same order.
    """

    def __init__(self, type: str, workers: Workers | None = None) -> None:
        self.type, self._workers = type, workers
        self.rank, self.num_workers = (workers.rank, workers.count) if workers else (0, 1)
        self._values: dict[Index, NDArray] = {}
        self._updater: Callable[[Any, NDArray, NDArray], object] | None = None

    def init(self, key: Any, value: Any) -> None:
        """Stores the first value of each key. All workers get the values of worker 0."""
        new: dict[Index, NDArray] = {}
        for name, arrays in _grouped(key, value):
            if name in self._values or name in new:
                raise Error(f"the kvstore already has the key {name!r}")
            new[name] = arrays[0].copy()
        if self._workers:
            arrays_by_key = _described(list(new), list(new.values()))
            self._workers.broadcast_all("initialising keys", arrays_by_key)
        self._values |= new

    def _entries(self, key: Any, value: Any) -> Iterator[tuple[Index, NDArray, list[NDArray]]]:
        for name, arrays in _grouped(key, value):
            if name not in self._values:
                raise Error(f"the kvstore has no key {name!r}; call init first")
            for array in arrays:
                require_like(self._values[name], array.shape, f"an array for the key {name!r}")
            yield name, self._values[name], arrays

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        """The sum of the arrays, over all workers, replaces the stored one or, with an optimizer,
        is its gradient."""
        totals = (
            _Total(name, stored, _total(arrays, stored))
            for name, stored, arrays in self._entries(key, value)
        )
        summed = self._over_workers(totals)
        with interrupts_deferred():
            for name, stored, total in summed:
                if self._updater is None:
                    stored[...] = total
                else:
                    self._updater(name, total, stored)

    def _over_workers(self, totals: Iterable[_Total]) -> Iterable[_Total]:
        if self._workers is None:
            return totals
        copies = [_Total(name, stored, total.copy()) for name, stored, total in totals]
        if isinstance(self._updater, Updater):
            doing = f"pushing to {self._updater._summary()}"
        else:
            doing = "pushing" if self._updater is None else "pushing to an updater"
        names = [copy.key for copy in copies]
        sums = [copy.pushed for copy in copies]
        self._workers.compare(doing, _described(names, sums))
        sum_over_workers(self._workers, sums)
        return copies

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
        if self._workers:
            optimizer._join(self._workers)
        self._set_updater(Updater(optimizer))

    def _set_updater(self, updater: Callable[[Any, NDArray, NDArray], object]) -> None:
        self._updater = updater

    def set_gradient_compression(self, compression_params: Any) -> NoReturn:
        refuse("set_gradient_compression", "gradient compression")

    def barrier(self) -> None:
        """Waits until every worker has called it."""
        if self._workers:
            self._workers.meet("at a barrier")

    _barrier = barrier  # MXNet's spelling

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


def _total(arrays: Sequence[NDArray], stored: NDArray) -> NDArray:
    first, *rest = (array.as_in_context(stored.context) for array in arrays)
    return sum(rest, first)


def _described(keys: Sequence[Index], arrays: Sequence[NDArray]) -> dict[str, Tensor]:
    return {f"key {str(key)!r}": array._tensor for key, array in zip(keys, arrays, strict=True)}


def create(name: str = "local") -> KVStore:
    """Creates a store. All the local kinds are the same store, and so are all the distributed ones.
    The first distributed store waits until every worker has made one."""
    kind = str(name).lower()
    if kind.startswith("dist") and "async" in kind:
        refuse(f"kvstore {name!r}", "asynchronous distributed training")
    if kind.startswith(("horovod", "byteps")):
        refuse(f"kvstore {name!r}", "other libraries for distributed training")
    require_known([kind], (*_LOCAL, *_DISTRIBUTED), "kvstore")
    return KVStore(name, joined() if kind in _DISTRIBUTED else None)
