"""Operators that give the same elements another shape or order, or repeat them."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from refold.errors import Error
from refold.ir import views
from refold.ir.graph import Value
from refold.ir.types import Count, Shape, replaced, require
from refold.ir.views import broadcast, reshape
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, dtype_of_first, permuted_shape, same_shape
from refold.ops.shapes import axis_of, expand_dims, repeated


class Code(Enum):
    """What a special size in a new shape does with the next axes of the old one."""

    KEEP = auto()
    DROP = auto()  # an axis of size 1
    REST = auto()  # keeps all that remain
    MERGE = auto()  # two
    SPLIT = auto()  # into the next two sizes


_CODES = {0: Code.KEEP, -2: Code.REST, -3: Code.MERGE, -4: Code.SPLIT}


def reshaped(
    shape: Shape, new: Shape, reverse: bool = False, codes: Mapping[int, Code] = _CODES
) -> Shape:
    """Resolves the codes in `new`, and a -1, which takes what is left over."""
    direction = -1 if reverse else 1
    sizes, pending = list(shape[::direction]), list(new[::direction])
    result: list[int] = []
    try:
        while pending:
            match codes.get(size := pending.pop(0)):
                case Code.KEEP:
                    result.append(sizes.pop(0))
                case Code.DROP:
                    _completed([], sizes.pop(0))
                case Code.REST:
                    result, sizes = result + sizes, []
                case Code.MERGE:
                    result.append(sizes.pop(0) * sizes.pop(0))
                case Code.SPLIT:
                    result += _completed([pending.pop(0), pending.pop(0)], sizes.pop(0))
                case None:
                    result, sizes = [*result, size], sizes[1:]
        return tuple(_completed(result, math.prod(shape))[::direction])
    except (IndexError, ValueError, ZeroDivisionError):
        raise Error(f"shape {shape} cannot be reshaped to {new}") from None


def _completed(sizes: list[int], total: int) -> list[int]:
    """Replaces a -1 so that the sizes multiply to `total`."""
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = total // -math.prod(sizes)
    if math.prod(sizes) != total or min(sizes, default=0) < 0:
        raise ValueError(sizes)
    return sizes


def _same_size(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    before, after = inputs[0].shape, outputs[0].shape
    if (
        before
        and after
        and before.count(None) == 1
        and None not in after
        and 0 not in before + after
    ):
        missing = math.prod(filter(None, after)) // math.prod(filter(None, before))
        inputs[0].learn_shape(tuple(size or missing for size in before))


@operator("Reshape", "reshape", shapes=_same_size, probed=True)
def reshape_by_codes(
    data: Value,
    *,
    shape: Shape = (),
    reverse: bool = False,
    target_shape: Shape = (),
    keep_highest: bool = False,
) -> Value:
    require(bool(shape or target_shape), "shape must be given")
    if not shape:  # the oldest spelling, in which 0 takes what is left over
        shape = tuple(size or -1 for size in target_shape)
        shape = replaced(shape, 0, 0) if keep_highest else shape
    return reshape(data, reshaped(data.shape, shape, reverse))


@operator("reshape_like", dtypes=dtype_of_first)
def reshape_like(
    lhs: Value,
    rhs: Value,
    *,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
) -> Value:
    for x, bounds in ((lhs, (lhs_begin, lhs_end)), (rhs, (rhs_begin, rhs_end))):
        fits = all(abs(bound or 0) <= x.rank for bound in bounds)
        require(fits, f"the axes from {bounds[0]} to {bounds[1]} are not all in shape {x.shape}")
    shape = list(lhs.shape)
    shape[lhs_begin:lhs_end] = rhs.shape[rhs_begin:rhs_end]
    return reshape(lhs, shape)


@operator("Flatten", "flatten", shapes=_same_size, probed=True)
def flatten(data: Value) -> Value:
    return reshape(data, (math.prod(data.shape[:1]), math.prod(data.shape[1:])))


@operator("expand_dims", shapes=_same_size, probed=True)
def add_axis(data: Value, *, axis: int) -> Value:
    return expand_dims(data, axis)


@operator("squeeze", shapes=_same_size)
def squeeze(data: Value, *, axis: Shape | None = None) -> Value:
    ones = {number for number, size in enumerate(data.shape) if size == 1}
    dropped = ones if axis is None else {axis_of(number, data.rank) for number in axis}
    require(axis is None or len(dropped) == len(axis), f"axis {axis} names an axis twice")
    require(dropped <= ones, "only axes of size 1 can be squeezed")
    return reshape(data, [n for number, n in enumerate(data.shape) if number not in dropped] or [1])


def _transposed(settings: Settings, rank: int) -> Sequence[int]:
    return [axis_of(axis, rank) for axis in settings.axes] or range(rank)[::-1]


@operator("transpose", shapes=permuted_shape(_transposed))
def transpose(data: Value, *, axes: Shape = ()) -> Value:
    order = [axis_of(axis, data.rank) for axis in axes]
    return views.transpose(data, order or range(data.rank)[::-1])


@operator("SwapAxis", "swapaxes", probed=True)
def swap_axes(data: Value, *, dim1: int = 0, dim2: int = 0) -> Value:
    first, second = axis_of(dim1, data.rank), axis_of(dim2, data.rank)
    swapped = {first: second, second: first}
    return views.transpose(data, [swapped.get(axis, axis) for axis in range(data.rank)])


@operator("reverse", "flip", shapes=same_shape)
def reverse_axes(data: Value, *, axis: Shape) -> Value:
    for number in axis:
        data = views.reverse(data, axis_of(number, data.rank))
    return data


@operator("broadcast_to", probed=True)
def broadcast_to(data: Value, *, shape: Shape = ()) -> Value:
    fits = len(shape) == data.rank and min(shape, default=0) >= 0
    require(fits, f"cannot be broadcast to {shape}")
    return broadcast(data, [new or old for old, new in zip(data.shape, shape, strict=True)])


@operator("broadcast_axis", "broadcast_axes")
def broadcast_axis(data: Value, *, axis: Shape = (), size: tuple[Count, ...] = ()) -> Value:
    require(len(axis) == len(size), "needs one size for each axis")
    sizes = {axis_of(number, data.rank): n for number, n in zip(axis, size, strict=True)}
    return broadcast(data, [sizes.get(number, n) for number, n in enumerate(data.shape)])


@operator("broadcast_like", dtypes=dtype_of_first)
def broadcast_like(
    lhs: Value, rhs: Value, *, lhs_axes: Shape | None = None, rhs_axes: Shape | None = None
) -> Value:
    if lhs_axes is None or rhs_axes is None:  # MXNet ignores the one without the other
        return broadcast_to(lhs, shape=rhs.shape)
    require(bool(lhs_axes and rhs_axes), "lhs_axes and rhs_axes cannot be empty")
    sizes = tuple(rhs.shape[axis_of(axis, rhs.rank)] for axis in rhs_axes)
    return broadcast_axis(lhs, axis=lhs_axes, size=sizes)


@operator("tile")
def tile(data: Value, *, reps: tuple[Count, ...]) -> Value:
    data = reshape(data, (1,) * (len(reps) - data.rank) + data.shape)
    for axis, count in enumerate(reps, start=data.rank - len(reps)):
        data = repeated(data, axis, count, tile=True)
    return data


@operator("repeat")
def repeat(data: Value, *, repeats: int, axis: int | None = None) -> Value:
    require(repeats >= 0, f"repeats cannot be negative, but is {repeats}")
    data = reshape(data, (data.size,)) if axis is None else data
    return repeated(data, axis_of(axis or 0, data.rank), repeats, tile=False)
