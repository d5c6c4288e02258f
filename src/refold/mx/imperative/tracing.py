"""Makes a symbol from code that works on arrays, without computing anything.

The code runs on *placeholders*: arrays that have a shape and a type, but no values. They are on the
tape, and the entry of each call on them holds a node. Any other array that such a call reads is
*captured*, as a variable of the symbol.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NoReturn, cast

import numpy as np

from refold.errors import Error
from refold.ir.types import TensorType
from refold.mx.attribute import scoped
from refold.mx.context import Context
from refold.mx.graph.inference import infer_from
from refold.mx.graph.nodes import Net, Output, SymbolNode
from refold.mx.imperative.modes import ModeScope, modes
from refold.mx.imperative.tape import Entry, Port, Source, Tracked
from refold.runtime.tensors import Memory, Storage


class Untraceable(Error):
    """The code does something that a symbol cannot describe."""


class Placeholder:
    """The memory of an array that has no values."""

    def __init__(self, shape: Sequence[int], dtype: Any) -> None:
        self._layout = like = np.broadcast_to(np.zeros((), dtype), shape)
        self.shape, self.dtype, self.ndim = like.shape, like.dtype, like.ndim
        self.size, self.nbytes, self.flags = like.size, like.nbytes, like.flags

    def __len__(self) -> int:
        return len(self._layout)

    def __getitem__(self, key: Any) -> Placeholder:
        return Placeholder(self._layout[key].shape, self.dtype)

    def reshape(self, *shape: Any) -> Placeholder:
        return Placeholder(self._layout.reshape(*shape).shape, self.dtype)

    def shares_memory(self, other: object) -> bool:
        return False

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Untraceable("it reads the values of an array, which has none while it is traced")

    def __setitem__(self, key: Any, values: Any) -> NoReturn:
        raise Untraceable("it writes to an array in place")


def placeholder(type: TensorType) -> Memory:
    return cast(Memory, Placeholder(type.shape, type.dtype))


def is_traced(inputs: Sequence[Tracked]) -> bool:
    """Returns whether a call on these belongs in the trace. Any other is computed at once."""
    return any(isinstance(x.memory, Placeholder) or (x.source and x.source.is_live) for x in inputs)


class _TracedEntry(Entry):
    def __init__(self, trace: Trace, outputs: Sequence[Output], arrays: Sequence[Tracked]) -> None:
        super().__init__([], arrays)
        self.trace, self.outputs = trace, outputs


class Trace:
    """The nodes that some code has made so far."""

    def __init__(self, context: Context) -> None:
        self.context, self.training, self.recording = context, modes.training, modes.recording
        self.captured: dict[SymbolNode, Tracked] = {}
        self._variables: dict[tuple[int, int], Output] = {}  # of the captured arrays
        self._versions: dict[Storage, int] = {}
        self.numbers = count()  # which tell the names of its nodes apart

    def variable(self, name: str, type: TensorType) -> Tracked:
        return self.placeholders([Output(SymbolNode(None, name, {}))], [type])[0]

    def placeholders(self, outputs: Sequence[Output], types: Sequence[TensorType]) -> list[Tracked]:
        arrays = [Tracked(placeholder(type), self.context, Storage()) for type in types]
        return _TracedEntry(self, outputs, arrays).tracking(arrays)

    def call(
        self, use: SymbolNode | None, inputs: Sequence[Tracked], types: Sequence[TensorType]
    ) -> list[Tracked]:
        """Adds a node like `use`, and returns its outputs, which have these types."""
        if use is None or not modes.recording or modes.training != self.training:
            raise Untraceable("it differentiates, or changes a mode of mx.autograd")
        if any(x.context != self.context for x in inputs if x.source):
            raise Untraceable("it works on several devices")
        name = f"{use.name.strip('_').lower()}{next(self.numbers)}"
        node = SymbolNode(use.op, name, scoped(use.attrs))
        node.connect([self.symbol_of(x) for x in inputs])
        return self.placeholders(node.outputs, types)

    def inline(self, net: Net, inputs: dict[SymbolNode, Tracked]) -> list[Tracked]:
        """Adds a copy of a net, and returns its outputs."""
        inference = infer_from(net, {node: x.type for node, x in inputs.items()})
        copy = net.copy({node: self.symbol_of(x) for node, x in inputs.items()}, scoped({}))
        return self.placeholders(copy.heads, list(map(inference.type_of, net.heads)))

    def symbol_of(self, array: Tracked) -> Output:
        if isinstance(array.source, Port) or isinstance(array.memory, Placeholder):
            return self._made_by(array.source)
        if (key := (id(array.memory), id(array.source))) not in self._variables:
            node = SymbolNode(None, f"captured{len(self.captured)}", {})
            self.captured[node], self._variables[key] = array, Output(node)
            self._versions.setdefault(array.storage, array.storage.version)
        return self._variables[key]

    def _made_by(self, source: Source | None) -> Output:
        entry, number = source if isinstance(source, Port) else (None, 0)
        if isinstance(entry, _TracedEntry) and entry.trace is self:
            return entry.outputs[number]
        raise Untraceable("it uses an array that no operator of this call made")

    def net_of(self, results: Sequence[Tracked]) -> Net:
        net = Net(map(self.symbol_of, results))
        if any(storage.version != version for storage, version in self._versions.items()):
            raise Untraceable("it writes to an array that it has already used")
        return net


@contextmanager
def tracing(trace: Trace | None) -> Iterator[None]:
    """Has this thread's calls add to the trace or, with None, to none."""
    outer, modes.trace = modes.trace, trace
    try:
        with ModeScope(recording=True if trace else None):
            yield
    finally:
        modes.trace = outer
