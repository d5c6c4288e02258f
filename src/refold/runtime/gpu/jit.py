"""Turns the text of a Triton function into something that can be launched."""

import linecache
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from subprocess import CalledProcessError
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import (
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
    interpreter_builder,
)

from refold import cache
from refold.codegen.triton.arithmetic import LIBRARY_NAMES
from refold.codegen.triton.source import FUNCTION
from refold.codegen.triton.stages import Launch
from refold.codegen.workers import Workers
from refold.errors import Error
from refold.ir import special  # noqa: F401  (declares its functions)
from refold.ir.dtypes import BFLOAT16
from refold.ir.elementwise import Elementwise
from refold.ir.graph import OPERATORS
from refold.runtime.device_array import made_current
from refold.support.progress import progress

OPTIONS = {
    "num_warps": 4,
    "num_stages": 2,  # with three, attention's tiles would outgrow a small GPU's shared memory
    "enable_fp_fusion": False,  # or the bits would follow what fusion happens to bring together
    "enable_reflect_ftz": False,  # libdevice keeps subnormal numbers
    "sanitize_overflow": False,  # integers are meant to wrap
}

KERNELS_A_WORKER = 6  # fewer are compiled in the time that it takes to import PyTorch
WORKER_BYTES = 2**30

# The interpreter knows these three, and runs any other combining function an element at a time.
_COMBINING = {
    "ADD": tl.standard._sum_combine,
    "MAXIMUM": tl.standard._elementwise_max,
    "MINIMUM": tl.standard._elementwise_min,
}
_interpreting = threading.Lock()  # the interpreter patches `triton.language` while it runs


def compile_ahead(launches: Sequence[Launch], device: torch.device, threads: int = 1) -> list[Any]:
    """Compiles the distinct launches, on several processes if there are many.

    The workers' results get here through Triton's own cache.
    """
    try:
        with made_current(device):
            target = triton.runtime.driver.active.get_current_target()
    except (RuntimeError, CalledProcessError) as error:
        raise Error(
            "Triton cannot start; it needs NVIDIA's driver, a C compiler and Python's headers: "
            f"{error}"
        ) from error
    distinct = list(
        {(x.source, *[place.dtype for place in x.places]): x for x in launches}.values()
    )
    most = min(threads - 1, len(distinct) // KERNELS_A_WORKER)
    with made_current(device), progress("Compiling for the GPU") as advance:
        with Workers(most, __name__, WORKER_BYTES) as workers:
            compiling = workers.map(partial(_compile_for, target, os.getpid()), distinct)
            for done, _ in enumerate(compiling, 1):
                advance(done / len(distinct))
        return list(map(_compile, distinct))


def without_a_device(target: Any) -> Any:
    """A stand-in for Triton's driver, with as much as compiling needs."""
    return SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: target.arch,
        get_current_stream=lambda device: None,
    )


def _compile_for(target: Any, caller: int, launch: Launch) -> None:
    """Compiles a launch for `target`, in the process `caller` or in one of its workers."""
    if os.getpid() != caller:  # a worker, whose own context would take memory on the device
        triton.runtime.driver.set_active(without_a_device(target))
    _compile(launch)


def _compile(launch: Launch) -> Any:
    types = [getattr(torch, place.dtype) for place in launch.places]
    return _compiled(launch.source).warmup(*types, grid=(launch.programs,), **OPTIONS)


def launcher(launch: Launch, interpreted: bool) -> Callable[[Sequence[torch.Tensor]], None]:
    """Returns a function that starts the launch on its tensors."""
    if interpreted:
        return partial(_interpret, _interpreted(launch.source)[(launch.programs,)])
    start = _compiled(launch.source)[(launch.programs,)]
    return lambda tensors: start(*tensors, **OPTIONS)


@lru_cache(maxsize=8192)
def _compiled(source: str) -> Any:
    return triton.JITFunction(_define(source, libdevice))


def _define(source: str, library: object) -> Any:
    """Executes a kernel's source, with `library` as its libdevice, and returns the function."""
    name = f"<refold {cache.key_for(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # Triton reads it
    scope = {"__name__": __name__, "tl": tl, "libdevice": library, **_COMBINING}
    exec(compile(source, name, "exec"), scope)
    return scope[FUNCTION]


def _interpreted(source: str) -> Any:
    functions = {
        LIBRARY_NAMES.get(name, name): partial(_in_numpy, op)
        for name, op in OPERATORS.items()
        if isinstance(op, Elementwise)
    }
    return InterpretedFunction(_define(source, SimpleNamespace(**functions)))


def _interpret(start: Callable[..., None], tensors: Sequence[torch.Tensor]) -> None:
    mended = {
        "options": replace(interpreter_builder.options, sanitize_overflow=False),  # as in OPTIONS
        "cast_impl": _cast,
        "create_dot": _dot,
        "create_splat": _splat,
    }
    with (
        _interpreting,
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # of a row of NaNs
        patch.dict(vars(interpreter_builder), mended),
    ):
        start(*tensors)


# The interpreter holds a bfloat16 as its bits. It would multiply those, and round towards zero.


def _widened(x: TensorHandle) -> TensorHandle:
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle(x.data.view(BFLOAT16).astype(np.float32), tl.float32)


def _cast(x: TensorHandle, to: Any) -> TensorHandle:
    if to.scalar == tl.bfloat16:
        return TensorHandle(x.data.astype(BFLOAT16).view(np.uint16), tl.bfloat16)
    return InterpreterBuilder.cast_impl(interpreter_builder, _widened(x), to)


def _dot(a: TensorHandle, b: TensorHandle, *rest: Any) -> TensorHandle:
    return InterpreterBuilder.create_dot(interpreter_builder, _widened(a), _widened(b), *rest)


def _splat(to: Any, x: TensorHandle) -> TensorHandle:
    """The interpreter takes a comparison of scalars to have the type of what was compared."""
    x = TensorHandle(x.data, tl.int1) if x.data.dtype == np.bool_ else x
    return InterpreterBuilder.create_splat(interpreter_builder, to, x)


def _in_numpy(op: Elementwise, *operands: Any) -> Any:
    """Stands in for libdevice, which the interpreter cannot call."""
    blocks = tl.broadcast(*operands) if len(operands) > 1 else operands
    first = blocks[0]
    values = op.reference(*[block.handle.data for block in blocks])
    return tl.tensor(type(first.handle)(values, first.handle.dtype), first.type)
