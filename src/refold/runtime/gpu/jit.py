"""Turns the text of a Triton function into something that can be launched."""

import linecache
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from refold import cache
from refold.ir import special  # noqa: F401  (declares its functions)
from refold.ir.elementwise import Elementwise
from refold.ir.graph import OPERATORS
from refold.runtime.gpu.arithmetic import LIBRARY_NAMES
from refold.runtime.gpu.source import FUNCTION
from refold.runtime.gpu.stages import Launch

# Left to itself, Triton would merge products into sums wherever fusion happens to bring them
# together, and flush subnormal numbers to zero in libdevice.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False, "enable_reflect_ftz": False}

# The interpreter knows these three, and runs any other combining function an element at a time.
_COMBINING = {
    "ADD": tl.standard._sum_combine,
    "MAXIMUM": tl.standard._elementwise_max,
    "MINIMUM": tl.standard._elementwise_min,
}
_interpreting = threading.Lock()  # the interpreter patches `triton.language` while it runs


def compile_ahead(launch: Launch) -> Any:
    """For the current device. Triton keeps the result, in memory and in its own cache."""
    types = [getattr(torch, place.dtype) for place in launch.places]
    return _compiled(launch.source).warmup(*types, grid=(launch.programs,), **OPTIONS)


def launcher(launch: Launch, interpreted: bool) -> Callable[[Sequence[torch.Tensor]], None]:
    if interpreted:
        return partial(_interpret, _interpreted(launch.source)[(launch.programs,)])
    start = _compiled(launch.source)[(launch.programs,)]
    return lambda tensors: start(*tensors, **OPTIONS)


@lru_cache(maxsize=8192)
def _compiled(source: str) -> Any:
    return triton.JITFunction(_define(source, libdevice))


def _define(source: str, library: object) -> Any:
    name = f"<refold {cache.key_for(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(True), name  # Triton reads it
    scope = {"__name__": __name__, "tl": tl, "libdevice": library, **_COMBINING}
    exec(compile(source, name, "exec"), scope)
    return scope[FUNCTION]


def _interpreted(source: str) -> Any:
    from triton.runtime.interpreter import InterpretedFunction

    functions = {
        LIBRARY_NAMES.get(name, name): partial(_in_numpy, op)
        for name, op in OPERATORS.items()
        if isinstance(op, Elementwise)
    }
    return InterpretedFunction(_define(source, SimpleNamespace(**functions)))


def _interpret(start: Callable[..., None], tensors: Sequence[torch.Tensor]) -> None:
    with _interpreting, np.errstate(all="ignore"):
        start(*tensors)


def _in_numpy(op: Elementwise, *operands: Any) -> Any:
    """Stands in for libdevice, which the interpreter cannot call."""
    first, *_ = blocks = tl.broadcast(*operands) if len(operands) > 1 else operands
    values = op.reference(*[block.handle.data for block in blocks])
    return tl.tensor(type(first.handle)(values, first.handle.dtype), first.type)
