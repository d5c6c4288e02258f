"""Primitives that compute each element from the same element of their inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refold.ir.dtypes import BFLOAT16, BOOL, FLOAT32, Array, DType, converted, dtype_of, saturated
from refold.ir.graph import (
    OPERATORS,
    AxisMap,
    Gradients,
    Kind,
    Node,
    Operand,
    Primitive,
    Value,
    alike,
)
from refold.ir.types import Axes, TensorType, TypeMismatch, require
from refold.ir.views import Broadcast, Fill, broadcast, full

FLOATS, NUMBERS, BITS, ANY = "f", "fiu", "iub", "fiub"  # NumPy's letters for kinds of element


@dataclass(frozen=True)
class Pointwise(Primitive):
    """What all primitives of this family share. Their inputs have one shape."""

    kind = Kind.ELEMENTWISE

    def simplified(self, *inputs: Value) -> Value | None:
        shape = inputs[0].shape
        if all(isinstance(x.op, Fill) for x in inputs):
            with np.errstate(all="ignore"):
                value = self.reference(*[np.asarray(_constant(x)) for x in inputs])
            return full(shape, value, dtype_of(value))
        if not all(isinstance(x.op, Broadcast | Fill) for x in inputs):
            return None
        # Compute before repeating.
        sources = [x.node.inputs[0] if x.node.inputs else None for x in inputs]
        small = np.broadcast_shapes(*[x.shape for x in sources if x is not None])
        if small == shape:
            return None
        shrunk = [
            full(small, _constant(x), x.dtype) if source is None else broadcast(source, small)
            for x, source in zip(inputs, sources, strict=True)
        ]
        return broadcast(self(*shrunk), shape)

    def permuted(self, order: Axes) -> Primitive | None:
        return self

    def operations(self, node: Node) -> float:
        return node.outputs[0].size

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return alike(node, range(node.outputs[0].rank))

    def independent_rows(self, node: Node, position: int) -> int:
        return node.outputs[0].size


def _constant(x: Value) -> Any:
    return x.op.value if isinstance(x.op, Fill) else None


@dataclass(frozen=True, repr=False)
class Elementwise(Pointwise):
    """A function that every backend knows by name. Calling it broadcasts, and accepts numbers."""

    function: str
    numpy: Callable[..., Any] = field(compare=False)
    rule: Callable[..., Gradients] | None = field(default=None, compare=False)
    arity: int = 1
    kinds: str = FLOATS
    cost: int = 1  # operations for each element
    compares: bool = False
    neutral: float | None = None  # a second operand that changes nothing, not even a zero's sign

    def __post_init__(self) -> None:
        OPERATORS[self.function] = self

    @property
    def name(self) -> str:
        return self.function

    def __repr__(self) -> str:
        return self.function

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.function,)

    def infer(self, *types: TensorType) -> TensorType:
        last = types[-1]
        if self.function == "select":
            require(types[0] == TensorType(last.shape, BOOL), "the condition must be bool")
        require(len(types) == self.arity, f"takes {self.arity} inputs")
        require(len(types) == 1 or types[-2] == last, "the inputs must have one shape and type")
        require(last.dtype.kind in self.kinds, "is not defined on this type")
        return TensorType(last.shape, BOOL) if self.compares else last

    def reference(self, *arrays: Array) -> Array:
        wide = [x.astype(FLOAT32) if x.dtype == BFLOAT16 else x for x in arrays]
        return np.asarray(self.numpy(*wide), BOOL if self.compares else arrays[-1].dtype)

    def gradient(self, *values: Value) -> Gradients:
        return self.rule(*values) if self.rule else super().gradient(*values)

    def simplified(self, *inputs: Value) -> Value | None:
        if self._is_neutral(inputs[-1]):
            return inputs[0]
        if self.function in ("add", "multiply") and self._is_neutral(inputs[0]):
            return inputs[1]
        return super().simplified(*inputs)

    def _is_neutral(self, x: Value) -> bool:
        if self.neutral is None or not isinstance(x.op, Fill):
            return False
        return x.op.bits == np.array(self.neutral, x.dtype).tobytes()

    def operations(self, node: Node) -> float:
        return self.cost * node.outputs[0].size

    def __call__(self, *operands: Operand) -> Value:
        """Applies the function with broadcasting.

        A number takes the type of the last value given.
        """
        values = [x for x in operands if isinstance(x, Value)]
        shape, dtype = values[0].shape, values[-1].dtype
        if any(x.shape != shape for x in values):
            try:
                shape = np.broadcast_shapes(*[x.shape for x in values])
            except ValueError:
                shapes = " and ".join(str(x.shape) for x in values)
                raise TypeMismatch(f"shapes {shapes} cannot be broadcast together") from None
        inputs = [
            broadcast(x, shape) if isinstance(x, Value) else full(shape, x, dtype) for x in operands
        ]
        return self.apply(*inputs)[0]


def _named(function: str) -> Callable[..., Value]:
    return OPERATORS[function]


@dataclass(frozen=True)
class Cast(Pointwise):
    """Integers wrap. A float drops its fraction to become an int32, or an int64 if the type has
    larger values, and wraps from there. One that does not fit, or NaN, becomes their lowest."""

    to: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, self.to)

    def reference(self, x: Array) -> Array:
        return converted(x, self.to)

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        truncates = x.dtype.kind == "f" and self.to.kind != "f"
        return [None if truncates else cast(dy, x.dtype)]


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Cast(dtype)(x)


OPERATORS["cast"] = cast


@dataclass(frozen=True)
class Reinterpret(Pointwise):
    """The same bits, as another type of the same size."""

    to: DType

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.itemsize == self.to.itemsize, f"has another size than {self.to}")
        return TensorType(x.shape, self.to)

    def reference(self, x: Array) -> Array:
        return x.view(self.to)


@dataclass(frozen=True)
class Copy(Pointwise):
    """Stores its input in a buffer of its own."""

    kind = Kind.LOOP_NEST

    def infer(self, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Array:
        return x

    def gradient(self, dy: Value, y: Value, x: Value) -> Gradients:
        return [dy]

    def simplified(self, *inputs: Value) -> None:
        return None

    def permuted(self, order: Axes) -> None:
        return None  # the order in which it is stored is its purpose


def _divide(a: Array, b: Array) -> Any:
    """Integers round towards zero, and give 0 when divided by 0."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _exp(x: Array) -> Any:
    """Computes in float64, since NumPy's float32 `exp` is a bit off even for 1."""
    return np.exp(x, dtype=np.float64)


def _log10(x: Array) -> Any:
    """Computes in float64, since NumPy's float32 `log10` misses powers of ten on some
    processors."""
    return np.log10(x, dtype="float64")


def _extreme(numpy: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Makes NumPy's maximum or minimum give the second of two zeros, on every processor."""

    def extreme(a: Array, b: Array) -> Array:
        y = np.asarray(numpy(a, b))
        np.copyto(y, b, where=a == b)
        return y

    return extreme


def _binary(
    name: str, numpy: Callable[..., Any], rule: Callable[..., Gradients] | None = None, **rest: Any
) -> Elementwise:
    return Elementwise(name, numpy, rule, arity=2, **{"kinds": NUMBERS, **rest})


def _either(first: Value, dy: Value) -> Gradients:
    """The gradients of two operands, of which the first was chosen where `first` holds."""
    return [select(first, dy, 0), select(first, 0, dy)]


negative = Elementwise("negative", np.negative, lambda dy, y, x: [-dy], kinds=NUMBERS)
absolute = Elementwise("absolute", np.abs, lambda dy, y, x: [dy * sign(x)], kinds=NUMBERS)
floor = Elementwise("floor", np.floor)
ceil = Elementwise("ceil", np.ceil)
trunc = Elementwise("trunc", np.trunc)
rint = Elementwise("rint", np.rint)
sqrt = Elementwise("sqrt", np.sqrt, lambda dy, y, x: [dy * 0.5 / y], cost=8)
exp = Elementwise("exp", _exp, lambda dy, y, x: [dy * y], cost=16)
log = Elementwise("log", np.log, lambda dy, y, x: [dy / x], cost=30)
log2 = Elementwise("log2", np.log2, lambda dy, y, x: [dy / (x * math.log(2))], cost=30)
log10 = Elementwise("log10", _log10, lambda dy, y, x: [dy / (x * math.log(10))], cost=30)
tanh = Elementwise("tanh", np.tanh, lambda dy, y, x: [dy * (1 - y * y)], cost=24)
erf = Elementwise(
    "erf",
    np.vectorize(math.erf, otypes=[float]),
    lambda dy, y, x: [dy * (2 / math.sqrt(math.pi)) * exp(-x * x)],
    cost=36,
)
expm1 = Elementwise("expm1", np.expm1, lambda dy, y, x: [dy * (y + 1)], cost=20)
log1p = Elementwise("log1p", np.log1p, lambda dy, y, x: [dy / (x + 1)], cost=40)
sin = Elementwise("sin", np.sin, lambda dy, y, x: [dy * cos(x)], cost=60)
cos: Elementwise = Elementwise("cos", np.cos, lambda dy, y, x: [-dy * sin(x)], cost=60)

add = _binary("add", np.add, lambda dy, y, a, b: [dy, dy], neutral=-0.0)
subtract = _binary("subtract", np.subtract, lambda dy, y, a, b: [dy, -dy], neutral=0)
multiply = _binary("multiply", np.multiply, lambda dy, y, a, b: [dy * b, dy * a], neutral=1)
divide = _binary("divide", _divide, lambda dy, y, a, b: [dy / b, -(dy / b) * y], cost=6, neutral=1)
power: Elementwise = _binary(
    "power",
    np.float_power,  # `np.power` may take a square root, which differs at -0 and -inf
    lambda dy, y, a, b: [dy * b * power(a, b - 1), dy * y * log(a)],
    kinds=FLOATS,
    cost=110,
    neutral=1,
)
fmod = _binary(
    "fmod", np.fmod, lambda dy, y, a, b: [dy, -dy * rint((a - y) / b)], kinds=FLOATS, cost=300
)
hypot = _binary(
    "hypot", np.hypot, lambda dy, y, a, b: [dy * (a / y), dy * (b / y)], kinds=FLOATS, cost=40
)
maximum = _binary(
    "maximum", _extreme(np.maximum), lambda dy, y, a, b: _either(a >= b, dy), kinds=ANY
)
minimum = _binary(
    "minimum", _extreme(np.minimum), lambda dy, y, a, b: _either(a <= b, dy), kinds=ANY
)

equal = _binary("equal", np.equal, kinds=ANY, compares=True)
not_equal = _binary("not_equal", np.not_equal, kinds=ANY, compares=True)
less = _binary("less", np.less, kinds=ANY, compares=True)
less_equal = _binary("less_equal", np.less_equal, kinds=ANY, compares=True)

bit_and = _binary("bit_and", np.bitwise_and, kinds=BITS)
bit_or = _binary("bit_or", np.bitwise_or, kinds=BITS)
bit_xor = _binary("bit_xor", np.bitwise_xor, kinds=BITS)
shift_right = _binary(  # the count wraps at the width of the type
    "shift_right", lambda a, b: a >> (b & (8 * a.itemsize - 1)), kinds="iu"
)

select = Elementwise(
    "select", np.where, lambda dy, y, first, a, b: [None, *_either(first, dy)], arity=3, kinds=ANY
)


def clip(x: Value, low: float, high: float) -> Value:
    return minimum(maximum(x, saturated(low, x.dtype)), saturated(high, x.dtype))


def sign(x: Value) -> Value:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)
