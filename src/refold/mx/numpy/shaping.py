"""Giving the same elements another shape or order, and repeating them. As in MXNet, each result is
a copy."""

from typing import Any

import numpy as onp

from refold.ir.dtypes import INT64
from refold.mx.compat.exceptions import InvalidValue
from refold.mx.numpy.creation import require_row_major, zeros
from refold.mx.numpy.multiarray import NUMBER, apply, copied, operand, plain, sizes
from refold.ops.shapes import axis_of

__all__ = [
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "broadcast_arrays",
    "broadcast_to",
    "delete",
    "diag",
    "diagflat",
    "diagonal",
    "expand_dims",
    "fill_diagonal",
    "flip",
    "fliplr",
    "flipud",
    "meshgrid",
    "moveaxis",
    "pad",
    "permute_dims",
    "ravel",
    "repeat",
    "reshape",
    "resize",
    "roll",
    "rollaxis",
    "rot90",
    "squeeze",
    "swapaxes",
    "take",
    "take_along_axis",
    "tile",
    "transpose",
    "tril",
    "triu",
    "unravel_index",
]


def reshape(a: Any, newshape: Any, order: str = "C", out: Any = None) -> Any:
    require_row_major(order)
    return apply("_npx_reshape", operand(a), newshape=sizes(newshape), out=out)


def ravel(x: Any, order: str = "C") -> Any:
    return reshape(x, -1, order)


def expand_dims(a: Any, axis: Any) -> Any:
    a, axes = operand(a), sizes(axis)
    for new in axes if len(axes) == 1 else sorted(axis_of(n, a.ndim + len(axes)) for n in axes):
        a = apply("expand_dims", a, axis=new)
    return a


def squeeze(a: Any, axis: Any = None, out: Any = None) -> Any:
    return apply("_npi_squeeze", operand(a), axis=axis, out=out)


def transpose(a: Any, axes: Any = None) -> Any:
    return apply("_npi_transpose", operand(a), axes=None if axes is None else sizes(axes))


permute_dims = transpose


def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    return apply("SwapAxis", operand(a), dim1=axis1, dim2=axis2)


def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    return apply("_npi_moveaxis", operand(a), source=sizes(source), destination=sizes(destination))


def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    a = operand(a)
    axis, start = axis_of(axis, a.ndim), start + a.ndim if start < 0 else start
    return moveaxis(a, axis, start - 1 if axis < start else start)


def flip(m: Any, axis: Any = None, out: Any = None) -> Any:
    return apply("_npi_flip", operand(m), axis=axis, out=out)


def flipud(m: Any) -> Any:
    return flip(m, 0)


def fliplr(m: Any) -> Any:
    return flip(m, 1)


def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = axes
    if k % 2:
        return swapaxes(flip(m, second if k % 4 == 1 else first), first, second)
    return flip(m, (first, second)) if k % 4 else operand(m).copy()


def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    return apply("_npi_roll", operand(a), shift=sizes(shift), axis=axis)


def broadcast_to(array: Any, shape: Any) -> Any:
    return apply("_npi_broadcast_to", operand(array), shape=sizes(shape))


def broadcast_arrays(*args: Any) -> list[Any]:
    arrays = list(map(operand, args))
    shape = onp.broadcast_shapes(*[x.shape for x in arrays])
    return [x if x.shape == shape else broadcast_to(x, shape) for x in arrays]


def meshgrid(*xi: Any, indexing: str = "xy", sparse: bool = False, copy: bool = True) -> list[Any]:
    if indexing not in ("xy", "ij"):
        raise InvalidValue(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    lines = [
        reshape(x, [-1 if axis == own else 1 for axis in range(len(xi))])
        for x, own in zip(xi, axes, strict=True)
    ]
    return lines if sparse else broadcast_arrays(*lines)


def _at_least(function: Any, given: tuple[Any, ...]) -> Any:
    arrays = list(map(operand, given))
    found = [reshape(x, function(onp.broadcast_to(0, x.shape)).shape) for x in arrays]
    return found[0] if len(found) == 1 else found


def atleast_1d(*arys: Any) -> Any:
    return _at_least(onp.atleast_1d, arys)


def atleast_2d(*arys: Any) -> Any:
    return _at_least(onp.atleast_2d, arys)


def atleast_3d(*arys: Any) -> Any:
    return _at_least(onp.atleast_3d, arys)


def tile(A: Any, reps: Any) -> Any:
    if 0 not in (reps := sizes(reps)):
        return apply("tile", operand(A), reps=reps)
    once = tile(A, [count or 1 for count in reps])
    return once[(..., *[slice(None if count else 0) for count in reps])]


def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, counts = operand(a), onp.asarray(plain(repeats)).astype(INT64)
    if counts.size == 1:
        return apply("repeat", a, repeats=counts.item(), axis=axis)
    count = a.size if axis is None else a.shape[axis_of(axis, a.ndim)]
    return take(a, onp.arange(count).repeat(counts), axis)


def resize(a: Any, new_shape: Any) -> Any:
    a, shape = operand(a), sizes(new_shape)
    if not a.size:
        return zeros(shape, a.dtype, device=a.context)
    return take(a, onp.resize(onp.arange(a.size), shape))


def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0, **kw: Any) -> Any:
    x = operand(x)
    try:
        widths = onp.broadcast_to(plain(pad_width), (x.ndim, 2)).tolist()
    except ValueError:
        raise InvalidValue(f"pad_width {pad_width} does not fit shape {x.shape}") from None
    attrs = {"pad_width": tuple(map(tuple, widths)), "constant_values": plain(constant_values)}
    return apply("_npi_pad", x, mode=mode, **attrs, **kw)


def take(a: Any, indices: Any, axis: Any = None, mode: str = "raise", out: Any = None) -> Any:
    a = operand(a)
    if isinstance(indices, (*NUMBER, list, tuple, range)):
        indices = copied(indices, INT64, a.context)
    a = ravel(a) if axis is None else a
    return apply("take", a, operand(indices, a), axis=axis or 0, mode=mode, out=out)


def take_along_axis(arr: Any, indices: Any, axis: Any) -> Any:
    if axis is None:
        return ravel(arr)[indices]
    arr, indices = operand(arr), operand(indices, arr)
    if indices.ndim != arr.ndim:
        raise InvalidValue(f"indices of shape {indices.shape} do not fit shape {arr.shape}")
    key: list[Any] = list(onp.indices(arr.shape, sparse=True))
    key[axis_of(axis, arr.ndim)] = indices
    return arr[tuple(key)]


def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr = operand(arr)
    count = arr.size if axis is None else arr.shape[axis_of(axis, arr.ndim)]
    if not isinstance(obj, slice) and (obj := onp.asarray(obj)).dtype.kind == "f":
        obj = obj.astype(INT64)
    return take(arr, onp.delete(onp.arange(count), obj), axis)


def unravel_index(indices: Any, shape: Any, order: str = "C") -> Any:
    require_row_major(order)
    if isinstance(indices, NUMBER):
        return onp.unravel_index(int(indices), sizes(shape))
    return tuple(apply("_unravel_index", operand(indices), shape=sizes(shape)))


def tril(m: Any, k: int = 0) -> Any:
    return apply("_npi_tril", operand(m), k=k)


def triu(m: Any, k: int = 0) -> Any:
    return apply("_npi_triu", operand(m), k=k)


def diag(array: Any, k: int = 0) -> Any:
    return apply("_npi_diag", operand(array), k=k)


def diagflat(array: Any, k: int = 0) -> Any:
    return diag(ravel(array), k)


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return apply("_npi_diagonal", operand(a), offset=offset, axis1=axis1, axis2=axis2)


def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    chosen = onp.zeros(a.shape, bool)
    onp.fill_diagonal(chosen, True, wrap)
    a[chosen] = onp.resize(onp.asarray(val), chosen.sum())
