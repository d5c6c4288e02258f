"""Matrix products and convolutions. 16-bit floats accumulate in 32 bits."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from refold.ir.dtypes import FLOAT64, Array, dtype_of
from refold.ir.graph import AxisMap, Gradients, Kind, Node, Primitive, Value, alike
from refold.ir.types import Shape, TensorType, require
from refold.ir.views import Transpose, broadcast, full, move_axis
from refold.ir.windows import Col2Im, Unfold, Window

TALL = 64  # rows, from which a convolution has the same bits in strips, whatever their number


@dataclass(frozen=True)
class Contraction(Primitive):
    """Sums products of the elements of two inputs."""

    kind = Kind.CONTRACTION
    rounds: bool = field(default=False, kw_only=True)  # its factors, to 16 bits, if it is faster

    def shape(self, a: Shape, b: Shape) -> Shape:
        """The output's shape, given the inputs'. Raises TypeMismatch."""
        raise NotImplementedError

    def contract(self, a: Array, b: Array) -> Array:
        """Computes the output in NumPy, in the type of the inputs."""
        raise NotImplementedError

    def meets(self, a: Shape, chosen: Array) -> Array:
        """Which elements of the first input meet a chosen element of the second. A weight's
        gradient, whose sums can be masked, implements it."""
        raise NotImplementedError

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.dtype == b.dtype and a.dtype.kind != "b", "the inputs need one numeric type")
        return TensorType(self.shape(a.shape, b.shape), a.dtype)

    def reference(self, a: Array, b: Array) -> Array:
        wide = FLOAT64 if dtype_of(a).kind == "f" else a.dtype
        return self.contract(a.astype(wide), b.astype(wide)).astype(a.dtype)

    def simplified(self, a: Value, b: Value) -> Value | None:
        return None if a.size and b.size else full(self.shape(a.shape, b.shape), 0, a.dtype)


@dataclass(frozen=True)
class MatMul(Contraction):
    """[..., m, k] times [..., k, n], with equal leading axes."""

    def shape(self, a: Shape, b: Shape) -> Shape:
        require(len(a) == len(b) >= 2 and a[:-2] == b[:-2], "the batch axes differ")
        require(a[-1] == b[-2], f"cannot multiply rows of {a[-1]} by columns of {b[-2]}")
        return (*a[:-1], b[-1])

    def contract(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b)

    def meets(self, a: Shape, chosen: Array) -> Array:
        return np.expand_dims(chosen.any(-1), -2)

    def gradient(self, dy: Value, y: Value, a: Value, b: Value) -> Gradients:
        return [_product_like(a, dy, swap_last(b)), _product_like(b, swap_last(a), dy)]

    def multiply_adds(self, node: Node) -> int:
        return node.outputs[0].size * node.inputs[0].shape[-1]

    def axis_maps(self, node: Node) -> list[AxisMap]:
        rows = node.outputs[0].rank - 2
        columns = rows + 1
        within = (rows, None, rows), (None, columns, columns), (columns, rows, None)
        return [*alike(node, range(rows)), *map(AxisMap, within)]


@dataclass(frozen=True)
class LowRankMatMul(MatMul):
    """A product so shallow that its reader computes each element in passing, as the epilogue of a
    larger product does. The rows of its second input should be contiguous."""

    kind = Kind.ELEMENTWISE

    def multiply_adds(self, node: Node) -> int:
        return 0

    def operations(self, node: Node) -> float:
        return 2 * super().multiply_adds(node)

    def independent_rows(self, node: Node, position: int) -> int:
        shape = node.outputs[0].shape
        return math.prod(shape[:-1] if position == 0 else shape[:-2])


def swap_last(x: Value) -> Value:
    return move_axis(x, -1, -2)


def _product_like(like: Value, a: Value, b: Value) -> Value:
    """a @ b, computed in the order in which `like` is stored."""
    if isinstance(like.op, Transpose) and like.op.order[-1] != like.rank - 1:
        return swap_last(MatMul()(swap_last(b), swap_last(a)))
    return MatMul()(a, b)


def matmul(a: Value, b: Value) -> Value:
    """The product of matrices, or of stacks of them, whose leading axes broadcast."""
    sizes = itertools.zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1)
    batch = tuple(second if first == 1 else first for first, second in sizes)[::-1]
    return MatMul()(broadcast(a, batch + a.shape[-2:]), broadcast(b, batch + b.shape[-2:]))


@dataclass(frozen=True)
class Convolution(Contraction):
    """What a convolution and its two gradients share. Each is a sum over the same products:

    images [n, c, *pixels], filters [o, c / groups, *taps], features [n, o, *windows].

    With `channels_last`, an output that is images or features has its channel axis moved to the
    end. Inputs need no such flag, as a transposed view costs nothing to read.
    """

    window: Window
    groups: int = 1
    channels_last: bool = False
    direct: bool = False  # so few windows that no transform of the filters would pay

    @property
    def mixes_pixels(self) -> bool:
        """Whether its kernel may use Winograd's method over the last two axes, in which the bits
        of a result depend on pixels near its window too."""
        window = self.window
        is_dense = {*window.stride, *window.dilation, self.groups} == {1}
        return is_dense and window.size[-2:] == (3, 3) and len(window.size) <= 3

    def shapes(self, a: Shape, b: Shape) -> tuple[Shape, Shape]:
        """The shapes of the images and of the filters, given the shapes of the two inputs."""
        raise NotImplementedError

    def features(self, images: Shape, filters: Shape) -> Shape:
        """The shape of the features that these images and filters give. Raises TypeMismatch."""
        spatial = tuple(range(2, len(images)))
        require(
            len(spatial) > 0 and self.window.axes == spatial,
            f"needs {len(self.window.axes) + 2} axes",
        )
        require(filters[2:] == self.window.size, f"the filters must have taps {self.window.size}")
        require(
            self.groups > 0 and filters[0] % self.groups == 0,
            f"{filters[0]} filters cannot form {self.groups} groups",
        )
        require(
            images[1] == filters[1] * self.groups,
            f"the filters take {filters[1] * self.groups} channels, not {images[1]}",
        )
        return (images[0], filters[0], *self.window.slide(images)[2:])

    def multiply_adds(self, node: Node) -> int:
        images, filters = self.shapes(node.inputs[0].shape, node.inputs[1].shape)
        return math.prod(self.features(images, filters)) * math.prod(filters[1:])

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return [AxisMap((0, 0, None) if isinstance(self, ConvWeightGradient) else (0, None, 0))]

    def _ordered(self, shape: Shape) -> Shape:
        """The output's shape as stored, given its shape with channels first."""
        return (shape[0], *shape[2:], shape[1]) if self.channels_last else shape

    def _stored(self, array: Array) -> Array:
        """The output as stored, given it with channels first."""
        return np.moveaxis(array, 1, -1) if self.channels_last else array

    def _logical(self, dy: Value) -> Value:
        """The output's gradient with channels first, given it as stored."""
        return move_axis(dy, -1, 1) if self.channels_last else dy

    def _grouped(self, array: Array, axis: int) -> Array:
        """Splits the channels at `axis` into groups, and flattens what follows them."""
        head, tail = array.shape[:axis], math.prod(array.shape[axis + 1 :])
        return array.reshape(*head, self.groups, array.shape[axis] // self.groups, tail)

    def _patches(self, images: Array) -> Array:
        return self._grouped(Unfold(self.window).reference(images), 2)

    def _filters(self, filters: Array) -> Array:
        count, channels = filters.shape[:2]
        return filters.reshape(self.groups, count // self.groups, channels, self.window.taps)


@dataclass(frozen=True)
class Conv(Convolution):
    """A convolution: computes features from images and filters."""

    def shapes(self, a: Shape, b: Shape) -> tuple[Shape, Shape]:
        return a, b

    def shape(self, a: Shape, b: Shape) -> Shape:
        return self._ordered(self.features(a, b))

    def contract(self, a: Array, b: Array) -> Array:
        y = np.einsum("tngcp,goct->ngop", self._patches(a), self._filters(b), optimize=True)
        return self._stored(y.reshape(self.features(a.shape, b.shape)))

    def gradient(self, dy: Value, y: Value, images: Value, filters: Value) -> Gradients:
        dy = self._logical(dy)
        return [
            ConvDataGradient(self.window, self.groups, pixels=images.shape[2:])(dy, filters),
            ConvWeightGradient(self.window, self.groups)(images, dy),
        ]


@dataclass(frozen=True)
class ConvDataGradient(Convolution):
    """The data gradient, or transposed convolution: computes images from features and filters."""

    pixels: Shape = ()

    def shapes(self, a: Shape, b: Shape) -> tuple[Shape, Shape]:
        require(len(a) == len(b) > 2, "the inputs need one rank, of 3 or more")
        return (a[0], b[1] * self.groups, *self.pixels), b

    def shape(self, a: Shape, b: Shape) -> Shape:
        images, _ = self.shapes(a, b)
        require(a == self.features(images, b), f"is not what images of {images} give")
        return self._ordered(images)

    def contract(self, a: Array, b: Array) -> Array:
        images, _ = self.shapes(a.shape, b.shape)
        taps = np.einsum("ngop,goct->tngcp", self._grouped(a, 1), self._filters(b), optimize=True)
        taps = taps.reshape(Unfold(self.window).shape(images))
        return self._stored(Col2Im(self.window, images).reference(taps))

    def gradient(self, dy: Value, y: Value, features: Value, filters: Value) -> Gradients:
        dy = self._logical(dy)
        return [
            Conv(self.window, self.groups)(dy, filters),
            ConvWeightGradient(self.window, self.groups)(dy, features),
        ]


@dataclass(frozen=True)
class ConvWeightGradient(Convolution):
    """The weight gradient: computes filters from images and features."""

    def shapes(self, a: Shape, b: Shape) -> tuple[Shape, Shape]:
        require(len(a) == len(b) > 2, "the inputs need one rank, of 3 or more")
        return a, (b[1], a[1] // self.groups, *self.window.size)

    def shape(self, a: Shape, b: Shape) -> Shape:
        _, filters = self.shapes(a, b)
        require(b == self.features(a, filters), "the features are not what the images give")
        return filters

    def contract(self, a: Array, b: Array) -> Array:
        y = np.einsum("tngcp,ngop->goct", self._patches(a), self._grouped(b, 1), optimize=True)
        return np.asarray(y.reshape(self.shape(a.shape, b.shape)))

    def meets(self, a: Shape, chosen: Array) -> Array:
        taps = np.broadcast_to(chosen.any(1, keepdims=True), Unfold(self.window).shape(a))
        return Col2Im(self.window, a).reference(taps.astype(np.float32)) > 0

    def gradient(self, dy: Value, y: Value, images: Value, features: Value) -> Gradients:
        return [
            ConvDataGradient(self.window, self.groups, pixels=images.shape[2:])(features, dy),
            Conv(self.window, self.groups)(images, dy),
        ]
