"""Turns LLVM text into machine code, and machine code into functions that can be called."""

import ctypes
import itertools
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from refold.machine import Machine

VERSION: str = llvmlite.__version__

_lock = threading.RLock()
_library_numbers = itertools.count()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM halfway through a job
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def host() -> Machine:
    """This processor, with one thread."""
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on some systems
        features = llvm.FeatureMap()
    if triple.startswith(("aarch64", "arm64")):
        vector_bytes, registers, has_fma = 16, 32, True
    elif features.get("avx512f") and features.get("avx512bw"):
        vector_bytes, registers, has_fma = 64, 32, True
    else:
        vector_bytes, registers, has_fma = (
            32 if features.get("avx") else 16,
            16,
            bool(features.get("fma")),
        )
    return Machine(triple, cpu, features.flatten(), vector_bytes, registers, has_fma)


@cache
def _target(triple: str, cpu: str, features: str) -> Any:
    if triple == host().triple:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


def compile_module(text: str, machine: Machine) -> bytes:
    """An object file. The text is already optimised, but for its variables."""
    with _lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        target = _target(machine.triple, machine.cpu, machine.features)
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.run(
                module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options())
            )
        return bytes(target.emit_object(module))


def release_memory() -> None:
    """Hands what planning and compiling have freed back to the system, where glibc would not."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


@cache
def _linker() -> Any:
    _target(host().triple, host().cpu, host().features)
    return llvm.create_lljit_compiler()


class Library:
    """Machine code that stays loaded for as long as this object lives."""

    def __init__(self, code: bytes, names: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in (names := list(names)):
            builder.export_symbol(name)
        with _lock:
            self._tracker = builder.link(_linker(), f"library{next(_library_numbers)}")
        self.addresses: list[int] = [self._tracker[name] for name in names]
