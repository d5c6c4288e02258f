"""Functions of each element."""

import math
from collections.abc import Callable
from typing import Any

from refold.ir import elementwise as ew
from refold.ir import special
from refold.ir.composites import stop_gradient
from refold.ir.dtypes import BOOL
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.views import broadcast
from refold.ops import activations, arithmetic, predicates
from refold.ops.arithmetic import Binary, Unary
from refold.torch.aten.table import Call, Scalar, lowers


def _on_floats(rounding: Unary) -> Unary:
    return lambda x: rounding(x) if x.dtype.kind == "f" else x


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
    "exp2": lambda x: ew.exp(x * math.log(2)),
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
    "floor_divide": lambda a, b: stop_gradient(arithmetic.floor_divide(a, b)),
    "remainder": arithmetic.modulo,
    "fmod": lambda a, b: arithmetic.remainder(a, b)[0],
    "pow": arithmetic.power,
    "maximum": lambda a, b: arithmetic.sharing_ties(ew.maximum, a, b),
    "minimum": lambda a, b: arithmetic.sharing_ties(ew.minimum, a, b),
    "fmax": lambda a, b: select((a >= b) | ew.not_equal(b, b), a, b),
    "fmin": lambda a, b: select((a <= b) | ew.not_equal(b, b), a, b),
    "atan2": arithmetic.angle,
    "hypot": ew.hypot,
    "bitwise_right_shift": ew.shift_right,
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


def _declare(name: str) -> None:
    def unary(call: Call, x: Value) -> Value:
        return _TESTS[name](x) if name in _TESTS else _UNARY[name](call.typed(x))

    def binary(call: Call, a: Scalar, b: Scalar) -> Value:
        return _BINARY[name](call.typed(a), call.typed(b))

    def compare(call: Call, a: Value, b: Scalar) -> Any:
        holds = _COMPARISONS[name]
        # Models skip a layer if `rand() < rate`, which at a rate of 0 is no choice at all.
        is_draw = a in call.capture.fractions and name not in ("eq", "ne")
        if is_draw and not isinstance(b, Value) and not 0 < b < 1:
            return broadcast(call.typed(holds(0.5, b)), a.shape)
        return holds(*call.promoted(a, b))

    lowers(name)(binary if name in _BINARY else compare if name in _COMPARISONS else unary)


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
def divide(call: Call, a: Scalar, b: Scalar, *, rounding_mode: str | None = None) -> Value:
    x, y = call.typed(a), call.typed(b)
    if rounding_mode == "floor":
        return _BINARY["floor_divide"](x, y)
    return _UNARY["trunc"](x / y) if rounding_mode else x / y


@lowers("where.self")
def where(call: Call, condition: Value, a: Scalar, b: Scalar) -> Value:
    return select(cast(condition, BOOL), call.typed(a), call.typed(b))


@lowers("masked_fill")
def masked_fill(call: Call, x: Value, mask: Value, filler: Scalar) -> Value:
    return where(call, mask, filler, x)


@lowers("clamp", "clamp_min")
def clamp(call: Call, x: Value, low: Scalar | None, high: Scalar | None = None) -> Value:
    x = call.typed(x) if low is None else ew.maximum(call.typed(x), call.typed(low))
    return x if high is None else ew.minimum(x, call.typed(high))


@lowers("hardtanh")
def hard_tanh(call: Call, x: Value, low: float, high: float) -> Value:
    """Unlike `clamp`, it has no gradient at its bounds."""
    return select(x <= low, low, select(x >= high, high, x))


lowers("clamp_max")(lambda call, x, high: clamp(call, x, None, high))
lowers("copy")(lambda call, _, x, non_blocking: broadcast(call.typed(x), call.shape))
lowers("leaky_relu")(lambda call, x, slope: activations.leaky_relu(x, slope))
lowers("_prelu_kernel")(lambda call, x, slopes: activations.leaky_relu(x, slopes))
lowers("hardsigmoid")(lambda call, x: activations.hard_sigmoid(x, 1 / 6, 0.5))
lowers("hardswish")(lambda call, x: x * activations.hard_sigmoid(x, 1 / 6, 0.5))


@lowers("gelu")
def gelu(call: Call, x: Value, *, approximate: str = "none") -> Value:
    return activations.gelu_by_tanh(x) if approximate == "tanh" else activations.gelu(x)


@lowers("elu")
def elu(call: Call, x: Value, slope: float, scale: float, input_scale: float) -> Any:
    return _times(activations.elu(x, slope), scale) if input_scale == 1 else NotImplemented


@lowers("softplus")
def softplus(call: Call, x: Value, beta: float, threshold: float) -> Value:
    return _times(activations.softplus(_times(x, beta), threshold), 1 / beta)
