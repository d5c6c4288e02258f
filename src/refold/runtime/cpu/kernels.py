"""From a fused node to loaded machine code. Equal nodes are described and compiled once."""

import json
from weakref import WeakValueDictionary

from refold import cache
from refold.ir.fused import Fused
from refold.ir.graph import Kind
from refold.kernels.nest import Kernel
from refold.kernels.sweeps import describe_sweep, lay_out_storage
from refold.machine import Machine, Needs
from refold.runtime.cpu import jit
from refold.runtime.cpu.contraction import describe_contraction
from refold.runtime.cpu.emit import emit_kernel
from refold.runtime.cpu.winograd import describe_winograd, suits_winograd


def describe(fused: Fused, machine: Machine) -> Kernel:
    kernel, storage = lay_out_storage(fused)
    for sweep in fused.sweeps:
        if suits_winograd(sweep.values[0].node):
            describe_winograd(sweep, kernel, storage, machine)
        elif sweep.values[0].op.kind is Kind.CONTRACTION:
            describe_contraction(sweep, kernel, storage, machine)
        else:
            describe_sweep(sweep, kernel, storage)
    return kernel


class LoadedKernel:
    """The function and the number of chunks of each phase."""

    def __init__(self, stored: bytes) -> None:
        header, _, code = stored.partition(b"\n")
        self.chunks: list[int] = json.loads(header)
        names = [f"phase{number}" for number in range(len(self.chunks))]
        self._library = jit.Library(code, names) if names else None
        self.functions = self._library.addresses if self._library else []


_loaded: WeakValueDictionary[str, LoadedKernel] = WeakValueDictionary()


def find_kernel(key: str) -> LoadedKernel | None:
    """One that was compiled before, in this process or another."""
    if (kernel := _loaded.get(key)) is None and (stored := cache.fetch(key)) is not None:
        _loaded[key] = kernel = LoadedKernel(stored)
    return kernel


class Catalogue:
    """The kernels of one compilation, by their key in the cache."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._keys: dict[Fused, str] = {}
        self._needs: dict[str, Needs] = {}

    def key(self, fused: Fused) -> str:
        if fused not in self._keys:
            self._keys[fused] = cache.key_for(fused, self.machine, jit.VERSION)
        return self._keys[fused]

    def needs(self, fused: Fused) -> Needs:
        if (key := self.key(fused)) not in self._needs:
            kernel = describe(fused, self.machine)
            self._needs[key] = Needs(
                kernel.scratch_bytes(self.machine.threads), kernel.multiply_adds
            )
        return self._needs[key]

    def load(self, fused: Fused) -> LoadedKernel:
        key = self.key(fused)
        if (loaded := find_kernel(key)) is None:
            kernel = describe(fused, self.machine)
            header = json.dumps([phase.chunks for phase in kernel.phases]).encode()
            code = jit.compile_module(emit_kernel(kernel, self.machine), self.machine)
            cache.keep(key, stored := header + b"\n" + code)
            _loaded[key] = loaded = LoadedKernel(stored)
        return loaded
