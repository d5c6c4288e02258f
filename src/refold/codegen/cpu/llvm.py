"""Turns LLVM text into machine code."""

import os
import threading
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from refold.settings import widest_vector_bytes
from refold.target import CpuTarget

VERSION: str = llvmlite.__version__

lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM halfway through a job
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


@cache
def host() -> CpuTarget:
    """This processor, with one thread."""
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if "windows" in triple:
        triple += "-elf"  # there, the loader takes no other format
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
def _disable_copy_splitting() -> None:
    """Turns off a pass of LLVM 22 that aborts the process on a masked load wider than a
    register."""
    llvm.set_option("refold", "-x86-disable-avoid-SFB")


def new_machine(target: CpuTarget) -> Any:
    if target.triple == host().triple:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    if target.triple.startswith("x86_64"):
        _disable_copy_splitting()
    machine = llvm.Target.from_triple(target.triple)
    # The loader may put code and its constants any distance apart, as when an array lies between.
    settings = {"opt": 2, "reloc": "static", "codemodel": "large"}
    return machine.create_target_machine(target.cpu, target.features, **settings)


_shared_machine = cache(new_machine)  # an engine must own its machine, but compiling need not


def compile_module(text: str, target: CpuTarget) -> bytes:
    """Compiles LLVM text to an object file.

    The text needs no pass but the one that moves its variables into registers.
    """
    with lock, llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = _shared_machine(target)
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        with llvm.create_new_module_pass_manager() as passes:
            passes.add_sroa_pass()
            passes.run(
                module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
            )
        return bytes(machine.emit_object(module))
