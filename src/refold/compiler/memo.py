"""What has been worked out for one step, whatever its budget, by this process or another."""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from refold import cache
from refold.ir.graph import Graph
from refold.ir.host import HostPrimitive
from refold.ir.loop import Loop
from refold.ir.step import Step

_T = TypeVar("_T")


class Memo(NamedTuple):
    """The cache's entries for one step.

    A front end's host primitive may hold a user's function or a connection. The cache therefore
    refers to those by number, and a later step of the same text provides its own `hosts`.
    """

    key: str
    hosts: Sequence[HostPrimitive] = ()

    @classmethod
    def of(cls, step: Step, context: object) -> "Memo":
        found = list(foreign_primitives(step.graph))
        numbers = {op: number for number, op in enumerate(dict.fromkeys(found))}
        equalities = [numbers[op] for op in found]  # which their text need not show
        return cls(cache.key_for(step.graph.text(), step, equalities, context), list(numbers))

    def recall(self, name: object, work: Callable[[], _T], always: bool = False) -> _T:
        return cache.recall(cache.key_for(self.key, name), work, self._dumps, self._loads, always)

    def _dumps(self, value: object) -> bytes:
        if not self.hosts:  # which spares a call for each object
            return pickle.dumps(value)
        _Pickler(file := io.BytesIO(), self.hosts).dump(value)
        return file.getvalue()

    def _loads(self, stored: bytes) -> Any:
        return _Unpickler(stored, self.hosts).load()


def foreign_primitives(graph: Graph) -> Iterator[HostPrimitive]:
    """The host primitives that front ends declare."""
    for node in graph.nodes:
        if isinstance(node.op, HostPrimitive) and not node.op.__module__.startswith("refold.ir"):
            yield node.op
        for body, _ in node.op.iterations if isinstance(node.op, Loop) else ():
            yield from foreign_primitives(body)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, hosts: Sequence[HostPrimitive]) -> None:
        super().__init__(file)
        self._numbers = {op: number for number, op in enumerate(hosts)}

    def persistent_id(self, value: object) -> int | None:
        return self._numbers.get(value) if isinstance(value, HostPrimitive) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, stored: bytes, hosts: Sequence[HostPrimitive]) -> None:
        super().__init__(io.BytesIO(stored))
        self._hosts = hosts

    def persistent_load(self, number: int) -> HostPrimitive:
        return self._hosts[number]
