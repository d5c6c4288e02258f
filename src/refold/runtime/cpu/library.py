"""Turns machine code into functions that can be called."""

import json
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from refold.codegen.cpu.emit import phase_name
from refold.codegen.cpu.llvm import host, lock, new_machine
from refold.errors import Error

_ELF_SYMBOL = struct.Struct("=I2xH16x")  # where its name starts, and its section: 0 if undefined


def _require_symbols(file: Any) -> None:
    """The loader would leave a null address for a function that it cannot find, and say nothing.
    LLVM calls some of its own accord, where the processor lacks an instruction."""
    tables = {s.name(): s.data() for s in file.sections() if s.name() in (b".symtab", b".strtab")}
    for start, section in _ELF_SYMBOL.iter_unpack(tables.get(b".symtab", b"")):
        if start and not section:
            name = tables[b".strtab"][start:].partition(b"\0")[0].decode()
            if not llvm.address_of_symbol(name):
                raise Error(f"a kernel calls {name}, which no library of this process provides")


class Library:
    """Object files, loaded for as long as this object lives. One engine packs them all into the
    same pages; ORC would give each its own, which for a large network is tens of megabytes."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        with lock:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_machine(host()))
            for code in objects:
                _require_symbols(file := llvm.ObjectFileRef.from_data(code))
                self._engine.add_object_file(file)
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        with lock:
            return int(self._engine.get_function_address(name))


class LoadedKernel(NamedTuple):
    phases: list[tuple[int, int]]  # the address of each one's function, and its number of chunks
    library: Library  # which they keep loaded


def load_kernels(compiled: Mapping[str, bytes]) -> dict[str, LoadedKernel]:
    parts = {key: stored.partition(b"\n") for key, stored in compiled.items()}
    library = Library(code for _, _, code in parts.values())
    loaded = {}
    for key, (header, _, _) in parts.items():
        numbered = enumerate(json.loads(header))
        phases = [(library.address(phase_name(key, n)), chunks) for n, chunks in numbered]
        loaded[key] = LoadedKernel(phases, library)
    return loaded
