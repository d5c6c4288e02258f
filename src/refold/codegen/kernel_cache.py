"""What the compiler asks of a code generator."""

import pickle
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from refold import cache
from refold.codegen.workers import Workers
from refold.ir.fused import Fused
from refold.ir.graph import Node
from refold.ir.host import HostPrimitive
from refold.support.collector import collect_young
from refold.support.progress import progress
from refold.target import Resources, Target

_T = TypeVar("_T", bound=Target)

KERNELS_A_WORKER = 16  # fewer are compiled in the time that it takes to start
WORKER_BYTES = 2**28  # with a margin


class Emitted(NamedTuple):
    """A kernel before compilation, with the source of the functions that it calls."""

    kernel: Any  # for `Device.load`. It pickles, and refers to functions by name
    sources: Mapping[str, str]  # of those functions


class Compiled(NamedTuple):
    """The kernels of a step by key, and the machine code of their functions by name."""

    kernels: dict[str, Any]
    functions: dict[str, bytes]  # the machine code of each


@dataclass
class KernelCache(ABC, Generic[_T]):
    """A device's code generator, behind the cache on disk.

    The kernels of one compilation share the functions whose source is equal.
    """

    target: _T
    version: str = ""  # of whatever else decides the code

    def __post_init__(self) -> None:
        self._context = cache.key_for(self.target, self.version)

    def key(self, text: str) -> str:
        """The key in the cache of a kernel or a function."""
        return cache.key_for_text(self._context + text)

    def compile(self, pickled: Mapping[str, bytes], threads: int = 1) -> Compiled:
        """Compiles the kernels that the cache lacks, given each one's key and pickled `Fused`."""
        found = Compiled({}, {})
        missing = [item for item in pickled.items() if not _recall(item[0], found)]
        if not missing:
            return found
        sources: dict[str, str] = {}
        most = min(threads - 1, len(missing) // KERNELS_A_WORKER)
        with (
            Workers(most, type(self).__module__, WORKER_BYTES) as workers,
            progress("Compiling") as advance,
        ):
            for (key, _), (kernel, own) in workers.map(self._emit_and_keep, missing):
                found.kernels[key] = kernel
                sources.update(own)
                advance(len(found.kernels) / len(pickled) / 2)
            new = [item for item in sources.items() if not _recall_function(item[0], found)]
            new.sort(key=lambda item: -len(item[1]))  # so that all finish together
            for done, ((name, _), code) in enumerate(workers.map(self._build_and_keep, new), 1):
                found.functions[name] = code
                advance(0.5 + done / len(new) / 2)
        return found

    def _emit_and_keep(self, item: tuple[str, bytes]) -> Emitted:
        key, pickled = item
        emitted = self.emit(pickle.loads(pickled))
        cache.keep(key, pickle.dumps((emitted.kernel, list(emitted.sources))))
        collect_young()
        return emitted

    def _build_and_keep(self, item: tuple[str, str]) -> bytes:
        name, source = item
        code = self.build(name, source)
        cache.keep(name, code)
        return code

    def measure_host(self, op: HostPrimitive, node: Node) -> Resources:
        """What a host primitive needs on this device."""
        return Resources(working_bytes=op.working_bytes(node))

    @abstractmethod
    def measure(self, fused: Fused) -> Resources:
        """What a kernel needs, for the planner. It emits no code."""

    @abstractmethod
    def emit(self, fused: Fused) -> Emitted:
        """Writes a kernel, and the source of its functions."""

    @abstractmethod
    def build(self, name: str, source: str) -> bytes:
        """Compiles one function to machine code."""


def _recall(key: str, into: Compiled) -> bool:
    """Adds a kernel and its functions from the cache to `into`, and says whether all were there."""
    if stored := cache.fetch(key):
        kernel, names = pickle.loads(stored)
        if all(_recall_function(name, into) for name in names):
            into.kernels[key] = kernel
    return key in into.kernels


def _recall_function(name: str, into: Compiled) -> bool:
    """Adds a function from the cache to `into`, and says whether it was there."""
    if name not in into.functions and (code := cache.fetch(name)):
        into.functions[name] = code
    return name in into.functions
