"""The processes that train one model together, through `torch.distributed`.

Collectives pair up by their order alone, so workers that fell out of step would hang, or add
unrelated arrays. Every exchange therefore opens with `meet`, in which each says what it is doing.
"""

from __future__ import annotations

import atexit
import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from refold.errors import Error, needs_extra
from refold.ir.dtypes import BFLOAT16
from refold.ir.types import type_of
from refold.runtime.tensors import Memory, Tensor
from refold.settings import missing_launch_variables, worker_timeout
from refold.train.buckets import in_buckets

if TYPE_CHECKING:
    import torch


class Agreement(NamedTuple):
    """Names or numbers of weights. Each set is the union of what the workers said."""

    with_gradient: set[Any]
    changed: set[Any]  # set since the workers last had the same values
    sparse: set[Any]  # whose gradient is row-sparse


class Workers:
    """This process's connection to the others.

    It has process groups of its own, so a script's collectives cannot come between ours.
    """

    def __init__(self) -> None:
        with needs_extra("torch", "distributed training"):
            import torch
            import torch.distributed

        self._torch, self._dist = torch, torch.distributed
        self._timeout = timedelta(seconds=worker_timeout())
        self._groups: dict[str, Any] = {}  # by type of device
        self._waits: deque[Callable[[], object]] = deque()  # for the collectives under way
        self._widened: deque[torch.Tensor | None] = deque()  # for the sums among them
        self._last_on_a_gpu: Any = None  # of the collectives in this step
        self._parted: str | None = None  # why, if this worker has left the others
        if not self._dist.is_available():
            raise Error("distributed training needs a PyTorch that has torch.distributed")
        self._started = not self._dist.is_initialized()
        if self._started and (missing := missing_launch_variables()):
            raise Error(
                f"distributed training needs a launcher, and none has set {', '.join(missing)}; "
                "start the script as in `torchrun --nproc-per-node 2 train.py`"
            )
        try:
            if self._started:
                self._dist.init_process_group("gloo", timeout=self._timeout)
            self._groups["cpu"] = self._dist.new_group(backend="gloo", timeout=self._timeout)
        except (RuntimeError, ValueError) as error:
            raise Error(f"cannot join the other workers: {_gist(error)}") from error
        self.rank: int = self._dist.get_rank()
        self.count: int = self._dist.get_world_size()
        self.completed = 0  # collectives
        self._world = self._dist.group.WORLD
        atexit.register(self._shut_down)

    def meet(self, doing: str, news: Any = None) -> list[Any]:
        """Waits for all, and gives each one's `news`, which is JSON data. If they are not `doing`
        the same, all of them raise."""
        message = json.dumps([doing, news]).encode()
        with self.in_step():
            stamps = self._gather(len(message).to_bytes(8) + hashlib.sha256(message).digest())
            if len(set(stamps)) == 1:
                return [news] * self.count
            longest = max(int.from_bytes(stamp[:8]) for stamp in stamps)
            said = [json.loads(text) for text in self._gather(message.ljust(longest))]
        for rank, (other, _) in enumerate(said):
            if other != said[0][0]:
                raise Error(
                    f"the workers are out of step: worker 0 is {said[0][0]}, "
                    f"but worker {rank} is {other}"
                )
        return [told for _, told in said]

    def agree(
        self,
        doing: str,
        with_gradient: Iterable[Any],
        changed: Iterable[Any] = (),
        sparse: Iterable[Any] = (),
    ) -> Agreement:
        """Meets before an update, so that all sum and broadcast the same weights although their
        batches may have used different ones. Each passes its own part of the `Agreement`."""
        said = self.meet(doing, [sorted(with_gradient), sorted(changed), sorted(sparse)])
        return Agreement(*(set().union(*lists) for lists in zip(*said, strict=True)))

    def compare(self, doing: str, arrays: Mapping[str, Tensor]) -> None:
        """Meets, and raises unless all have arrays of the same names and types, in one order."""
        kinds = {name: _describe(array.memory) for name, array in arrays.items()}
        first, *others = self.meet(doing, kinds)
        for rank, other in enumerate(others, start=1):
            for name in first | other:
                if first.get(name) != other.get(name):
                    raise Error(
                        f"the workers differ in {name}: it is {first.get(name, 'missing')} in "
                        f"worker 0, but {other.get(name, 'missing')} in worker {rank}"
                    )
            for name, another in zip(first, other, strict=True):
                if name != another:
                    raise Error(f"worker 0 has {name} where worker {rank} has {another}")

    def broadcast_all(
        self,
        doing: str,
        arrays: Mapping[str, Tensor],
        while_writing: AbstractContextManager[object] | None = None,
    ) -> None:
        """Checks that the workers' arrays match, and gives each the values of worker 0.
        `while_writing` is entered once the check has passed."""
        self.compare(doing, arrays)
        with self.in_step(), while_writing or nullcontext():
            for array in arrays.values():
                if type_of(array.memory).size:  # PyTorch cannot view an empty one as bytes
                    self.broadcast(array)

    def broadcast(self, array: Tensor) -> None:
        """Gives the array the values that worker 0 has."""
        try:
            self._run(self._dist.broadcast, self._flat(array.memory).view(self._torch.uint8), src=0)
        finally:
            array.storage.version += 1

    def begin_sum(self, parts: Sequence[Any], flat: Any) -> None:
        """Packs tensors or NumPy arrays into `flat`, and starts to sum that over the workers. A
        lone part may be in `flat` already."""
        sources = [self._flat(part) for part in parts]
        if sources[0].data_ptr() != (packed := self._flat(flat)).data_ptr():
            self._torch.cat(sources, out=packed)
        self._begin(self._dist.all_reduce, summed := self._summable(packed))
        self._widened.append(summed if summed.itemsize > packed.itemsize else None)

    def end_sum(self, flat: Any, totals: Sequence[Any]) -> None:
        self._end()
        targets, packed = [self._flat(total) for total in totals], self._flat(flat)
        if (widened := self._widened.popleft()) is not None:
            packed.copy_(widened)
        if targets[0].data_ptr() != packed.data_ptr():
            pieces = packed.split_with_sizes([len(target) for target in targets])
            for target, total in zip(targets, pieces, strict=True):
                target.copy_(total)

    def _flat(self, array: Any) -> torch.Tensor:
        """Returns a flat view that gloo can sum. It has no unsigned type but bytes, and signed ones
        add to the same bits."""
        torch, flat = self._torch, self._as_torch(array).view(-1)
        signed = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
        return flat.view(signed.get(flat.dtype, flat.dtype))

    def _summable(self, flat: torch.Tensor) -> torch.Tensor:
        """Widens integers of 16 bits, which neither gloo nor NCCL has."""
        return flat.int() if flat.dtype is self._torch.int16 else flat

    def sum_in_place(self, arrays: Sequence[Tensor]) -> None:
        """Sums each array over the workers. It makes the same collectives in the same order as
        `buckets.summed` does in a compiled step, so each worker may use either."""
        with self.in_step():
            for array in arrays:
                array.storage.version += 1
            types = [type_of(memory) for memory, _ in arrays]
            flats = [self._flat(memory) for memory, _ in arrays]
            for bucket in in_buckets(dict(enumerate(types)), lambda at: flats[at].device):
                tensors = [flats[position] for position in bucket]
                size = sum(x.numel() for x in tensors)
                flat = tensors[0] if len(tensors) == 1 else tensors[0].new_empty(size)
                self.begin_sum(tensors, flat)
                self.end_sum(flat, tensors)

    def _as_torch(self, memory: Any) -> torch.Tensor:
        if not isinstance(memory, np.ndarray):
            return memory if isinstance(memory, self._torch.Tensor) else memory.tensor
        if memory.dtype == BFLOAT16:
            return self._torch.from_numpy(memory.view("int16")).view(self._torch.bfloat16)
        return self._torch.from_numpy(memory)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """Encloses collectives that must all run. A worker that fails among them leaves for
        good, so that the others need not wait for it."""
        if self._parted is not None:
            raise Error(self._parted)
        try:
            yield
            work, self._last_on_a_gpu = self._last_on_a_gpu, None
            if work is not None:  # NCCL waits, and so notices a failure, only if given a limit
                self._attempt(partial(work.wait, self._timeout))
        except BaseException as error:
            self._part(f"worker {self.rank} has left the others, after {error!r}")
            raise

    def _gather(self, message: bytes) -> list[bytes]:
        """Returns every worker's message. All must be of one length."""
        mine = self._torch.frombuffer(bytearray(message), dtype=self._torch.uint8)
        rows = mine.new_empty(self.count, len(message))
        self._run(lambda x, **options: self._dist.all_gather(list(rows), x, **options), mine)
        return [row.tobytes() for row in rows.numpy()]

    def _run(self, collective: Callable[..., Any], tensor: torch.Tensor, **options: Any) -> None:
        self._begin(collective, tensor, **options)
        self._end()

    def _begin(self, collective: Callable[..., Any], tensor: torch.Tensor, **options: Any) -> None:
        def begin() -> None:
            work = collective(tensor, group=self._group_for(tensor), async_op=True, **options)
            self._waits.append(work.wait)  # with NCCL, that holds up only the device's stream
            if tensor.is_cuda:
                self._last_on_a_gpu = work

        self._attempt(begin)

    def _end(self) -> None:
        self._attempt(lambda: self._waits.popleft()())
        self.completed += 1

    def _attempt(self, action: Callable[[], object]) -> None:
        if self._parted is not None:
            raise Error(self._parted)
        try:
            action()
            return
        except (RuntimeError, ValueError) as error:
            cause = _gist(error)  # the error would keep the connections open
        self._part(
            f"worker {self.rank} has lost the others: one has stopped, or has not answered in "
            f"{self._timeout.total_seconds():g} s, which REFOLD_WORKER_TIMEOUT sets ({cause})"
        )
        raise Error(self._parted)

    def _group_for(self, tensor: torch.Tensor) -> Any:
        if (device := tensor.device.type) not in self._groups:
            # At its own limit NCCL ends the process, with no error to catch, so ours comes first.
            self._groups[device] = self._dist.new_group(backend="nccl", timeout=2 * self._timeout)
        return self._groups[device]

    def _part(self, reason: str) -> None:
        """Closes the connections, which fails whatever the others are waiting for."""
        self._parted = self._parted or reason
        self._waits.clear()
        self._last_on_a_gpu = None
        if "cuda" in self._groups:
            self._groups["cuda"].abort()
        self._close()

    def _close(self) -> None:
        while self._groups:
            with suppress(RuntimeError, ValueError, AssertionError):  # the script may have done it
                self._dist.destroy_process_group(self._groups.popitem()[1])

    def _shut_down(self) -> None:
        self._close()
        if self._started and self._world is self._dist.group.WORLD:
            self._dist.destroy_process_group()
        self._world = None  # its threads must end before the interpreter does


_joined: Workers | None = None


def joined() -> Workers:
    """Returns the connection to the workers. It waits for all of them the first time, and after
    the script has replaced its process group."""
    global _joined
    if _joined is None or _joined._world is not _joined._dist.group.WORLD:
        _joined = Workers()
    return _joined


def _describe(memory: Memory) -> str:
    place = "" if isinstance(memory, np.ndarray) else " on a GPU"
    return f"{type_of(memory)}{place}"


def _gist(error: Exception) -> str:
    """Returns PyTorch's message without the C++ source position before it and the advice after."""
    return str(error).partition("\n")[0].split("] ", 1)[-1].partition(". ")[0]
