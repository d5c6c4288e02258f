"""From a fused node to loaded machine code. Equal nodes are described and compiled once."""

import json
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from refold import cache
from refold.ir.fused import Fused
from refold.ir.graph import Kind
from refold.kernels.nest import Kernel
from refold.kernels.sweeps import describe_sweep, lay_out_storage
from refold.machine import Machine, Needs
from refold.runtime.cpu import jit
from refold.runtime.cpu.contraction import describe_contraction
from refold.runtime.cpu.emit import emit_kernel, phase_name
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


class LoadedKernel(NamedTuple):
    functions: list[int]  # the address of each phase
    chunks: list[int]
    library: jit.Library  # which they keep loaded


def load_kernels(compiled: Mapping[str, bytes]) -> dict[str, LoadedKernel]:
    """From what `Catalogue.compile` gave for each key."""
    parts = {key: stored.partition(b"\n") for key, stored in compiled.items()}
    library = jit.Library(code for _, _, code in parts.values())
    loaded = {}
    for key, (header, _, _) in parts.items():
        chunks = json.loads(header)
        functions = [library.address(phase_name(key, number)) for number in range(len(chunks))]
        loaded[key] = LoadedKernel(functions, chunks, library)
    return loaded


class Catalogue:
    """The kernels of one compilation, by their key in the cache."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._keys: WeakKeyDictionary[Fused, str] = WeakKeyDictionary()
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

    def compile(self, fused: Fused) -> bytes:
        """A line with the number of chunks of each phase, then an object file."""
        key = self.key(fused)
        if (stored := cache.fetch(key)) is None:
            kernel = describe(fused, self.machine)
            header = json.dumps([phase.chunks for phase in kernel.phases]).encode()
            code = jit.compile_module(emit_kernel(kernel, self.machine, key), self.machine)
            cache.keep(key, stored := header + b"\n" + code)
        return stored
