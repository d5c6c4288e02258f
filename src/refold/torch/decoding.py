"""`refold::decode`, the operator that gives a stored weight's values in float32.

A recording lowers it to a `Decode`, which is never stored. Called eagerly, it runs as a kernel.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch

from refold.compiler import compile_step
from refold.ir.graph import Value, trace
from refold.ir.quantised import FORMATS
from refold.ir.step import Arguments, Step
from refold.ir.types import TensorType
from refold.ir.views import Widen, broadcast, reshape
from refold.runtime.device import Device
from refold.runtime.executable import Executable
from refold.runtime.frame import Frame
from refold.settings import Options
from refold.support import mappings
from refold.torch.memories import device_for, dtype_from, shared

FLOATS = "floats"  # the format of a weight that is not quantised


def decoded(format: str, parts: Sequence[Value]) -> Value:
    """Builds the values. Scales with fewer rows than their codes are shared by blocks of rows."""
    codes, *scales = (Widen()(x) if x.dtype.itemsize == 2 else x for x in parts)
    if format == FLOATS:
        return codes
    return FORMATS[format](codes, *[_with_rows(x, codes.shape[-2]) for x in scales])


def _with_rows(x: Value, count: int) -> Value:
    *stack, rows, width = x.shape
    if rows == count:
        return x
    repeated = broadcast(reshape(x, (*stack, rows, 1, width)), (*stack, rows, count // rows, width))
    return reshape(repeated, (*stack, count, width))


def resident(part: torch.Tensor) -> torch.Tensor:
    """Returns a copy of a contiguous tensor, which may be a placeholder or a slice of one."""
    copy = torch.empty(part.shape, dtype=part.dtype, device=part.device)
    source, into = (x.detach().view(-1).view(torch.uint8).numpy() for x in (part, copy))
    mappings.read(source, into)
    return copy


@torch.library.custom_op("refold::decode", mutates_args=())
def decode(parts: list[torch.Tensor], format: str, to: torch.device | None = None) -> torch.Tensor:
    """The parts are on the host. They go `to` a device as they are, and are decoded there."""
    parts = [resident(x).to(to) for x in parts]
    if format == FLOATS:
        return parts[0].float()
    types, device = _types_of(parts), parts[0].device
    executable = _decoder(format, types, torch.get_num_threads(), device_for(device))
    values = torch.empty(decoded_shape(format, types), dtype=torch.float32, device=device)
    Frame(executable, Arguments(inputs=[shared(x) for x in parts]), [shared(values)]).run()
    return values


@decode.register_fake
def _(parts: list[torch.Tensor], format: str, to: torch.device | None = None) -> torch.Tensor:
    return parts[0].new_empty(decoded_shape(format, _types_of(parts)), dtype=torch.float32)


@lru_cache(maxsize=256)
def decoded_shape(format: str, types: tuple[TensorType, ...]) -> tuple[int, ...]:
    """Raises TypeMismatch if these are not the parts of a weight in that format."""
    return trace(lambda *parts: decoded(format, parts), *types).results[0].shape


def _types_of(parts: Sequence[torch.Tensor]) -> tuple[TensorType, ...]:
    return tuple(TensorType(tuple(x.shape), dtype_from(x.dtype)) for x in parts)


@lru_cache(maxsize=256)
def _decoder(
    format: str, types: tuple[TensorType, ...], threads: int, device: Device
) -> Executable:
    step = Step.forward(trace(lambda *parts: decoded(format, parts), *types))
    return compile_step(step, Options(memory="keep", threads=threads), device)
