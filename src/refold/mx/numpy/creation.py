"""Making arrays. Without a `dtype` they are float32, whatever they are made of."""

from typing import Any

import numpy as onp

from refold.ir.dtypes import BOOL, INT64
from refold.mx.compat.exceptions import InvalidValue, Unimplemented
from refold.mx.ndarray import sharing
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.numpy.fallback import made_by_numpy
from refold.mx.numpy.multiarray import (
    NUMBER,
    apply,
    copied,
    default_float,
    dtype_or_default,
    dtype_or_none,
    operand,
    placed,
    plain,
    sizes,
)
from refold.mx.util import is_np_default_dtype

__all__ = [
    "arange",
    "array",
    "asarray",
    "copy",
    "empty",
    "empty_like",
    "eye",
    "from_dlpack",
    "full",
    "full_like",
    "identity",
    "linspace",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]


def require_row_major(order: str) -> None:
    if order != "C":
        raise Unimplemented(f"mx.np has only the order 'C', not {order!r}")


@placed
def array(object: Any, dtype: Any = None, device: Any = None) -> Any:
    """Copies the values to a new array. Only an MXNet array passes its type on."""
    if isinstance(object, NDArray) or (isinstance(object, onp.ndarray) and is_np_default_dtype()):
        dtype = object.dtype if dtype is None else dtype
    return copied(object, default_float() if dtype is None or dtype is float else dtype, device)


@placed
def asarray(obj: Any, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Any:
    if isinstance(obj, NDArray) and not copy:
        moved = operand(obj).to_device(device or obj.context)
        return moved if dtype is None else moved.astype(dtype, copy=False)
    return array(obj, _type_of_number(obj) if dtype is None else dtype, device)


def _type_of_number(number: Any) -> Any:
    if isinstance(number, bool | onp.bool_):
        return BOOL
    return INT64 if isinstance(number, int | onp.integer) else None


def copy(a: Any, out: Any = None) -> Any:
    return apply("_npi_copy", operand(a), out=out)


def from_dlpack(x: Any) -> Any:
    return sharing.from_dlpack(x).as_np_ndarray()


def _filled(name: str, shape: Any, dtype: Any, order: str, device: Any, **attrs: Any) -> Any:
    require_row_major(order)
    return apply(name, shape=sizes(shape), dtype=dtype_or_default(dtype), ctx=device, **attrs)


@placed
def zeros(shape: Any, dtype: Any = None, order: str = "C", device: Any = None) -> Any:
    return _filled("_npi_zeros", shape, dtype, order, device)


empty = zeros


@placed
def ones(shape: Any, dtype: Any = None, order: str = "C", device: Any = None) -> Any:
    return _filled("_npi_ones", shape, dtype, order, device)


@placed
def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "C",
    device: Any = None,
    out: Any = None,
) -> Any:
    if not isinstance(fill_value, NUMBER):
        values = asarray(fill_value, dtype, device)
        return apply("_npi_broadcast_to", values, shape=sizes(shape), out=out)
    own = _type_of_number(fill_value)
    # Of MXNet's three attributes for the value, `value_type` chooses one.
    value = {"int_value": int(fill_value)} if own else {"double_value": float(fill_value)}
    dtype = own if dtype is None else dtype
    value |= {"value_type": 0 if own else 2, "out": out}
    return _filled("_npi_full", shape, dtype, order, device, **value)


@placed
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "C",
    device: Any = None,
    out: Any = None,
) -> Any:
    require_row_major(order)
    a, dtype = operand(a), dtype_or_none(dtype)
    if not isinstance(fill_value, NUMBER):
        return full(a.shape, fill_value, dtype or a.dtype, order, device or a.context, out)
    made = apply("_npi_full_like", a, fill_value=plain(fill_value) * 1, dtype=dtype, out=out)
    return made if device is None else made.to_device(device)


@placed
def zeros_like(
    a: Any, dtype: Any = None, order: str = "C", device: Any = None, out: Any = None
) -> Any:
    return full_like(a, 0, dtype, order, device, out)


@placed
def ones_like(
    a: Any, dtype: Any = None, order: str = "C", device: Any = None, out: Any = None
) -> Any:
    return full_like(a, 1, dtype, order, device, out)


@placed
def empty_like(prototype: Any, dtype: Any = None, device: Any = None, order: str = "C") -> Any:
    return full_like(prototype, 0, dtype, order, device)


@placed
def arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, device: Any = None
) -> Any:
    if dtype is None and is_np_default_dtype():
        dtype = onp.result_type(*[plain(x) for x in (start, stop, step) if x is not None])
    start, stop, step = plain(start), plain(stop), 1 if step is None else plain(step)
    start, stop = (0, start) if stop is None else (start, stop)
    dtype = dtype_or_default(dtype)
    return apply("_npi_arange", start=start, stop=stop, step=step, dtype=dtype, ctx=device)


@placed
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    device: Any = None,
) -> Any:
    start, stop, num = plain(start), plain(stop), plain(num)
    if num < 0:
        raise InvalidValue(f"linspace cannot give {num} points")
    if not (num and isinstance(start, NUMBER) and isinstance(stop, NUMBER)):
        make = made_by_numpy("linspace")
        return make(start, stop, num, endpoint, retstep, axis=axis, dtype=dtype, device=device)
    ends = {"start_double": float(start), "stop_double": float(stop), "value_type": 2}
    dtype = dtype_or_default(dtype)
    points = apply("_npi_linspace", num=num, endpoint=endpoint, dtype=dtype, ctx=device, **ends)
    return (
        (points, onp.linspace(start, stop, num, endpoint, retstep=True)[1]) if retstep else points
    )


@placed
def eye(N: Any, M: Any = None, k: int = 0, dtype: Any = None, device: Any = None) -> Any:
    rows, columns = sizes((N, N if M is None else M))
    dtype = dtype_or_default(dtype)
    return apply("_npi_eye", N=rows, M=columns, k=k, dtype=dtype, ctx=device)


@placed
def identity(n: Any, dtype: Any = None, device: Any = None) -> Any:
    return eye(n, dtype=dtype, device=device)
