"""The constants, rearrangements and products of MXNet 2.0's NumPy mode."""

from typing import Literal

from refold.ir import views
from refold.ir.dtypes import FLOAT32, DType
from refold.ir.elementwise import cast, equal
from refold.ir.factorizations import diagonal_numbers, triangle
from refold.ir.graph import Value
from refold.ir.types import Count, Shape, require
from refold.ir.views import broadcast, concat, full, reshape
from refold.mx.ops import creation, shaping
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import chosen_dtype, derived_dtype, same_shape
from refold.mx.ops.shaping import Code
from refold.ops import products
from refold.ops.shapes import axis_of, padded, roll

_MADE = derived_dtype(lambda settings: settings.dtype or FLOAT32)
_CODES = {-2: Code.KEEP, -3: Code.DROP, -4: Code.REST, -5: Code.MERGE, -6: Code.SPLIT}


def _filled(name: str, value: float) -> None:
    @operator(name, dtypes=_MADE)
    def lower(*, shape: Shape = (), ctx: str = "", dtype: DType | None = None) -> Value:
        return creation.filled(shape=shape, dtype=dtype or FLOAT32, value=value)


_filled("_npi_zeros", 0)
_filled("_npi_ones", 1)


@operator("_npi_full", dtypes=_MADE)
def filled(
    *,
    shape: Shape = (),
    ctx: str = "",
    dtype: DType | None = None,
    value: float | None = None,
    double_value: float = 0,
    int_value: float = 0,
    uint_value: float = 0,
    value_type: Literal["0", "1", "2"] = "2",
) -> Value:
    """MXNet 1.x writes `value`. 2.0 writes the other three, and `value_type` says which counts."""
    if value is None:
        value = {"0": int_value, "1": uint_value, "2": double_value}[value_type]
    return creation.filled(shape=shape, dtype=dtype or FLOAT32, value=value)


@operator("_npi_full_like", shapes=same_shape, dtypes=chosen_dtype())
def filled_like(a: Value, *, fill_value: float, ctx: str = "", dtype: DType | None = None) -> Value:
    return full(a.shape, fill_value, dtype or a.dtype)


@operator("_npi_arange", dtypes=_MADE)
def arange(
    *,
    start: float,
    stop: float | None = None,
    step: float = 1,
    repeat: Count = 1,
    infer_range: bool = False,
    ctx: str = "",
    dtype: DType | None = None,
) -> Value:
    return creation.arange(
        start=start,
        stop=stop,
        step=step,
        repeat=repeat,
        infer_range=infer_range,
        dtype=dtype or FLOAT32,
    )


@operator("_npi_linspace", dtypes=_MADE)
def linspace(
    *,
    num: Count,
    endpoint: bool = True,
    ctx: str = "",
    dtype: DType | None = None,
    start_double: float = 0,
    stop_double: float = 0,
    start_int: float = 0,
    stop_int: float = 0,
    start_uint: float = 0,
    stop_uint: float = 0,
    value_type: Literal["0", "1", "2"] = "2",
) -> Value:
    """`value_type` says which pair of ends counts."""
    ends = (start_int, stop_int), (start_uint, stop_uint), (start_double, stop_double)
    start, stop = ends[int(value_type)]
    dtype = dtype or FLOAT32
    return creation.linspace(start=start, stop=stop, num=num, endpoint=endpoint, dtype=dtype)


@operator("_npi_eye", dtypes=_MADE)
def eye(*, N: int, M: int, k: int = 0, ctx: str = "", dtype: DType | None = None) -> Value:
    require(min(N, M) >= 0, f"shape {N, M} has a negative size")
    return cast(equal(diagonal_numbers(N, M), k), dtype or FLOAT32)


@operator("_np_reshape")
def reshape_plainly(a: Value, *, newshape: Shape, order: Literal["C"] = "C") -> Value:
    require(min(newshape, default=0) >= -1, f"shape {a.shape} cannot be reshaped to {newshape}")
    return reshape_by_codes(a, newshape=newshape)


@operator("_npx_reshape")
def reshape_by_codes(
    a: Value, *, newshape: Shape, reverse: bool = False, order: Literal["C"] = "C"
) -> Value:
    return reshape(a, shaping.reshaped(a.shape, newshape, reverse, _CODES))


@operator("_npi_transpose", "_np_transpose")
def transpose(a: Value, *, axes: Shape | None = None) -> Value:
    return shaping.transpose(a, axes=axes or ())


@operator("_npi_moveaxis", "_np_moveaxis")
def move_axes(a: Value, *, source: Shape, destination: Shape) -> Value:
    require(len(source) == len(destination), "needs a destination for each source")
    moved = [axis_of(axis, a.rank) for axis in source]
    order = [axis for axis in range(a.rank) if axis not in moved]
    for place, axis in sorted(zip([axis_of(at, a.rank) for at in destination], moved, strict=True)):
        order.insert(place, axis)
    return views.transpose(a, order)


@operator("_npi_squeeze", "_np_squeeze")
def squeeze(a: Value, *, axis: Shape | None = None) -> Value:
    y = shaping.squeeze(a, axis=axis)
    return reshape(y, ()) if y.size == 1 and (axis is None or len(axis) == a.rank) else y


@operator("_npi_broadcast_to")
def broadcast_to(array: Value, *, shape: Shape = ()) -> Value:
    """A size of -2 keeps the array's own."""
    require(len(shape) >= array.rank and min(shape, default=0) >= -2, f"cannot become {shape}")
    own = (1,) * (len(shape) - array.rank) + array.shape
    return broadcast(array, [old if new < 0 else new for old, new in zip(own, shape, strict=True)])


@operator("_npi_flip", shapes=same_shape)
def flip(data: Value, *, axis: Shape | None = None) -> Value:
    return shaping.reverse_axes(data, axis=axis or tuple(range(data.rank)))


@operator("_npi_roll", "_np_roll", shapes=same_shape)
def roll_axes(data: Value, *, shift: Shape, axis: Shape | None = None) -> Value:
    x, axes = (reshape(data, (data.size,)), (0,)) if axis is None else (data, axis)
    shifts = shift * len(axes) if len(shift) == 1 else shift
    require(len(shifts) == len(axes), "needs one shift, or one for each axis")
    for at, by in zip([axis_of(number, x.rank) for number in axes], shifts, strict=True):
        x = roll(x, at, by)
    return reshape(x, data.shape)


@operator("_npi_repeats")
def repeat(data: Value, *, repeats: tuple[Count, ...], axis: int | None = None) -> Value:
    require(len(set(repeats)) == 1, "every element must be repeated equally often")
    return shaping.repeat(data, repeats=repeats[0], axis=axis)


@operator("_npi_pad")
def pad(
    data: Value,
    *,
    pad_width: tuple[Shape, ...],
    mode: Literal["constant", "edge", "reflect", "symmetric", "maximum", "minimum"] = "constant",
    constant_values: float = 0,
    reflect_type: Literal["even"] = "even",
) -> Value:
    widths = pad_width * data.rank if len(pad_width) == 1 else pad_width
    fits = len(widths) == data.rank and all(len(pair) == 2 and min(pair) >= 0 for pair in widths)
    require(fits, "pad_width must hold two sizes of 0 or more for each axis")
    for axis, (before, after) in enumerate(widths):
        data = padded(data, axis, before, after, mode, constant_values)
    return data


@operator("_npi_hstack")
def hstack(*data: Value, dim: int | None = 1) -> Value:
    return concat([reshape(x, x.shape or (1,)) for x in data], int(data[0].rank > 1))


@operator("_npi_vstack")
def vstack(*data: Value) -> Value:
    return concat([reshape(x, (1,) * (2 - x.rank) + x.shape) for x in data], 0)


@operator("_npi_tril", shapes=same_shape)
def lower_triangle(data: Value, *, k: int = 0) -> Value:
    return triangle(data, lower=True, offset=k)


@operator("_npi_triu", shapes=same_shape)
def upper_triangle(data: Value, *, k: int = 0) -> Value:
    return triangle(data, lower=False, offset=k)


@operator("_npi_matmul")
def matrix_product(a: Value, b: Value) -> Value:
    return products.matrix_product(a, b)


@operator("_npi_dot", "_np_dot")
def dot(a: Value, b: Value) -> Value:
    return (
        products.contracted(a, b, [a.rank - 1], [max(b.rank - 2, 0)])
        if a.rank and b.rank
        else a * b
    )


@operator("_npi_tensordot")
def tensordot(a: Value, b: Value, *, a_axes_summed: Shape, b_axes_summed: Shape) -> Value:
    a_summed = [axis_of(axis, a.rank) for axis in a_axes_summed]
    return products.contracted(a, b, a_summed, [axis_of(axis, b.rank) for axis in b_axes_summed])


@operator("_npi_tensordot_int_axes")
def tensordot_of_last(a: Value, b: Value, *, axes: int) -> Value:
    require(0 <= axes <= min(a.rank, b.rank), f"cannot sum {axes} axes")
    return products.contracted(a, b, list(range(a.rank - axes, a.rank)), list(range(axes)))


@operator("_npi_einsum")
def einsum(*data: Value, subscripts: str = "", optimize: int = 0) -> Value:
    return products.einsum(subscripts, data)
