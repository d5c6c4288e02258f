"""Questions about arrays and types, whose answers are Python's values."""

from typing import Any

import numpy as onp

from refold.ir.dtypes import DType
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.ops.numpy import promoted
from refold.runtime import tensors

__all__ = ["can_cast", "may_share_memory", "ndim", "result_type", "shape", "shares_memory", "size"]


def shape(a: Any) -> tuple[int, ...]:
    return a.shape if isinstance(a, NDArray) else onp.shape(a)


def ndim(a: Any) -> int:
    return len(shape(a))


def size(a: Any, axis: int | None = None) -> int:
    return onp.size(onp.broadcast_to(0, shape(a)), axis)


def _dtype(given: Any) -> DType:
    return DType.of(given.dtype if isinstance(given, NDArray | onp.ndarray) else given)


def result_type(*arrays_and_dtypes: Any) -> Any:
    """Returns the type that arithmetic gives. Any float outranks any integer."""
    typed = [x for x in arrays_and_dtypes if not isinstance(x, int | float)]
    if not typed:
        return onp.result_type(*arrays_and_dtypes)
    numbers = [x for x in arrays_and_dtypes if isinstance(x, int | float)]
    return onp.result_type(promoted(*map(_dtype, typed)).dtype, *numbers)


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    return onp.can_cast(_dtype(from_).dtype, to, casting)


def may_share_memory(a: Any, b: Any, max_work: Any = None) -> bool:
    """The answer is exact, since no view has gaps."""
    return tensors.may_share_memory(*[x._array if isinstance(x, NDArray) else x for x in (a, b)])


shares_memory = may_share_memory
