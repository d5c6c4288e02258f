"""The constants, rearrangements and products of MXNet 2.0's NumPy mode."""

import math
from collections.abc import Sequence
from typing import Literal

from refold.ir import views
from refold.ir.contractions import matmul
from refold.ir.factorizations import triangle
from refold.ir.graph import Value
from refold.ir.reductions import reduce_sum
from refold.ir.types import FLOAT32, DType, Shape, require
from refold.ir.views import broadcast, concat, full, reshape, slice_axis
from refold.mx.ops import creation, shaping
from refold.mx.ops.attributes import Count
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import axis_of, chosen_dtype, derived_dtype, same_shape
from refold.mx.ops.shaping import Code
from refold.mx.ops.slicing import padded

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
    int_value: str = "",
    uint_value: str = "",
    value_type: int = 0,
) -> Value:
    value = double_value if value is None else value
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
    return creation.arange(start=start, stop=stop, step=step, repeat=repeat, dtype=dtype or FLOAT32)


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
def roll(data: Value, *, shift: Shape, axis: Shape | None = None) -> Value:
    x, axes = (reshape(data, (data.size,)), (0,)) if axis is None else (data, axis)
    shifts = shift * len(axes) if len(shift) == 1 else shift
    require(len(shifts) == len(axes), "needs one shift, or one for each axis")
    for at, by in zip([axis_of(number, x.rank) for number in axes], shifts, strict=True):
        cut = -by % max(x.shape[at], 1)
        x = concat([slice_axis(x, at, cut, None), slice_axis(x, at, 0, cut)], at)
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
    mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant",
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
    require(a.rank > 0 and b.rank > 0, "cannot multiply by a scalar")
    if b.rank <= 2:
        return _contracted(a, b, [a.rank - 1], [0])
    if a.rank == 1:
        return _contracted(a, b, [0], [b.rank - 2])
    return matmul(a, b)


def _grouped(x: Value, *groups: Sequence[int]) -> Value:
    """One axis for each group of x's axes."""
    ordered = views.transpose(x, [axis for group in groups for axis in group])
    return reshape(ordered, [math.prod(x.shape[axis] for axis in group) for group in groups])


def _contracted(
    a: Value, b: Value, a_summed: list[int], b_summed: list[int], batch: int = 0
) -> Value:
    """The first `batch` axes are shared. Then come a's other axes, and b's."""
    sizes = [a.shape[axis] for axis in a_summed], [b.shape[axis] for axis in b_summed]
    require(sizes[0] == sizes[1], f"cannot sum sizes {sizes[0]} against {sizes[1]}")
    rows = [axis for axis in range(batch, a.rank) if axis not in a_summed]
    columns = [axis for axis in range(batch, b.rank) if axis not in b_summed]
    shared = [range(batch)] if batch else []
    y = matmul(_grouped(a, *shared, rows, a_summed), _grouped(b, *shared, b_summed, columns))
    return reshape(
        y, [*a.shape[:batch], *(a.shape[i] for i in rows), *(b.shape[i] for i in columns)]
    )


@operator("_npi_dot", "_np_dot")
def dot(a: Value, b: Value) -> Value:
    return _contracted(a, b, [a.rank - 1], [max(b.rank - 2, 0)]) if a.rank and b.rank else a * b


@operator("_npi_tensordot")
def tensordot(a: Value, b: Value, *, a_axes_summed: Shape, b_axes_summed: Shape) -> Value:
    a_summed = [axis_of(axis, a.rank) for axis in a_axes_summed]
    return _contracted(a, b, a_summed, [axis_of(axis, b.rank) for axis in b_axes_summed])


@operator("_npi_tensordot_int_axes")
def tensordot_of_last(a: Value, b: Value, *, axes: int) -> Value:
    require(0 <= axes <= min(a.rank, b.rank), f"cannot sum {axes} axes")
    return _contracted(a, b, list(range(a.rank - axes, a.rank)), list(range(axes)))


_Term = tuple[Value, str]  # with a letter for each axis


def _arranged(term: _Term, letters: str) -> Value:
    """Sums away the axes that `letters` lacks, and orders the others."""
    x, own = term
    spare = [axis for axis, letter in enumerate(own) if letter not in letters]
    order = [own.index(letter) for letter in letters]
    y = views.transpose(reduce_sum(x, spare) if spare else x, order + spare)
    return reshape(y, y.shape[: len(order)])


def _multiplied(first: _Term, second: _Term, needed: str) -> _Term:
    (_, a), (_, b) = first, second
    shared = "".join(letter for letter in a if letter in b and letter in needed)
    summed = "".join(letter for letter in a if letter in b and letter not in needed)
    rows = "".join(letter for letter in a if letter not in b and letter in needed)
    columns = "".join(letter for letter in b if letter not in a and letter in needed)
    x, y = _arranged(first, shared + summed + rows), _arranged(second, shared + summed + columns)
    require(x.shape[: len(shared)] == y.shape[: len(shared)], f"the sizes of {shared} differ")
    axes = list(range(len(shared), len(shared + summed)))
    return _contracted(x, y, axes, axes, len(shared)), shared + rows + columns


@operator("_npi_einsum")
def einsum(*data: Value, subscripts: str = "", optimize: int = 0) -> Value:
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    words = given.split(",")
    require(len(words) == len(data), f"{subscripts!r} does not describe {len(data)} inputs")
    spans = [
        x.rank - len(word) + 3 if "..." in word else 0 for x, word in zip(data, words, strict=True)
    ]
    unnamed = "".join(chr(0x100 + axis) for axis in range(max(spans)))
    words = [
        w.replace("...", unnamed[len(unnamed) - n :]) for w, n in zip(words, spans, strict=True)
    ]
    once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    wanted = wanted.replace("...", unnamed) if arrow else unnamed + "".join(once)
    fits = all(len(set(word)) == len(word) == x.rank for x, word in zip(data, words, strict=True))
    fits = fits and len(set(wanted)) == len(wanted) and set(wanted) <= set("".join(words))
    require(fits, f"{subscripts!r} must name each axis of each input once")
    term = data[0], words[0]
    for at in range(1, len(data)):
        term = _multiplied(term, (data[at], words[at]), wanted + "".join(words[at + 1 :]))
    return _arranged(term, wanted)
