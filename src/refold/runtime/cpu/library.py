"""Turns machine code into functions that can be called."""

import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from refold.codegen.cpu.kernels import NamedClosure, symbol
from refold.codegen.cpu.llvm import host, lock, new_machine
from refold.codegen.kernel_cache import Compiled
from refold.errors import Error
from refold.ir.dtypes import UINT64, Array
from refold.system import c_function

_ELF_SYMBOL = struct.Struct("=I2xH16x")  # where its name starts, and its section: 0 if undefined


def _require_symbols(file: Any) -> None:
    """Raises Error if an object file calls a function that this process lacks.

    The loader would leave a null address, and say nothing. LLVM adds such calls of its own accord,
    where the processor lacks an instruction.
    """
    tables = {s.name(): s.data() for s in file.sections() if s.name() in (b".symtab", b".strtab")}
    for start, section in _ELF_SYMBOL.iter_unpack(tables.get(b".symtab", b"")):
        if start and not section:
            name = tables[b".strtab"][start:].partition(b"\0")[0].decode()
            if address := c_function(name):
                llvm.add_symbol(name, address)
            elif not llvm.address_of_symbol(name):
                raise Error(f"a kernel calls {name}, which no library of this process provides")


class Library:
    """Object files, loaded for as long as this object lives. One engine packs them all into the
    same pages; ORC would give each its own, which for a large network is tens of megabytes."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        with lock:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_machine(host()))
            for code in objects:
                file = llvm.ObjectFileRef.from_data(code)
                _require_symbols(file)
                self._engine.add_object_file(file)
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        with lock:
            return int(self._engine.get_function_address(name))


class LoadedKernel(NamedTuple):
    phases: list[tuple[int, int]]  # the address of each one's closure, and its number of chunks
    memory: tuple[Library, Array]  # the code and the closures, which it keeps alive


def load_kernels(compiled: Compiled) -> dict[str, LoadedKernel]:
    """Loads the kernels' machine code.

    Lays out the closures in one array, in which each address is 64 bits wide.
    """
    library = Library(compiled.functions.values())
    addresses = {name: library.address(symbol(name)) for name in compiled.functions}
    words: list[int] = []
    links: list[int] = []  # the words that are offsets of other closures
    offsets: dict[NamedClosure, int] = {}

    def offset_of(closure: NamedClosure) -> int:
        if closure not in offsets:
            numbers = [x % 2**64 if isinstance(x, int) else offset_of(x) for x in closure.numbers]
            places = enumerate(closure.numbers, len(words) + 1)
            links.extend(place for place, x in places if not isinstance(x, int))
            offsets[closure] = len(words) * UINT64.itemsize
            words.extend([addresses[closure.name], *numbers])
        return offsets[closure]

    kernels = {key: [(offset_of(x), n) for x, n in each] for key, each in compiled.kernels.items()}
    closures = np.array(words, UINT64)
    start = closures.ctypes.data
    closures[links] += start
    return {
        key: LoadedKernel([(start + at, chunks) for at, chunks in phases], (library, closures))
        for key, phases in kernels.items()
    }
