"""Says how each contraction is a matrix product, by where the product's elements lie.

A convolution's matrix of patches is only such a map; it is never stored.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from refold.ir.contractions import Conv, ConvDataGradient, Convolution, ConvWeightGradient
from refold.ir.graph import Node, Primitive, Value
from refold.ir.grouped import Grouped
from refold.ir.index import ZERO, Access, Guard, Index, unflatten
from refold.ir.masked import MaskedContraction, unmasked

Map = Callable[[Index, Index, Index], Access]  # from (batch, row, column) of a matrix

VECTOR = 8  # channels are counted in multiples of this, so that no vector straddles two taps


class Selection(NamedTuple):
    """The rows of a product that count, or the terms of its sums: those whose element of a mask is
    true. `place` finds that from the batch and the row or term."""

    mask: Value
    place: Callable[[Index, Index], Access]


class Runs(NamedTuple):
    """The rows or terms of each product of a batch, as vectors of their starts and stops."""

    starts: Value
    stops: Value


@dataclass(frozen=True)
class Product:
    """`batch` products of [rows, depth] by [depth, columns]. Where a guard fails, an element of
    a factor is zero, and one of the result is dropped."""

    batch: int
    rows: int
    columns: int
    depth: int
    a: Value
    b: Value
    in_a: Map
    in_b: Map
    in_result: Map
    depth_run: int = 1  # the depth is made of runs of this length, each contiguous in `a`
    row_run: int = 1
    is_swapped: bool = False  # `a` is the node's second input
    live_rows: Selection | Runs | None = None  # the others are not computed
    live_depth: Selection | Runs | None = None


def as_products(node: Node) -> list[Product]:
    """The matrix products of a contraction, which together give each element of its result once."""
    if isinstance(node.op, Grouped):
        return [_in_groups(*node.inputs)]
    found = _unmasked_products(unmasked(node.op), *node.inputs[:2])
    if isinstance(node.op, MaskedContraction):
        return [_under_mask(product, node.op, node.inputs[2]) for product in found]
    return found


def _in_groups(a: Value, b: Value, starts: Value, stops: Value) -> Product:
    """A grouped product as a batch of products, each of which takes a run of the rows or terms."""

    def shared(_: Index, row: Index, column: Index) -> Access:
        return Access((row, column))

    def own(*position: Index) -> Access:
        return Access(position)

    sizes, runs = (starts.size, a.shape[0], b.shape[-1], a.shape[1]), Runs(starts, stops)
    if b.rank == 3:
        return Product(*sizes, a, b, shared, own, shared, live_rows=runs)
    return Product(*sizes, a, b, shared, shared, own, live_depth=runs)


def _under_mask(product: Product, op: MaskedContraction, mask: Value) -> Product:
    def place(batch: Index, at: Index) -> Access:
        if not op.depth:
            found = product.in_result(batch, at, ZERO)
        elif product.is_swapped:
            found = product.in_a(batch, ZERO, at)
        else:
            found = product.in_b(batch, at, ZERO)
        pairs = zip(found.position, mask.shape, strict=True)
        return Access(tuple(index if size > 1 else ZERO for index, size in pairs), found.guards)

    selection = Selection(mask, place)
    return (
        replace(product, live_depth=selection)
        if op.depth
        else replace(product, live_rows=selection)
    )


def _unmasked_products(op: Primitive, a: Value, b: Value) -> list[Product]:
    if isinstance(op, Conv):
        return [_convolve(op, a, b)]
    if isinstance(op, ConvWeightGradient):
        return [_correlate(op, a, b)]
    if isinstance(op, ConvDataGradient):
        per_axis = [_residues(op, i) for i in range(len(op.pixels))]
        return [_convolve_back(op, a, b, classes) for classes in itertools.product(*per_axis)]

    def place(batch: Index, row: Index, column: Index) -> Access:
        return Access((*unflatten(batch, a.shape[:-2]), row, column))

    rows, depth = a.shape[-2:]
    columns = b.shape[-1]
    return [Product(math.prod(a.shape[:-2]), rows, columns, depth, a, b, place, place, place)]


def _stored(
    op: Convolution, sample: Index, channel: Index, pixel: list[Index]
) -> tuple[Index, ...]:
    """The position of an element in a convolution's output, in the order in which that is
    stored."""
    return (sample, *pixel, channel) if op.channels_last else (sample, channel, *pixel)


def _run(op: Convolution, channels: int) -> int:
    """How many elements of a patch are contiguous: with few channels, a full row of the window."""
    return channels * (op.window.size[-1] if channels < VECTOR else 1)


def _convolve(op: Conv, images: Value, filters: Value) -> Product:
    """A convolution as a product of patches by filters."""
    samples, _, *windows = op.features(images.shape, filters.shape)
    outputs, inputs = filters.shape[0] // op.groups, filters.shape[1]

    def patch(group: Index, row: Index, k: Index) -> Access:
        sample, *window = unflatten(row, (samples, *windows))
        tap, channel = unflatten(k, (op.window.taps, inputs))
        return op.window.source((sample, group * inputs + channel, *window), tap, images.shape)

    def weight(group: Index, k: Index, output: Index) -> Access:
        *tap, channel = unflatten(k, (*op.window.size, inputs))
        return Access((group * outputs + output, channel, *tap))

    def feature(group: Index, row: Index, output: Index) -> Access:
        sample, *window = unflatten(row, (samples, *windows))
        return Access(_stored(op, sample, group * outputs + output, window))

    sizes = op.groups, samples * math.prod(windows), outputs, op.window.taps * inputs
    run = _run(op, inputs) if op.window.taps > 1 else 1
    return Product(*sizes, images, filters, patch, weight, feature, depth_run=run)


def _correlate(op: ConvWeightGradient, images: Value, features: Value) -> Product:
    """A weight gradient as a product of features by patches, summed over samples and windows."""
    samples, _, *windows = features.shape
    outputs, inputs = features.shape[1] // op.groups, images.shape[1] // op.groups
    few = inputs < VECTOR
    counted = inputs if few or op.window.taps == 1 else -(-inputs // VECTOR) * VECTOR

    def patch(group: Index, k: Index, column: Index) -> Access:
        sample, *window = unflatten(k, (samples, *windows))
        tap, channel = unflatten(column, (op.window.taps, counted))
        found = op.window.source((sample, group * inputs + channel, *window), tap, images.shape)
        return Access(found.position, (*found.guards, Guard(channel, inputs)))

    def feature(group: Index, output: Index, k: Index) -> Access:
        sample, *window = unflatten(k, (samples, *windows))
        return Access((sample, group * outputs + output, *window))

    def weight(group: Index, output: Index, column: Index) -> Access:
        *tap, channel = unflatten(column, (*op.window.size, counted))
        return Access((group * outputs + output, channel, *tap), (Guard(channel, inputs),))

    weights, depth = op.window.taps * counted, samples * math.prod(windows)
    if few:  # a strip of rows can be as high as a run is long, but a panel has a fixed width
        in_a, in_b, in_result = map(_transposed, (patch, feature, weight))
        sizes, run = (op.groups, weights, outputs, depth), _run(op, inputs)
        return Product(*sizes, images, features, in_a, in_b, in_result, row_run=run)
    sizes = op.groups, outputs, weights, depth
    return Product(*sizes, features, images, feature, patch, weight, is_swapped=True)


def _transposed(place: Map) -> Map:
    return lambda batch, row, column: place(batch, column, row)


class _Residues(NamedTuple):
    """On one axis, the pixels that equally many taps reach: those whose padded index is
    `q * stride + r`, for r in `residues` and q in `quotients`."""

    residues: range
    quotients: range
    taps: range  # those that reach the first residue; each further residue adds one


def _residues(op: ConvDataGradient, i: int) -> list[_Residues]:
    """Divides the pixels on the window's axis `i` into classes that the same taps reach."""
    window = op.window
    size, stride = window.size[i], window.stride[i]
    dilation, before = window.dilation[i], window.before[i]
    edges = {0, size % stride, stride} if dilation == 1 else set(range(stride + 1))
    classes = []
    for first, stop in itertools.pairwise(sorted(edges)):
        first_tap = next((t for t in range(size) if (first - t * dilation) % stride == 0), size)
        taps = range(first_tap, size, stride // math.gcd(stride, dilation))
        quotients = range(
            -((stop - 1 - before) // stride), (op.pixels[i] - 1 + before - first) // stride + 1
        )
        if quotients:
            classes.append(_Residues(range(first, stop), quotients, taps))
    return classes


def _convolve_back(
    op: ConvDataGradient, features: Value, filters: Value, classes: tuple[_Residues, ...]
) -> Product:
    """The data gradient for one class of pixels, so that no tap is multiplied only to be
    dropped."""
    window = op.window
    outputs, inputs = filters.shape[0] // op.groups, filters.shape[1]
    batch_shape = (op.groups, *[len(c.residues) for c in classes])
    row_shape = (features.shape[0], *[len(c.quotients) for c in classes])
    depth_shape = (*[len(c.taps) for c in classes], outputs)

    def feature(batch: Index, row: Index, k: Index) -> Access:
        sample, *quotients = unflatten(row, row_shape)
        *taps_taken, output = unflatten(k, depth_shape)
        at = []
        for c, q, tap, stride, dilation in zip(
            classes, quotients, taps_taken, window.stride, window.dilation, strict=True
        ):
            first = c.quotients.start + (c.residues.start - c.taps.start * dilation) // stride
            at.append(q + first - tap * (c.taps.step * dilation // stride))
        channel = unflatten(batch, batch_shape)[0] * outputs + output
        return Access((sample, channel, *at), tuple(map(Guard, at, features.shape[2:])))

    def weight(batch: Index, k: Index, channel: Index) -> Access:
        group, *residues = unflatten(batch, batch_shape)
        *taps_taken, output = unflatten(k, depth_shape)
        taps = [
            t * c.taps.step + c.taps.start + r
            for c, t, r in zip(classes, taps_taken, residues, strict=True)
        ]
        return Access((group * outputs + output, channel, *taps))

    def pixel(batch: Index, row: Index, channel: Index) -> Access:
        group, *residues = unflatten(batch, batch_shape)
        sample, *quotients = unflatten(row, row_shape)
        at = [
            (q + c.quotients.start) * stride + r + c.residues.start - before
            for c, q, r, stride, before in zip(
                classes, quotients, residues, window.stride, window.before, strict=True
            )
        ]
        return Access(
            _stored(op, sample, group * inputs + channel, at), tuple(map(Guard, at, op.pixels))
        )

    sizes = math.prod(batch_shape), math.prod(row_shape), inputs, math.prod(depth_shape)
    run = outputs if sizes[-1] > outputs else 1
    return Product(*sizes, features, filters, feature, weight, pixel, depth_run=run)
