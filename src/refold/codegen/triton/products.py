"""Describes a contraction as a call of ATen.

ATen silently copies an input whose strides it does not like. Such an input is copied here instead,
into scratch, where the plan sees it.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from refold.codegen.loop_nest import Kernel, Statement
from refold.codegen.reader import BufferMap, Reader
from refold.codegen.scalar import Load
from refold.codegen.tiled_groups import describe_tiled_group
from refold.codegen.triton.function import locate
from refold.codegen.triton.stages import LibraryAttention, LibraryProduct, Place, ProductKind
from refold.errors import Error
from refold.ir.contractions import (
    Conv,
    ConvDataGradient,
    Convolution,
    ConvWeightGradient,
    swap_last,
)
from refold.ir.elementwise import Copy
from refold.ir.fused import TiledGroup
from refold.ir.graph import Value
from refold.ir.index import Variable
from refold.ir.types import Shape
from refold.ir.views import Transpose, move_axis, pad, reshape, reverse
from refold.ir.windows import Window
from refold.target import GpuTarget

# ATen allocates a convolution's gradients, and cuDNN's workspace. Neither can be put in the arena,
# so a large batch goes in parts, which bounds both.
MOST_CONVOLVED_BYTES = 128 * 2**20  # of the images and features of one call
# The workspace that is allowed for, in multiples of the images and features, and of the filters.
# Winograd's F(4, 3) holds 36 numbers for every 16 pixels, and for every 9 taps.
PIXEL_WORKSPACE, FILTER_WORKSPACE = 36 / 16, 36 / 9
CHANNELS_AT_ONCE = 32  # that tensor cores take of a convolution's images, however few there are


@dataclass(frozen=True)
class LibraryCall(Statement):
    """The statement that calls ATen, with what the cost model needs to know of it."""

    stage: LibraryProduct | LibraryAttention
    launches: int = 1
    copied_bytes: int = 0  # read and written in moving its result into place


def describe_product(
    result: Value, kernel: Kernel, storage: dict[Value, BufferMap], target: GpuTarget, tile: int
) -> None:
    """Adds the call for a contraction, after a phase for each input that must be copied first."""
    op, places = result.op, Places(kernel, storage, tile)
    gain = target.product_gain(result.dtype)
    if not isinstance(op, Convolution):
        call = _matrix_product((*result.node.inputs, result), places, target)
    elif matrices := _as_matrices(result, op, target):
        call = _matrix_product(matrices, places, target)
    else:
        call = _convolution(result, op, places, target)
        if gain > 1:
            images, _ = op.shapes(*[x.shape for x in result.node.inputs])
            gain *= min(images[1] / CHANNELS_AT_ONCE, 1)
    kernel.multiply_adds += int(op.multiply_adds(result.node) / gain)
    kernel.add_phase([], [call])


@dataclass(frozen=True)
class Places:
    """Finds values as strided arrays that ATen accepts, and copies those that lie otherwise."""

    kernel: Kernel
    storage: dict[Value, BufferMap]
    tile: int

    def stack(self, x: Value) -> Place:
        """Finds a value as [count, rows, columns], with either rows or columns contiguous."""
        is_turned = isinstance(x.op, Transpose) and x.op.order[-1] == x.rank - 2
        x = reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))
        _, rows, columns = x.shape
        if place := self._strided(x):
            _, down, across = place.strides
            if (across == 1 and down >= columns) or (down == 1 and across >= rows):
                return place
        load, variables = self._element(x)
        if not (is_turned if load is None else load.offset.stride(variables[1]) == 1):
            return self.dense(x)
        turned = self.dense(swap_last(x))  # which is how its source lies
        return turned._replace(shape=x.shape, strides=(rows * columns, 1, rows))

    def rows(self, x: Value) -> Place:
        """Finds a value with its last axis contiguous, and each row at a multiple of 16 bytes."""
        if (place := self._strided(x)) and place.strides[-1] == 1 and min(place.strides) > 0:
            starts = place.offset, *[n * x.dtype.itemsize for n in place.strides[:-1]]
            if not any(start % 16 for start in starts):
                return place
        return self.dense(x)

    def images(self, x: Value, channels_last: bool) -> Place:
        """Finds a value with channels first in its shape, and first or last in memory."""
        if not channels_last:
            return self.dense(x)
        place = self.dense(move_axis(x, 1, -1))
        first, *middle, last = place.strides
        return place._replace(shape=x.shape, strides=(first, last, *middle))

    def dense(self, x: Value) -> Place:
        """Finds a value in row-major order."""
        place = self._strided(x)
        if place and place.strides == _row_major(x.shape):
            return place
        copy = Copy()(x)
        self.storage[copy] = BufferMap(self.kernel.shared(x.dtype, x.size))
        describe_tiled_group(
            TiledGroup((copy,), x.size, False), self.kernel, self.storage, self.tile
        )
        return self.dense(copy)

    def _element(self, x: Value) -> tuple[Load | None, list[Variable]]:
        """The load of a general element, if it is no more than that, and the variable of each
        axis."""
        variables = [Variable(f"axis{axis}", size) for axis, size in enumerate(x.shape)]
        element = Reader(self.storage).read(x, tuple(variable.index for variable in variables))
        if isinstance(element, Load) and not element.guards:
            return element, variables
        return None, variables

    def _strided(self, x: Value) -> Place | None:
        """Finds a value where it already lies, if strides can describe that."""
        load, variables = self._element(x)
        if load is None or not load.offset.terms.keys() <= set(variables):
            return None
        strides = tuple(
            load.offset.terms.get(variable, 0) if variable.extent > 1 else usual
            for variable, usual in zip(variables, _row_major(x.shape), strict=True)
        )
        argument, start = locate(load.buffer, self.kernel.arguments)
        start += load.offset.constant * x.dtype.itemsize
        return Place(argument, start, x.dtype.name, x.shape, strides) if min(strides) >= 0 else None


def _row_major(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _matrix_product(matrices: Sequence[Value], places: Places, target: GpuTarget) -> LibraryCall:
    return LibraryCall(LibraryProduct(list(map(places.stack, matrices)), "MatMul", target.tf32))


def _as_matrices(result: Value, op: Convolution, target: GpuTarget) -> Sequence[Value]:
    """The factors and the result of the matrix product that a convolution is, if it has one tap and
    its channels last. That needs no workspace, and no copy. Any other gives nothing."""
    (a, b), window = result.node.inputs, op.window
    is_filters = isinstance(op, ConvWeightGradient)
    is_pointwise = {window.taps, op.groups, *window.stride} == {1}
    channels_last = target.channels_last(a.dtype) if is_filters else op.channels_last
    if not (is_pointwise and channels_last) or any(window.before + window.after):
        return ()

    def rows(x: Value) -> Value:
        return reshape(x, (x.size // x.shape[-1], x.shape[-1]))

    pixels = rows(move_axis(a, 1, -1))
    if is_filters:
        return swap_last(rows(move_axis(b, 1, -1))), pixels, reshape(result, result.shape[:2])
    filters = reshape(b, b.shape[:2])
    return pixels, filters if isinstance(op, ConvDataGradient) else swap_last(filters), rows(result)


def _convolution(result: Value, op: Convolution, places: Places, target: GpuTarget) -> LibraryCall:
    """The call for a convolution or one of its gradients, in parts of the batch if it is large."""
    a, b = result.node.inputs
    if result.dtype.kind != "f" or len(op.window.axes) > 3:
        raise Error(
            f"{result.node.origin.name!r} convolves {a.type}, but a GPU convolves only floats, "
            "along at most three axes"
        )
    mirrored = op.window.mirrored() if isinstance(op, ConvDataGradient) else None
    if mirrored and op.groups == 1 and mirrored.before == mirrored.after:
        # Only a forward convolution can write straight into its place.
        b = move_axis(functools.reduce(reverse, mirrored.axes, b), 0, 1)
        op = Conv(mirrored, channels_last=op.channels_last)
    images, filters = op.shapes(a.shape, b.shape)
    window, margins = _symmetric(op.window)
    if not isinstance(op, ConvDataGradient):
        for axis, (before, after) in zip(window.axes, margins, strict=True):
            a = pad(a, axis, before, after)

    is_filters = isinstance(op, ConvWeightGradient)
    channels_last = target.channels_last(a.dtype) if is_filters else op.channels_last
    inputs = [places.images(x, channels_last) for x in (a, b)]
    logical = move_axis(result, -1, 1) if op.channels_last and not is_filters else result
    output = places.images(logical, channels_last and not is_filters)

    pixels = [size + sum(margin) for size, margin in zip(images[2:], margins, strict=True)]
    each = images[1] * math.prod(pixels) + math.prod(op.features(images, filters)[1:])
    size, batch = result.dtype.itemsize, images[0]
    calls = -(-batch // max(MOST_CONVOLVED_BYTES // (each * size), 1))
    samples = -(-batch // calls)
    # One more of each is for the result.
    working_elements = (1 + PIXEL_WORKSPACE) * samples * each + (1 + FILTER_WORKSPACE) * math.prod(
        filters
    )
    kind: ProductKind = "Conv"
    if is_filters:
        kind = "ConvWeightGradient"
    elif isinstance(op, ConvDataGradient):
        kind = "ConvDataGradient"
    product = LibraryProduct(
        [*inputs, output],
        kind,
        target.tf32,
        window.stride,
        window.before,
        window.dilation,
        op.groups,
        margins if isinstance(op, ConvDataGradient) else (),
        samples,
        math.ceil(working_elements * size),
    )
    if kind == "Conv":
        return LibraryCall(product, calls)
    return LibraryCall(product, 3 * calls, 2 * result.type.nbytes * (calls if is_filters else 1))


def _symmetric(window: Window) -> tuple[Window, Sequence[tuple[int, int]]]:
    """A window with equal padding on both sides, and the padding that is then still to add."""
    common = tuple(map(min, window.before, window.after))
    pairs = zip(window.before, window.after, common, strict=True)
    margins = [(before - both, after - both) for before, after, both in pairs]
    return replace(window, before=common, after=common), margins
