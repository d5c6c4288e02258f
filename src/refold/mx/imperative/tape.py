"""The tape: each recorded array points at the entry that made it, and that at its inputs' own.

Nothing points forwards, so an entry and what it keeps are freed with the last array that needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias
from weakref import ref

from refold.compiler.ledger import Ledger
from refold.errors import Error
from refold.ir.dtypes import Array
from refold.ir.types import TensorType, type_of
from refold.mx.context import Context, device_of
from refold.mx.graph.nodes import Output
from refold.mx.imperative.modes import modes
from refold.runtime.tensors import Memory, Storage, Tensor, typed


class Tracked(NamedTuple):
    """An array, as the tape sees it."""

    memory: Memory
    context: Context
    storage: Storage
    source: Source | None = None

    @classmethod
    def empty(cls, type: TensorType, context: Context) -> Tracked:
        return cls(typed(device_of(context).allocate(type.nbytes), type), context, Storage())

    @classmethod
    def zeros(cls, type: TensorType, context: Context) -> Tracked:
        return cls(device_of(context).zeros(type), context, Storage())

    @classmethod
    def holding(cls, values: Memory, context: Context) -> Tracked:
        copy = cls.empty(type_of(values), context)
        copy.write(values)
        return copy

    @property
    def type(self) -> TensorType:
        return type_of(self.memory)

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.memory, self.storage)

    def write(self, values: Memory | float) -> None:
        preserve_saved(self.storage)
        self.memory[...] = values
        self.storage.version += 1

    def suits(self, context: Context) -> bool:
        """Whether a step in that context can work on it where it lies."""
        return self.context._gpu == context._gpu and bool(self.memory.flags.c_contiguous)

    def suiting(self, context: Context) -> Tracked:
        """Itself, or a copy that does."""
        if self.suits(context):
            return self
        return self.holding(self.memory, context)._replace(source=self.source)


# Makes one from a tuple of its fields, in half the time of its own constructor.
as_tracked: Callable[[tuple[Any, ...]], Tracked] = partial(tuple.__new__, Tracked)


class Saved:
    """An array that a backward pass will read, with the values that the forward pass saw.

    It shares the array's memory until `preserve_saved` gives it a copy. Leaves get none, since
    that would double the memory of the weights. After a write that left no copy, `read` raises.
    """

    __slots__ = ("__weakref__", "_array", "_version")

    def __init__(self, array: Tracked) -> None:
        storage = array.storage
        self._array, self._version = array, storage.version
        if storage.exposed:  # nobody will tell of the next write
            self._move_to(Tracked.holding(array.memory, array.context))
        elif not isinstance(array.source, Leaf):
            if storage.savers is None:
                storage.savers = set()
            storage.savers.add(ref(self, storage.savers.discard))

    def _move_to(self, copy: Tracked) -> None:
        self._array, self._version = copy._replace(source=self._array.source), copy.storage.version

    @property
    def storage(self) -> Storage:
        return self._array.storage

    @property
    def type(self) -> TensorType:
        return self._array.type

    def read(self) -> Tracked:
        if self.storage.version != self._version:
            raise Error(
                f"backward needs an array of {self.type} as it was when it was recorded, but it "
                "has been changed in place since, as by an optimizer's step or set_data. Call "
                "backward before the change, or record the forward pass again"
            )
        return self._array


def preserve_saved(storage: Storage) -> None:
    """Copies what the tape has saved in this storage. It is called before a write."""
    if not storage.savers:
        return
    savers, storage.savers = tuple(storage.savers), None
    copies: dict[tuple[int, Context], Tracked] = {}
    arrays = []  # kept alive, so that no id is used twice
    for saver in savers:
        if (saved := saver()) is not None and saved._version == storage.version:
            arrays.append(array := saved._array)
            if (key := (id(array.memory), array.context)) not in copies:
                copies[key] = Tracked.holding(array.memory, array.context)
            saved._move_to(copies[key])


@dataclass(eq=False)
class Leaf:
    """The source of an array whose gradient is asked for."""

    gradient: Tracked
    request: str  # "write", "add" or "null"
    is_fresh: bool = False  # a backward pass has reached it since an optimizer last did

    @property
    def is_live(self) -> bool:
        return self.request != "null"


class Port(NamedTuple):
    """The source of an entry's output."""

    entry: Entry
    number: int

    @property
    def is_live(self) -> bool:
        return not self.entry.is_spent


Source: TypeAlias = Leaf | Port

# The gradient of each output. None is not zeros: an infinite derivative would turn those into NaN.
Seeds: TypeAlias = Sequence[Tracked | None]


class Home(NamedTuple):
    """Where the gradient of an input belongs. An entry that can leave it there saves a copy."""

    array: Tracked
    adds: bool  # to what is there already


class Entry:
    """One recorded call. A subclass says how gradients pass through it."""

    is_loss = False  # it gives gradients even when it gets none
    is_spent = False
    ledger: Ledger | None = None  # that of the size which it was recorded under

    def __init__(self, inputs: Sequence[Tracked], outputs: Sequence[Tracked]) -> None:
        self.context, self.types = outputs[0].context, [type_of(y.memory) for y in outputs]
        self.input_count = len(inputs)
        self.sources = {i: x.source for i, x in enumerate(inputs) if x.source and x.source.is_live}
        self.saved: Mapping[int, Saved] = {}  # what its backward pass reads
        self.lookups: dict[int, Array] = {}  # the rows read, of inputs with a sparse gradient

    def tracking(self, outputs: Iterable[Tracked]) -> list[Tracked]:
        return [as_tracked((*y[:3], Port(self, number))) for number, y in enumerate(outputs)]

    def pull_back(self, seeds: Seeds, homes: Mapping[int, Home]) -> Mapping[int, Tracked]:
        """Returns the gradient of each input in `sources`, unless it is zero. One that was left in
        its home comes as that very array."""
        raise NotImplementedError

    def zero_filled(self, seeds: Seeds, outputs: Iterable[int]) -> Seeds:
        """Returns the seeds with zeros for any of those outputs that has none."""
        filled = list(seeds)
        for at in outputs:
            filled[at] = seeds[at] or Tracked.zeros(self.types[at], self.context)
        return filled

    def as_symbol(self, inputs: Sequence[Output]) -> Sequence[Output] | None:
        """The same call on symbols, if there is such a thing."""
        return None

    def release(self) -> None:
        self.is_spent, self.sources, self.saved = True, {}, {}


def gradients_of(arrays: Iterable[Tracked]) -> list[Tracked]:
    """Returns the gradient arrays that are attached to any of these."""
    return [x.source.gradient for x in arrays if isinstance(x.source, Leaf)]


def wanted_among(inputs: Sequence[Tracked]) -> tuple[int, ...]:
    """The positions of those whose gradient a call must be ready to give."""
    if not modes.recording:
        return ()
    return tuple([i for i, x in enumerate(inputs) if x.source and x.source.is_live])
