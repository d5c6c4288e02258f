"""Functions of each element: unary, and binary in same-shape, broadcast and scalar forms."""

import functools
import math

from refold.ir import elementwise as ew
from refold.ir import special
from refold.ir.checks import checked
from refold.ir.composites import Relu, Sigmoid, StraightThroughCast, stop_gradient
from refold.ir.dtypes import FLOAT64, DType, saturated
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.losses import Surrogate
from refold.ir.types import Count, require
from refold.ir.views import Fill, full_like, reshape
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import numbered_outputs, operator
from refold.mx.ops.relations import (
    Slots,
    chosen_dtype,
    derived_dtype,
    same_shape,
    tie_dtypes,
    tie_shapes,
)
from refold.ops import losses
from refold.ops.activations import softsign
from refold.ops.arithmetic import (
    Binary,
    Unary,
    WithNumber,
    compared_with_number,
    modulo,
    power,
    round_away,
    round_half_down,
    with_number,
)


def _unary(function: Unary, *names: str) -> None:
    operator(*names, shapes=same_shape)(lambda data: function(data))


def _rounding(rounding: Unary) -> Unary:
    return lambda x: rounding(x) if x.dtype.kind == "f" else x


def _real(function: Unary) -> Unary:
    """Wraps a function of real numbers. On integers, the result loses its fraction."""
    return lambda x: (
        function(x) if x.dtype.kind == "f" else cast(function(cast(x, FLOAT64)), x.dtype)
    )


_unary(lambda x: x, "_copy", "identity")
_unary(stop_gradient, "BlockGrad", "stop_gradient")
_unary(ew.negative, "negative")
_unary(ew.absolute, "abs")
_unary(ew.sign, "sign")
_unary(lambda x: x * x, "square")
_unary(lambda x: 1 / x, "reciprocal")
_unary(Relu(), "relu")
_unary(_real(Sigmoid()), "sigmoid")
_unary(softsign, "softsign")
_unary(lambda x: cast(ew.equal(x, 0), x.dtype), "logical_not")
_unary(lambda x: full_like(x, 0), "zeros_like")
_unary(lambda x: full_like(x, 1), "ones_like")
_unary(lambda x: Surrogate()(round_away(x), x), "_contrib_round_ste")
_unary(lambda x: Surrogate()(ew.sign(x), x), "_contrib_sign_ste")

ROUNDINGS: dict[str, Unary] = {
    "ceil": _rounding(ew.ceil),
    "fix": _rounding(ew.trunc),
    "floor": _rounding(ew.floor),
    "rint": _rounding(round_half_down),
    "round": _rounding(round_away),
    "trunc": _rounding(ew.trunc),
}
REAL_FUNCTIONS: dict[str, Unary] = {
    "arccos": special.acos,
    "arccosh": special.acosh,
    "arcsin": special.asin,
    "arcsinh": special.asinh,
    "arctan": special.atan,
    "arctanh": special.atanh,
    "cbrt": special.CubeRoot(),
    "cos": ew.cos,
    "cosh": special.cosh,
    "degrees": lambda x: x * (180 / math.pi),
    "exp": ew.exp,
    "expm1": ew.expm1,
    "log": ew.log,
    "log10": ew.log10,
    "log1p": ew.log1p,
    "log2": ew.log2,
    "radians": lambda x: x * (math.pi / 180),
    "sin": ew.sin,
    "sinh": special.sinh,
    "sqrt": ew.sqrt,
    "tan": special.tan,
    "tanh": ew.tanh,
}
_BEYOND_NUMPY: dict[str, Unary] = {
    "digamma": special.digamma,
    "erf": ew.erf,
    "erfinv": special.InverseErf(),
    "gamma": special.tgamma,
    "gammaln": special.lgamma,
    "rcbrt": lambda x: 1 / special.CubeRoot()(x),
    "rsqrt": lambda x: 1 / ew.sqrt(x),
}
for _name, _function in ROUNDINGS.items():
    _unary(_function, _name)
for _name, _function in (REAL_FUNCTIONS | _BEYOND_NUMPY).items():
    _unary(_real(_function), _name)


def hypot(a: Value, b: Value) -> Value:
    return _real(lambda x: ew.hypot(x, cast(b, x.dtype)))(a)


def _divide(a: Value, b: Value) -> Value:
    """Raises an error for an integer division by zero, which kills MXNet's process."""
    is_safe = b.dtype.kind == "f" or (isinstance(b.op, Fill) and b.op.value != 0)
    return a / (b if is_safe else checked(b, ew.not_equal(b, 0), "integer division by zero"))


def _elementwise(function: Binary, *names: str) -> None:
    @operator(*names, shapes=same_shape)
    def lower(lhs: Value, rhs: Value) -> Value:
        return function(lhs, rhs)


def _broadcasting(function: Binary, *names: str) -> None:
    operator(*names, probed=True)(lambda lhs, rhs: function(lhs, rhs))


def _beside_scalar(dtype: DType, is_int: bool) -> DType:
    """Returns the type of an array combined with a number. Integers become float64 beside a number
    that is declared not to be one."""
    return dtype if is_int or dtype.kind == "f" else FLOAT64


def _scalar_dtypes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    if settings.is_int:
        tie_dtypes(*inputs, *outputs)
    elif inputs[0].dtype is not None:
        outputs[0].learn_dtype(_beside_scalar(inputs[0].dtype, settings.is_int))


def _with_scalar(function: WithNumber, *names: str) -> None:
    @operator(*names, shapes=same_shape, dtypes=_scalar_dtypes)
    def lower(data: Value, *, scalar: float = 1, is_int: bool = True) -> Value:
        return function(cast(data, _beside_scalar(data.dtype, is_int)), scalar)


def _binary(
    function: Binary,
    name: str,
    old_name: str,
    reflected: bool = False,
    scalar: WithNumber | None = None,
) -> None:
    """Declares the three forms of a function whose names follow the usual pattern."""
    _elementwise(function, f"_{name}", f"_{old_name}")
    _broadcasting(function, f"broadcast_{name}")
    _scalar_forms(function, name, old_name.replace("_", ""), reflected, scalar)


def _scalar_forms(
    function: Binary,
    name: str,
    old_name: str,
    reflected: bool = False,
    scalar: WithNumber | None = None,
) -> None:
    _with_scalar(scalar or with_number(function), f"_{name}_scalar", f"_{old_name}Scalar")
    if reflected:
        mirrored = with_number(lambda x, y: function(y, x))
        _with_scalar(mirrored, f"_r{name}_scalar", f"_R{old_name}Scalar")


def _extreme(function: ew.Elementwise, name: str, old_name: str) -> None:
    _binary(function, name, old_name, scalar=lambda x, n: function(x, saturated(n, x.dtype)))


def _test(holds: Binary, name: str, old_name: str) -> None:
    """Declares a comparison or a logical function, which gives 1 or 0 in the type of its inputs."""
    _binary(
        lambda a, b: cast(holds(a, b), a.dtype),
        name,
        old_name,
        scalar=lambda x, number: cast(compared_with_number(holds)(x, number), x.dtype),
    )


def _logical(combine: Binary) -> Binary:
    return lambda a, b: combine(ew.not_equal(a, 0), ew.not_equal(b, 0))


_elementwise(ew.add, "elemwise_add", "_add", "_plus", "_Plus", "_grad_add")
_elementwise(ew.subtract, "elemwise_sub", "_sub", "_minus", "_Minus")
_elementwise(ew.multiply, "elemwise_mul", "_mul", "_Mul")
_elementwise(_divide, "elemwise_div", "_div", "_Div")
_broadcasting(ew.add, "broadcast_add", "broadcast_plus")
_broadcasting(ew.subtract, "broadcast_sub", "broadcast_minus")
_broadcasting(ew.multiply, "broadcast_mul")
_broadcasting(_divide, "broadcast_div")
_scalar_forms(ew.add, "plus", "Plus")
_scalar_forms(ew.subtract, "minus", "Minus", reflected=True)
_scalar_forms(ew.multiply, "mul", "Mul")
_scalar_forms(_divide, "div", "Div", reflected=True)
_binary(modulo, "mod", "Mod", reflected=True)
_binary(power, "power", "Power", reflected=True)
_binary(hypot, "hypot", "Hypot")
_extreme(ew.maximum, "maximum", "Maximum")
_extreme(ew.minimum, "minimum", "Minimum")
_test(ew.equal, "equal", "Equal")
_test(ew.not_equal, "not_equal", "Not_Equal")
_test(lambda a, b: a > b, "greater", "Greater")
_test(lambda a, b: a >= b, "greater_equal", "Greater_Equal")
_test(ew.less, "lesser", "Lesser")
_test(ew.less_equal, "lesser_equal", "Lesser_Equal")
_test(_logical(ew.bit_and), "logical_and", "Logical_And")
_test(_logical(ew.bit_or), "logical_or", "Logical_Or")
_test(_logical(ew.bit_xor), "logical_xor", "Logical_Xor")


@operator("add_n", "ElementWiseSum", shapes=same_shape)
def add_n(*args: Value) -> Value:
    return functools.reduce(ew.add, args)


@operator("Cast", "cast", shapes=same_shape, dtypes=chosen_dtype())
def cast_to(data: Value, *, dtype: DType) -> Value:
    truncates = data.dtype.kind == "f" and dtype.kind in "iu"
    return StraightThroughCast(dtype)(data) if truncates else cast(data, dtype)


@operator("amp_cast", shapes=same_shape, dtypes=derived_dtype(lambda s, x: _mixed(x, s.dtype)))
def mixed_cast(data: Value, *, dtype: DType) -> Value:
    return cast(data, _mixed(data.dtype, dtype))


def _mixed(given: DType, wanted: DType) -> DType:
    """Returns the type that a cast for mixed precision gives. Integers stay as they are."""
    return wanted if given.kind == "f" else given


def _pairwise(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    require(len(inputs) == len(outputs), f"num_outputs must be {len(inputs)}")
    for pair in zip(inputs, outputs, strict=True):
        tie_shapes(*pair)


def _common(narrow: bool, *dtypes: DType) -> DType:
    return (min if narrow else max)(dtypes, key=lambda dtype: dtype.itemsize)


@operator(
    "amp_multicast",
    shapes=_pairwise,
    dtypes=derived_dtype(lambda settings, *dtypes: _common(settings.cast_narrow, *dtypes)),
    outputs=lambda settings: numbered_outputs(settings.num_outputs),
)
def common_cast(*data: Value, num_outputs: Count, cast_narrow: bool = False) -> list[Value]:
    return [cast(x, _common(cast_narrow, *[x.dtype for x in data])) for x in data]


@operator("cast_storage", shapes=same_shape)
def cast_storage(data: Value, *, stype: str) -> Value:
    require(stype == "default", f"sparse storage ({stype}) is not supported; keep the array dense")
    return data


@operator("_identity_with_attr_like_rhs", shapes=same_shape)
def identity_like(lhs: Value, rhs: Value) -> Value:
    return lhs


@operator("_contrib_gradientmultiplier", shapes=same_shape)
def gradient_multiplier(data: Value, *, scalar: float = 1, is_int: bool = True) -> Value:
    return Surrogate()(data, data * scalar)


@operator("_contrib_quadratic", shapes=same_shape)
def quadratic(data: Value, *, a: float = 0, b: float = 0, c: float = 0) -> Value:
    return (data * a + b) * data + c


@operator("clip", shapes=same_shape)
def clip(data: Value, *, a_min: float, a_max: float) -> Value:
    if a_min > a_max:  # MXNet tests the upper bound first
        upper, lower = (ew.clip(data, bound, bound) for bound in (a_max, a_min))
        return stop_gradient(select(data > a_max, upper, lower))
    return ew.clip(data, a_min, a_max)


@operator("smooth_l1", shapes=same_shape)
def smooth_l1(data: Value, *, scalar: float = 1) -> Value:
    require(scalar != 0, "scalar cannot be 0")
    return losses.smooth_l1(data, 1 / (scalar * scalar))


def _where_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    """As in MXNet, the result is unknown until the condition is known."""
    condition, x, y = inputs
    x.learn_shape(outputs[0].shape)
    tie_shapes(x, y)
    if condition.shape is None or len(condition.shape) > 1:
        tie_shapes(x, condition)
    if condition.complete:
        outputs[0].learn_shape(x.shape)


@operator("where", shapes=_where_shapes, dtypes=lambda _, ins, outs: tie_dtypes(*ins[1:], *outs))
def where(condition: Value, x: Value, y: Value) -> Value:
    if condition.shape != x.shape:
        require(condition.shape == x.shape[:1], "needs a condition for each element or each row")
        condition = reshape(condition, condition.shape + (1,) * (x.rank - 1))
    return select(ew.not_equal(condition, 0), x, y)
