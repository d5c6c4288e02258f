"""The elementwise operators and reductions of MXNet 2.0's NumPy mode.

Unlike the classic ones they broadcast, promote types, compare to bool, and can give rank 0.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from refold.ir import elementwise as ew
from refold.ir.checks import checked
from refold.ir.composites import Relu, Sigmoid
from refold.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.reductions import reduce, reduce_max, reduce_mean, reduce_min, reduce_sum
from refold.ir.types import Shape, require
from refold.ir.views import full_like, reshape
from refold.mx.compat.exceptions import InvalidValue
from refold.mx.ops.arithmetic import REAL_FUNCTIONS, ROUNDINGS
from refold.mx.ops.reductions import Reducer
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import derived_dtype, fixed_dtype, same_shape
from refold.ops import arithmetic, predicates
from refold.ops.arithmetic import (
    Binary,
    Unary,
    compared_with_number,
    floor_divide,
    modulo,
    power,
    remainder,
    with_number,
)
from refold.ops.reductions import first_largest, first_smallest, variance
from refold.ops.shapes import axis_of

Typing = Callable[[DType], DType]

_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")  # beside a number, these keep booleans


def promoted(*dtypes: DType) -> DType:
    """Returns the common type. As in MXNet, any float outranks any integer, and mixed signs need a
    type that holds both."""
    if {dtype.kind for dtype in dtypes} == {"i", "u"}:
        common = DType.of(np.result_type(*dtypes))
        return common if common.kind == "i" else INT64
    return max(dtypes, key=lambda dtype: ("buif".index(dtype.kind), dtype.itemsize))


def _as_given(dtype: DType) -> DType:
    return dtype


def floating(dtype: DType) -> DType:
    return dtype if dtype.kind == "f" else FLOAT32


def _counting(dtype: DType) -> DType:
    return INT64 if dtype == BOOL else dtype


def _truth(dtype: DType) -> DType:
    return BOOL


def _unary(name: str, function: Unary, working: Typing = _as_given, tests: bool = False) -> None:
    dtypes = derived_dtype(lambda settings, dtype: BOOL if tests else working(dtype))
    operator(name, shapes=same_shape, dtypes=dtypes)(lambda x: function(cast(x, working(x.dtype))))


for _name, _function in REAL_FUNCTIONS.items():
    _unary(f"_npi_{_name}", _function, floating)
for _name in ("ceil", "fix", "floor", "rint", "trunc"):
    _unary(f"_npi_{_name}", ROUNDINGS[_name])
_unary("_npi_absolute", ew.absolute)
_unary("_npi_copy", lambda x: x)
_unary("_np_copy", lambda x: x)
_unary("_npi_negative", ew.negative)
_unary("_npi_reciprocal", lambda x: 1 / x)
_unary("_npi_sign", ew.sign)
_unary("_npi_square", lambda x: x * x)
_unary("_npx_relu", Relu())
_unary("_npx_sigmoid", Sigmoid(), floating)
_unary("_npi_logical_not", lambda x: ew.equal(x, 0), tests=True)
_unary("_npi_isnan", predicates.is_nan, tests=True)
_unary("_npi_isinf", predicates.is_infinite, tests=True)
_unary("_npi_isfinite", predicates.is_finite, tests=True)
_unary("_npi_isposinf", lambda x: predicates.is_infinite(x) & (x > 0), tests=True)
_unary("_npi_isneginf", lambda x: predicates.is_infinite(x) & (x < 0), tests=True)
_unary("_npi_bitwise_not", lambda x: x ^ -1)


@operator("_npi_around", shapes=same_shape)
def around(x: Value, *, decimals: int = 0, decimal: int = 0) -> Value:
    """MXNet 2.0.0b1 reads `decimals`, but writes `decimal`."""
    return arithmetic.round_to(x, decimals or decimal)


@operator("_npi_nan_to_num", shapes=same_shape)
def nan_to_num(
    data: Value,
    *,
    copy: bool = True,
    nan: float = 0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Value:
    if data.dtype.kind != "f":
        return data
    above = data.dtype.highest if posinf is None else posinf
    below = data.dtype.lowest if neginf is None else neginf
    return arithmetic.finite_in_place_of(data, nan, above, below)


@operator("_npx_constraint_check", dtypes=fixed_dtype(BOOL))
def constraint_check(x: Value, *, msg: str = "Constraint violated.") -> Value:
    holds = predicates.everywhere(cast(x, BOOL))
    return checked(holds, holds, msg.replace("{", "{{").replace("}", "}}"), InvalidValue)


def _binary(
    name: str,
    function: Binary,
    working: Typing = _as_given,
    tests: bool = False,
    reflected: bool = False,
) -> None:
    def beside(dtype: DType, is_int: bool) -> DType:
        own = working(dtype if name in _BITWISE else _counting(dtype))
        return own if is_int or own.kind == "f" else working(FLOAT64)

    def result(dtype: DType) -> DType:
        return BOOL if tests else dtype

    @operator(f"_npi_{name}", dtypes=derived_dtype(lambda _, *of: result(working(promoted(*of)))))
    def lower(lhs: Value, rhs: Value) -> Value:
        dtype = working(promoted(lhs.dtype, rhs.dtype))
        return function(cast(lhs, dtype), cast(rhs, dtype))

    def with_scalar(name: str, function: Binary) -> None:
        dtypes = derived_dtype(lambda settings, dtype: result(beside(dtype, settings.is_int)))

        @operator(name, shapes=same_shape, dtypes=dtypes)
        def lower(data: Value, *, scalar: float = 1, is_int: bool = True) -> Value:
            x = cast(data, beside(data.dtype, is_int))
            return (compared_with_number if tests else with_number)(function)(x, scalar)

    with_scalar(f"_npi_{name}_scalar", function)
    if reflected:
        with_scalar(f"_npi_r{name}_scalar", lambda a, b: function(b, a))


_binary("add", lambda a, b: a | b if a.dtype == BOOL else a + b)
_binary("subtract", ew.subtract, reflected=True)
_binary("multiply", lambda a, b: a & b if a.dtype == BOOL else a * b)
_binary("true_divide", ew.divide, floating, reflected=True)
_binary("floor_divide", floor_divide, reflected=True)
_binary("mod", modulo, reflected=True)
_binary("power", power, reflected=True)
_binary("fmod", lambda a, b: remainder(a, b)[0], reflected=True)
_binary("hypot", ew.hypot, floating)
_binary("arctan2", arithmetic.angle, floating, reflected=True)
_binary("copysign", arithmetic.copy_sign, floating, reflected=True)
_binary("ldexp", lambda a, b: a * ew.power(full_like(b, 2), b), floating, reflected=True)
_binary("logaddexp", arithmetic.log_add_exp, floating)
_binary("fmax", arithmetic.ignoring_nan(ew.maximum))
_binary("fmin", arithmetic.ignoring_nan(ew.minimum))
_binary("bitwise_left_shift", partial(arithmetic.shift, left=True), reflected=True)
_binary("bitwise_right_shift", partial(arithmetic.shift, left=False), reflected=True)
_binary("equal", ew.equal, tests=True)
_binary("not_equal", ew.not_equal, tests=True)
_binary("less", ew.less, tests=True)
_binary("less_equal", ew.less_equal, tests=True)
_binary("greater", lambda a, b: a > b, tests=True)
_binary("greater_equal", lambda a, b: a >= b, tests=True)
for _name, _combine in (("and", ew.bit_and), ("or", ew.bit_or), ("xor", ew.bit_xor)):
    _binary(f"bitwise_{_name}", _combine)
    _binary(f"logical_{_name}", _combine, _truth)


@operator("_npi_where", dtypes=derived_dtype(lambda _, condition, x, y: promoted(x, y)))
def where(condition: Value, x: Value, y: Value) -> Value:
    dtype = promoted(x.dtype, y.dtype)
    return select(cast(condition, BOOL), cast(x, dtype), cast(y, dtype))


_OF_SECOND = derived_dtype(lambda settings, condition, dtype: dtype)


@operator("_npi_where_lscalar", dtypes=_OF_SECOND)
def where_else(condition: Value, x: Value, *, scalar: float = 0) -> Value:
    return select(cast(condition, BOOL), scalar, x)


@operator("_npi_where_rscalar", dtypes=_OF_SECOND)
def where_then(condition: Value, y: Value, *, scalar: float = 0) -> Value:
    return select(cast(condition, BOOL), y, scalar)


@operator("_npi_where_scalar2", dtypes=fixed_dtype(FLOAT32))
def where_numbers(condition: Value, *, x: float = 0, y: float = 0) -> Value:
    return select(cast(condition, BOOL), x, full_like(cast(condition, FLOAT32), y))


def axes_of(x: Value, axis: Shape | None) -> list[int]:
    axes = [axis_of(number, x.rank) for number in (range(x.rank) if axis is None else axis)]
    require(len(set(axes)) == len(axes), f"axis {axis} names an axis twice")
    return axes


def reduced(reducer: Reducer, x: Value, axis: Shape | None, keepdims: bool) -> Value:
    axes = axes_of(x, axis)
    kept = [size for number, size in enumerate(x.shape) if number not in axes]
    return reducer(x, axes) if keepdims else reshape(reducer(x, axes), kept)


def _reduction(
    name: str,
    reducer: Reducer,
    usual: Typing = _as_given,
    start: Callable[..., Value] | None = None,
    has_identity: bool = True,
) -> None:
    def result(chosen: DType | None, given: DType) -> DType:
        return usual(given) if chosen is None else chosen

    dtypes = derived_dtype(lambda settings, given: result(settings.dtype, given))

    @operator(f"_npi_{name}", f"_np_{name}", dtypes=dtypes)
    def lower(
        a: Value,
        *,
        axis: Shape | None = None,
        dtype: DType | None = None,
        keepdims: bool = False,
        initial: float | None = None,
    ) -> Value:
        dtype = result(dtype, a.dtype)
        x = cast(a, dtype if dtype == BOOL else promoted(a.dtype, dtype))
        y = cast(reduced(reducer, x, axis, keepdims), dtype)
        reduces_nothing = any(a.shape[at] == 0 for at in axes_of(a, axis))
        has_value = has_identity or initial is not None or not reduces_nothing
        require(has_value, f"an empty axis has no {name}; give an initial value")
        require(initial is None or start is not None, "takes no initial value")
        return start(y, initial) if start and initial is not None else y


_reduction("sum", reduce_sum, _counting, ew.add)
_reduction("prod", lambda x, axes: reduce(ew.multiply, x, axes), _counting, ew.multiply)
_reduction("max", reduce_max, start=ew.maximum, has_identity=False)
_reduction("min", reduce_min, start=ew.minimum, has_identity=False)
_reduction("mean", reduce_mean, floating)
_reduction("any", reduce_max, _truth)
_reduction("all", reduce_min, _truth)


def _spread(name: str, finish: Unary) -> None:
    @operator(name, dtypes=derived_dtype(lambda s, given: floating(s.dtype or given)))
    def lower(
        a: Value,
        *,
        axis: Shape | None = None,
        dtype: DType | None = None,
        keepdims: bool = False,
        ddof: int = 0,
    ) -> Value:
        y = reduced(variance, cast(a, floating(dtype or a.dtype)), axis, keepdims)
        count = a.size // max(y.size, 1)
        return finish(y * (count / (count - ddof) if count > ddof else math.nan))


_spread("_npi_var", lambda x: x)
_spread("_npi_std", ew.sqrt)


def _search(name: str, find: Callable[[Value, int], Value]) -> None:
    @operator(name, dtypes=fixed_dtype(INT64))
    def lower(data: Value, *, axis: int | None = None, keepdims: bool = False) -> Value:
        x = reshape(data, (data.size,)) if axis is None else data
        found = cast(reduced(lambda x, axes: find(x, axes[0]), x, (axis or 0,), keepdims), INT64)
        return reshape(found, (1,) * data.rank) if keepdims and axis is None else found


_search("_npi_argmax", first_largest)
_search("_npi_argmin", first_smallest)
