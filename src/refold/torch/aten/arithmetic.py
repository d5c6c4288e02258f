"""Functions of each element."""

from collections.abc import Callable
from typing import Any

from refold.ir import elementwise as ew
from refold.ir import special
from refold.ir.dtypes import BOOL
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.views import broadcast
from refold.ops import activations, arithmetic, predicates
from refold.ops.arithmetic import Binary, Unary
from refold.torch.aten.table import Call, Scalar, lowers
from refold.torch.faults import Fault


def _on_floats(rounding: Unary) -> Unary:
    return lambda x: rounding(x) if x.dtype.kind == "f" else x


def _shifted_right(x: Value, count: Value) -> Value:
    """A count that is negative, or reaches the width of the type, shifts every bit out."""
    bits = 8 * x.dtype.itemsize
    nothing_left = x >> (bits - 1) if x.dtype.kind == "i" else 0
    return select((count >= 0) & (count < bits), x >> count, nothing_left)


def _require_divisor(call: Call, divisor: Value) -> None:
    """CUDA's kernels raise nothing."""
    if divisor.dtype.kind != "f" and call.capture.device.type == "cpu":
        call.capture.fail_if(
            ew.equal(divisor, 0), Fault("ZeroDivisionError: an integer is divided by 0")
        )


_UNARY: dict[str, Unary] = {
    **{name: getattr(ew, name) for name in ("exp", "expm1", "sqrt", "sin", "cos", "tanh", "erf")},
    **{name: getattr(ew, name) for name in ("log", "log2", "log10", "log1p", "sign")},
    **{name: getattr(special, name) for name in ("tan", "asin", "acos", "atan", "lgamma")},
    **{name: getattr(special, name) for name in ("sinh", "cosh", "asinh", "acosh", "atanh")},
    **{name: getattr(activations, name) for name in ("relu", "sigmoid", "silu", "mish")},
    **{name: _on_floats(getattr(ew, name)) for name in ("floor", "ceil", "trunc")},
    "round.default": _on_floats(ew.rint),
    "abs": ew.absolute,
    "neg": ew.negative,
    "sgn": ew.sign,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ew.sqrt(x),
    "erfinv": special.InverseErf(),
    "exp2": lambda x: ew.power(2, x),
    "log_sigmoid": activations.log_sigmoid,
    "bitwise_not": lambda x: x ^ (True if x.dtype == BOOL else -1),
    "logical_not": lambda x: x ^ True,
    "clone": lambda x: x,
    "_to_copy": lambda x: x,
}
_TESTS: dict[str, Unary] = {
    "isnan": predicates.is_nan,
    "isinf": predicates.is_infinite,
    "isfinite": predicates.is_finite,
}
_BINARY: dict[str, Binary] = {
    "mul": lambda a, b: a & b if a.dtype == BOOL else a * b,
    "floor_divide": arithmetic.floor_divide,
    "remainder": lambda a, b: select(
        ew.equal(b, 0), _BINARY["fmod"](a, b), arithmetic.modulo(a, b)
    ),
    "fmod": lambda a, b: arithmetic.remainder(a, b)[0],
    "pow": arithmetic.power,
    "maximum": ew.maximum,
    "minimum": ew.minimum,
    "fmax": lambda a, b: select((a >= b) | ew.not_equal(b, b), a, b),
    "fmin": lambda a, b: select((a <= b) | ew.not_equal(b, b), a, b),
    "atan2": arithmetic.angle,
    "hypot": ew.hypot,
    "bitwise_right_shift": _shifted_right,
    **{f"{kind}_and": ew.bit_and for kind in ("bitwise", "logical")},
    **{f"{kind}_or": ew.bit_or for kind in ("bitwise", "logical")},
    **{f"{kind}_xor": ew.bit_xor for kind in ("bitwise", "logical")},
}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": ew.equal,
    "ne": ew.not_equal,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
}

_DIVISIONS = {"floor_divide", "remainder", "fmod"}
# Differentiating these would part from PyTorch at a tie, a pole or an infinity.
_ONLY_FORWARDS = {"pow", "maximum", "minimum", "atan2", "exp2", "rsqrt", "reciprocal", *_DIVISIONS}
_ONLY_FORWARDS |= {"acosh", "relu", "mish"}


def _declare(name: str) -> None:
    def unary(call: Call, x: Value) -> Value:
        return _TESTS[name](x) if name in _TESTS else _UNARY[name](call.typed(x))

    def binary(call: Call, a: Scalar, b: Scalar) -> Value:
        x, y = call.typed(a), call.typed(b)
        if name in _DIVISIONS:
            _require_divisor(call, y)
        return _BINARY[name](x, y)

    def compare(call: Call, a: Value, b: Scalar) -> Any:
        return _COMPARISONS[name](*call.promoted(a, b))

    lowering = binary if name in _BINARY else compare if name in _COMPARISONS else unary
    lowers(name, only_forwards=name in _ONLY_FORWARDS)(lowering)


for _name in (*_UNARY, *_TESTS, *_BINARY, *_COMPARISONS):
    _declare(_name)


@lowers("add")
def add(call: Call, a: Scalar, b: Scalar, factor: float = 1, *, alpha: float = 1) -> Value:
    x, y = call.typed(a), call.typed(b)
    return x | (y & bool(factor * alpha)) if call.dtype == BOOL else x + _times(y, factor * alpha)


@lowers("sub")
def subtract(call: Call, a: Scalar, b: Scalar, factor: float = 1, *, alpha: float = 1) -> Value:
    return call.typed(a) - _times(call.typed(b), factor * alpha)


@lowers("rsub")
def subtract_from(
    call: Call, a: Scalar, b: Scalar, factor: float = 1, *, alpha: float = 1
) -> Value:
    return subtract(call, b, a, factor, alpha=alpha)


def _times(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


@lowers("div")
@lowers("div.Tensor_mode", "div.Scalar_mode", only_forwards=True)
def divide(call: Call, a: Scalar, b: Scalar, *, rounding_mode: str | None = None) -> Value:
    x, y = call.typed(a), call.typed(b)
    _require_divisor(call, y)
    if rounding_mode == "floor":
        return _BINARY["floor_divide"](x, y)
    return _UNARY["trunc"](x / y) if rounding_mode else x / y


@lowers("pow.Tensor_Scalar", only_forwards=True)
def power(call: Call, x: Value, exponent: float) -> Value:
    """PyTorch takes a square root where it can, which differs from a power at minus infinity."""
    if abs(exponent) == 0.5:
        return _UNARY["sqrt" if exponent > 0 else "rsqrt"](call.typed(x))
    return arithmetic.power(call.typed(x), call.typed(exponent))


@lowers("hardshrink_backward", "softshrink_backward")
def shrinking_gradient(call: Call, gradient: Value, x: Value, margin: float) -> Value:
    return select(ew.absolute(x) <= margin, 0, gradient)


@lowers("where.self")
def where(call: Call, condition: Value, a: Scalar, b: Scalar) -> Value:
    return select(cast(condition, BOOL), call.typed(a), call.typed(b))


@lowers("masked_fill")
def masked_fill(call: Call, x: Value, mask: Value, filler: Scalar) -> Value:
    return where(call, mask, filler, x)


@lowers("clamp", "clamp_min", only_forwards=True)
def clamp(call: Call, x: Value, low: Scalar | None, high: Scalar | None = None) -> Value:
    x = call.typed(x) if low is None else ew.maximum(call.typed(x), call.typed(low))
    return x if high is None else ew.minimum(x, call.typed(high))


lowers("hardtanh", only_forwards=True)(lambda call, x, low, high: clamp(call, x, low, high))
lowers("clamp_max", only_forwards=True)(lambda call, x, high: clamp(call, x, None, high))
lowers("copy")(lambda call, _, x, non_blocking: broadcast(call.typed(x), call.shape))
lowers("leaky_relu")(lambda call, x, slope: activations.leaky_relu(x, slope))
lowers("_prelu_kernel", only_forwards=True)(
    lambda call, x, slopes: activations.leaky_relu(x, slopes)
)
lowers("hardsigmoid", only_forwards=True)(lambda call, x: activations.hard_sigmoid(x, 1 / 6, 0.5))
lowers("hardswish", only_forwards=True)(lambda call, x: x * activations.hard_sigmoid(x, 1 / 6, 0.5))


@lowers("gelu")
def gelu(call: Call, x: Value, *, approximate: str = "none") -> Value:
    return activations.gelu_by_tanh(x) if approximate == "tanh" else activations.gelu(x)


@lowers("elu", only_forwards=True)
def elu(call: Call, x: Value, slope: float, scale: float, input_scale: float) -> Any:
    return _times(activations.elu(x, slope), scale) if input_scale == 1 else NotImplemented


@lowers("softplus", only_forwards=True)
def softplus(call: Call, x: Value, beta: float, threshold: float) -> Value:
    return _times(activations.softplus(_times(x, beta), threshold), 1 / beta)
