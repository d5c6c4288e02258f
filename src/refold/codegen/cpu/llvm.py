"""Turns LLVM text into machine code, and machine code into functions that can be called."""

import ctypes
import os
import struct
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from refold.errors import Error
from refold.settings import widest_vector_bytes
from refold.target import CpuTarget

VERSION: str = llvmlite.__version__

_ELF_SYMBOL = struct.Struct("=I2xH16x")  # where its name starts, and its section: 0 if undefined

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM halfway through a job
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def host() -> CpuTarget:
    """This processor, with one thread."""
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on some systems
        features = llvm.FeatureMap()
    if triple.startswith(("aarch64", "arm64")):
        return CpuTarget(triple, cpu, features.flatten(), 16, 32, has_fma=True)
    widest = widest_vector_bytes()
    if features.get("avx512f") and features.get("avx512bw") and widest >= 64:
        return CpuTarget(triple, cpu, features.flatten(), 64, 32, has_fma=True)
    features.update({name: False for name in features if name.startswith(("avx512", "avx10"))})
    vector_bytes = 32 if features.get("avx") and widest >= 32 else 16
    return CpuTarget(triple, cpu, features.flatten(), vector_bytes, 16, bool(features.get("fma")))


@cache
def _leave_copies_whole() -> None:
    """LLVM 22's pass that splits them aborts the process on a masked load wider than a register."""
    llvm.set_option("refold", "-x86-disable-avoid-SFB")


def new_machine(target: CpuTarget) -> Any:
    if target.triple == host().triple:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    if target.triple.startswith("x86_64"):
        _leave_copies_whole()
    machine = llvm.Target.from_triple(target.triple)
    # The loader may put code and its constants any distance apart, as when an array lies between.
    settings = {"opt": 2, "reloc": "static", "codemodel": "large"}
    return machine.create_target_machine(target.cpu, target.features, **settings)


_shared_machine = cache(new_machine)  # an engine must own its target, but compiling need not


def compile_module(text: str, target: CpuTarget) -> bytes:
    """An object file. The text is already optimised, but for its variables."""
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _shared_machine(target)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.run(
                module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
            )
        return bytes(machine.emit_object(module))


def release_memory() -> None:
    """Hands what planning and compiling have freed back to the system, where glibc would not."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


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
        with _lock:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), new_machine(host()))
            for code in objects:
                _require_symbols(file := llvm.ObjectFileRef.from_data(code))
                self._engine.add_object_file(file)
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        with _lock:
            return int(self._engine.get_function_address(name))
