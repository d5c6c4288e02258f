"""NaN, infinities, signed zeros, exact results, negative operands and wide integers.

The table's answers are MXNet 1.9.1's, but for the rows of CORRECTED, the operators that it lacks,
and results that it rounds.
"""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from conftest import GPUS, context_named
from native import run_step

import refold
from refold import mx
from refold.ir.dtypes import DTYPES, dtype_of
from refold.ir.elementwise import Elementwise, cast
from refold.ir.graph import OPERATORS, trace
from refold.ir.step import Step
from refold.ir.types import TensorType
from refold.runtime.reference import evaluate

nan, inf = math.nan, math.inf
LOWEST = float(np.finfo("float32").min)
W24, W53, MIN32, MIN64, MAX64 = 2**24 + 1, 2**53 + 1, -(2**31), -(2**63), 2**63 - 1


def arrays_of(dtype):
    return lambda *values: np.array(values, dtype)


f16, f32, f64 = map(arrays_of, ("float16", "float32", "float64"))
i8, u8, i32, i64, truth = map(arrays_of, ("int8", "uint8", "int32", "int64", "bool"))


class Case(NamedTuple):
    operator: str
    inputs: tuple
    expected: np.ndarray
    settings: dict


def case(operator, *arrays, **settings):
    """The last array is the answer."""
    return Case(operator, arrays[:-1], arrays[-1], settings)


def special_values(f):
    edges = f(nan, inf, -inf, 0, -0.0)
    yield case("negative", edges, f(nan, -inf, inf, -0.0, 0))
    yield case("abs", edges, f(nan, inf, inf, 0, 0))
    yield case("sign", edges, f(0, 1, -1, 0, 0))
    yield case("relu", edges, f(nan, inf, 0, 0, 0))
    yield case("reciprocal", edges, f(nan, 0, -0.0, inf, -inf))
    yield case("sqrt", edges, f(nan, inf, nan, 0, -0.0))
    yield case("rsqrt", edges, f(nan, 0, nan, inf, -inf))
    yield case("exp", edges, f(nan, inf, 0, 1, 1))
    yield case("expm1", edges, f(nan, inf, -1, 0, -0.0))
    yield case("log1p", edges, f(nan, inf, nan, 0, -0.0))
    yield case("sigmoid", edges, f(nan, 1, 0, 0.5, 0.5))
    yield case("erfinv", f(nan, 1, -1, 2, -0.0), f(nan, inf, -inf, nan, -0.0))
    yield case("gamma", edges, f(nan, inf, nan, inf, -inf))
    yield case("logical_not", edges, f(0, 0, 0, 1, 1))
    yield from (case(name, edges, f(nan, 1, -1, 0, -0.0)) for name in ("tanh", "erf"))
    yield from (case(n, edges, f(nan, inf, nan, -inf, -inf)) for n in ("log", "log2", "log10"))
    yield from (case(n, edges, edges) for n in ("cbrt", "round", "rint", "fix", "sinh", "arcsinh"))
    yield case("_plus_scalar", edges, f(nan, inf, -inf, 0, 0), scalar=0)
    yield case("_mul_scalar", edges, f(nan, nan, nan, 0, -0.0), scalar=0)
    yield case("_power_scalar", edges, f(1, 1, 1, 1, 1), scalar=0)
    yield case("_power_scalar", edges, f(nan, inf, inf, 0, 0), scalar=0.5)
    yield case("clip", edges, f(nan, 1, -1, 0, -0.0), a_min=-1, a_max=1)
    yield case("where", edges, f(1, 2, 3, nan, inf), f(nan, inf, 0, 4, 5), f(1, 2, 3, 4, 5))
    left, right = f(nan, 1, inf, 0, -0.0), f(1, nan, inf, -0.0, 0)
    yield case("broadcast_maximum", left, right, f(nan, nan, inf, -0.0, 0))
    yield case("broadcast_minimum", left, right, f(nan, nan, inf, -0.0, 0))
    yield case("broadcast_equal", left, right, f(0, 0, 1, 1, 1))
    yield case("broadcast_greater_equal", left, right, f(0, 0, 1, 1, 1))
    yield case("broadcast_hypot", f(inf, nan, -3), f(nan, 1, 4), f(inf, nan, 5))
    rows = f([1, nan, 3], [-inf, -inf, -inf], [inf, 2, -inf])
    yield case("max", rows, f(nan, -inf, inf), axis=1)
    yield case("min", rows, f(nan, -inf, -inf), axis=1)
    yield case("sum", rows, f(nan, -inf, nan), axis=1)
    yield case("nanprod", rows, f(3, -inf, -inf), axis=1)
    yield case("argmax", rows, f(1, 0, 0), axis=1)
    yield case("argmin", rows, f(1, 0, 2), axis=1)
    yield case("softmax", f([-inf, 7, 7], [6e4, 0, -6e4]), f([0, 0.5, 0.5], [1, 0, 0]))
    yield case("softmax_cross_entropy", f([-inf, 0]), f(1), f(0))
    yield case("dot", f([inf, 1], [nan, 0]), f([0, 1], [1, 1]), f([nan, inf], [nan, nan]))


def negative_operands(f):
    halves = f(-2.5, -1.5, -0.5, -0.25, 0.5, 2.5)
    yield case("round", halves, f(-3, -2, -1, -0.0, 1, 3))
    yield case("rint", halves, f(-3, -2, -1, -0.0, 0, 2))
    yield case("fix", halves, f(-2, -1, -0.0, -0.0, 0, 2))
    yield case("ceil", halves, f(-2, -1, -0.0, -0.0, 1, 3))
    yield case("floor", halves, f(-3, -2, -1, -1, 0, 2))
    a, b = f(-7, 7, -7, -6, -6, 5, 5, -5), f(2, -2, -2, 3, -3, 0, inf, inf)
    yield case("broadcast_mod", a, b, f(1, -1, -1, 0, -0.0, 0, 5, inf))
    yield case("_npi_floor_divide", a, b, f(-4, -4, 3, -2, 2, inf, 0, -1))
    yield case("broadcast_power", f(-2, -2, -8, -0.0), f(3, -2, 0.5, -1), f(-8, 0.25, nan, -inf))


def exact_results(f, bits, tens):
    exponents, roots = f(*range(-bits, bits)), f(*range(-12, 13))
    yield case("log2", f(*[2.0**n for n in range(-bits, bits)]), exponents)
    yield case("_rpower_scalar", exponents, f(*[2.0**n for n in range(-bits, bits)]), scalar=2)
    yield case("log10", f(*[float(10**n) for n in range(tens)]), f(*range(tens)))
    yield case("sqrt", roots * roots, abs(roots))
    yield case("cbrt", roots * roots * roots, roots)
    yield case("_power_scalar", roots, roots * roots * roots, scalar=3)
    yield case("_div_scalar", roots * 49, roots, scalar=49)
    yield case("mean", f(*[3] * 49), f(3))
    big = 2.0 ** (bits - 3)
    yield case("norm", f([3 * big, 4 * big], [3 / big, 4 / big]), f(5 * big, 5 / big), axis=1)
    yield case("broadcast_hypot", f(3 * big), f(4 * big), f(5 * big))
    yield case("_mod_scalar", f(4 * big), f(2 ** (bits - 1) % 3), scalar=3)


IMAGE = np.arange(1, 10, dtype="float32").reshape(1, 1, 3, 3)
OVERHANGING = {"kernel": (2, 2), "stride": (2, 2), "pad": (1, 1), "pooling_convention": "full"}
POOLED = f32([[[1, 3, LOWEST], [7, 9, LOWEST], [LOWEST] * 3]])

INTEGERS = [
    case("broadcast_add", i64(W53, MAX64), i64(2, 1), i64(W53 + 2, MIN64)),
    case("broadcast_mul", i32(W24, -W24), i32(3, 3), i32(3 * W24, -3 * W24)),
    case("broadcast_div", i64(3 * W53, -7, 7), i64(3, 2, -2), i64(W53, -3, -3)),
    case("broadcast_mod", i32(-7, 7, -7, 5), i32(2, -2, -2, 0), i32(1, -1, -1, 0)),
    case("broadcast_greater", i64(W53, MIN64), i64(W53 - 1, MAX64), i64(1, 0)),
    case("broadcast_maximum", i64(W53), i64(W53 - 1), i64(W53)),
    case("_npi_floor_divide", i64(-7, 7, MIN64 + 1), i64(2, -2, 2), i64(-4, -4, MIN64 // 2)),
    case("_npi_add", i8(-100), u8(200), np.array([100], "int16")),
    case("_plus_scalar", i32(2), i32(W24 + 2), scalar=W24),
    case("_mul_scalar", i32(3, -3), i32(6, -6), scalar=2.5),
    case("sum", i64(W53, 1, 1), i64(W53 + 2)),
    case("prod", i64(W24, W24, 3), i64(3 * W24 * W24)),
    case("cumsum", i64(W53, 2), i64(W53, W53 + 2)),
    case("mean", i32(-3, -4), i32(-3)),
    case("max", i64(MIN64, MIN64 + 1), i64(MIN64 + 1)),
    case("argmax", i64(W53 - 1, W53), i64(1), axis=0),
    case("sort", i64(W53, MIN64, W53 - 1), i64(W53, W53 - 1, MIN64), is_ascend=False),
    case("take", i64(W53, 1), i64(2**32, -(2**32) + 1), i64(1, W53)),
    case("take", f32(1, 2, 3), f32(-inf, inf, 3e9), f32(1, 3, 3)),
    case("one_hot", i64(2**32 + 1, 1), f32([0, 0], [0, 1]), depth=2),
    case("Cast", i64(W53, 2**32 + 5), i32(1, 5), dtype="int32"),
    case("Cast", f32(nan, inf, 3e9, -1.9), i32(MIN32, MIN32, MIN32, -1), dtype="int32"),
    case("Cast", f64(nan, -inf, 3e9), i64(MIN64, MIN64, 3 * 10**9), dtype="int64"),
    case("Cast", f32(nan, -1.5, 300), u8(0, 255, 44), dtype="uint8"),
    case("Cast", i32(W24, 70000), f16(inf, inf), dtype="float16"),
    case("_arange", i32(0, 1, 2, 3, 4), start=0.5, stop=7, step=1.5, dtype="int32"),
    case("_arange", i32(5, 4, 3, 2), start=5, stop=-1, step=-1.5, dtype="int32"),
    case("_arange", i32(0, 0, 0, 0), start=0, stop=2, step=0.5, dtype="int32"),
]
CORRECTED = [
    # MXNet takes these through floats.
    *[case(name, i64(W53, -W53), i64(W53, -W53)) for name in ("floor", "ceil", "round", "rint")],
    case("abs", i64(-W53), i64(W53)),
    case("square", i64(W24), i64(W24 * W24)),
    case("broadcast_mod", i64(W53, MAX64), i64(2, -10), i64(1, -3)),
    case("broadcast_power", i64(3, -3, -1, 2), i64(39, 39, -3, -1), i64(3**39, -(3**39), -1, 0)),
    case("_power_scalar", i64(W24, -5), i64(W24**3 % 2**64, -125), scalar=3),
    case("_plus_scalar", i64(2), i64(W53 + 2), scalar=W53),
    case("_mul_scalar", i64(-1), i64(-MAX64), scalar=np.int64(MAX64)),
    case("_equal_scalar", i64(W53 - 1, W53), i64(0, 1), scalar=W53),
    case("clip", i64(0, MAX64), i64(W53, W53 + 2), a_min=W53, a_max=W53 + 2),
    case("_full", i64(W53), shape=(1,), value=W53, dtype="int64"),
    case("_npi_full", i64(W53), shape=(1,), int_value=W53, value_type=0, dtype="int64"),
    case("_arange", i64(W53, W53 + 1, W53 + 2), start=W53, stop=W53 + 3, dtype="int64"),
    case("take", f32(0, 1, 2), i64(W53), f32(W53 % 3), mode="wrap"),
    # It first forces the number into the array's type.
    case("_lesser_scalar", i32(2, 3), i32(1, 0), scalar=2.5),
    case("_greater_scalar", u8(0, 255), u8(1, 1), scalar=-3),
    case("_npi_less_scalar", i8(127), truth(True), scalar=300),
    case("_minimum_scalar", u8(7, 255), u8(7, 255), scalar=300),
    # It overflows, or traps.
    case("mean", i64([MAX64, MAX64 - 2], [MIN64, 1]), i64(MAX64 - 1, MIN64 // 2 + 1), axis=1),
    case("mean", u8(200, 250), u8(225)),
    case("norm", i32(3 * W24, 4 * W24), i32(5 * W24)),
    case("broadcast_div", i32(1, MIN32), i32(1, -1), i32(1, MIN32)),
    # It loses a NaN, or makes one of an infinity.
    case("Activation", f32(nan), f32(nan), act_type="relu"),
    case("Pooling", f32([[1, nan, 2, 3]]), f32([[nan, 3]]), kernel=(2,), stride=(2,)),
    case("nansum", f32(inf, 1, nan), f32(inf)),
    case("norm", f32(inf, -inf), f32(inf)),
]
TABLE = {
    "float16": [*special_values(f16), *negative_operands(f16), *exact_results(f16, 14, 5)],
    "float32": [*special_values(f32), *negative_operands(f32), *exact_results(f32, 126, 11)],
    "float64": [*special_values(f64), *negative_operands(f64), *exact_results(f64, 1022, 23)],
    "padding": [case("Pooling", IMAGE, POOLED, pool_type="max", **OVERHANGING)],
    "integers": INTEGERS,
    "corrected": CORRECTED,
}


@pytest.fixture(params=["cpu", *GPUS])
def context(request, monkeypatch):
    return context_named(request.param, monkeypatch)


def call(namespace, row, inputs):
    function = getattr(namespace._internal if row.operator[0] == "_" else namespace, row.operator)
    return function(*inputs, **row.settings)


def held(values, context=None):
    return mx.nd.array(values, context, values.dtype)


def agree(got, expected, ulps=0):
    """Zeros must have the same sign. NaNs need not."""
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if dtype_of(got).kind != "f":
        return np.array_equal(got, expected)
    limits = ml_dtypes.finfo(got.dtype)
    tolerances = ulps * float(limits.eps), ulps * float(limits.smallest_subnormal)
    got, expected = got.astype("float64"), expected.astype("float64")
    if ulps:  # infinity is the next number after the largest, and CUDA's hypot gives it
        got = np.where(
            abs(expected) == float(limits.max), got.clip(-abs(expected), abs(expected)), got
        )
    close = np.isclose(got, expected, *tolerances, equal_nan=True)
    return (close & (np.isnan(got) | (np.signbit(got) == np.signbit(expected)))).all()


def wrong_answers(rows, results, ulps=0):
    pairs = zip(rows, [y.asnumpy() for y in results], strict=True)
    return [f"{row} gave {y!r}" for row, y in pairs if not agree(y, row.expected, ulps)]


@pytest.mark.parametrize("group", TABLE)
def test_arrays_give_the_answers_of_the_table(group):
    results = [call(mx.nd, row, map(held, row.inputs)) for row in TABLE[group]]
    assert not wrong_answers(TABLE[group], results)


@pytest.mark.parametrize("group", TABLE)
def test_bound_symbols_give_the_answers_of_the_table(group, context, request):
    arrays, variables = {}, {}

    def variable(values):
        arrays[name := f"x{id(values)}"] = held(values, context)
        return variables.setdefault(name, mx.sym.var(name))

    net = mx.sym.Group([call(mx.sym, row, map(variable, row.inputs)) for row in TABLE[group]])
    ulps = 4 if request.node.get_closest_marker("gpu") else 0  # all that libdevice promises
    assert not wrong_answers(TABLE[group], net.bind(context, arrays).forward(), ulps)


def edges_of(dtype):
    if dtype.kind == "b":
        return truth(False, True)
    if dtype.kind == "f":
        limits = ml_dtypes.finfo(dtype.dtype)
        sizes = [0, limits.smallest_subnormal, 0.5, 1, 2.5, 3, 300, limits.max, inf]
        return np.array([nan, *sizes, *[-float(size) for size in sizes]], dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = [low, low + 1, -W53, -W24, -7, -1, 0, 1, 2, 7, 64, W24, W53, high]
    return np.array([n for n in numbers if low <= n <= high], dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_function_and_cast_matches_the_reference_on_every_pair_of_edges(dtype, device):
    functions = [op for op in OPERATORS.values() if isinstance(op, Elementwise)]
    functions = [op for op in functions if dtype.kind in op.kinds and op.arity < 3]
    targets = [other for other in DTYPES if other != dtype]

    def everything(*pair):
        return [op(*pair[: op.arity]) for op in functions] + [cast(pair[0], t) for t in targets]

    pairs = [grid.ravel() for grid in np.meshgrid(edges_of(dtype), edges_of(dtype))]
    graph = trace(everything, *[TensorType(x.shape, dtype) for x in pairs])
    outputs = run_step(Step.forward(graph), pairs, device=device)[0]
    results = zip(outputs, evaluate(graph, pairs), strict=True)
    # Python's lgamma, the reference, is the least accurate.
    ulps = [64 if op.function == "lgamma" else 8 * (op.cost > 8) for op in functions]
    ulps += [0] * len(targets)
    outcomes = zip([*functions, *targets], results, ulps, strict=True)
    assert not [name for name, pair, allowed in outcomes if not agree(*pair, allowed)]


@pytest.mark.parametrize(
    ("x", "head", "expected"),
    [
        (f32(1.5, -2.5), i32(3, -W24 + 1), f32(3, -W24 + 1)),
        (i32(1, 2), f32(2.75, -1.5), i32(2, -1)),
        (u8(1, 2), f16(7, 200), u8(7, 200)),
        (i64(1, 2), i32(W24, -1), i64(W24, -1)),
    ],
)
def test_the_gradient_of_a_cast_is_the_cast_back(x, head, expected, context):
    net, gradient = mx.sym.Cast(mx.sym.var("x"), dtype=head.dtype), held(x * 0, context)
    executor = net.bind(context, [held(x, context)], [gradient])
    executor.forward(is_train=True)
    executor.backward(held(head, context))
    assert agree(gradient.asnumpy(), expected)


@pytest.mark.parametrize(
    ("operator", "x", "expected"),
    [
        ("smooth_l1", f32(-inf, 3e38, 0.5), f32(-1, 1, 0.5)),
        ("arcsinh", f32(2.0**100, -inf, 0), f32(2.0**-100, 0, 1)),
        ("arccosh", f32(2.0**100, 1), f32(2.0**-100, inf)),
        ("cbrt", f32(0, -0.125), f32(inf, 4 / 3)),
        ("sigmoid", f32(-inf, inf), f32(0, 0)),
        ("prod", f32(0, 2, 3), f32(6, 0, 0)),
    ],
)
def test_gradients_at_the_edges(operator, x, expected):
    gradient = held(np.zeros_like(x))
    executor = getattr(mx.sym, operator)(mx.sym.var("x")).bind(mx.cpu(), [held(x)], [gradient])
    executor.backward(mx.nd.ones_like(executor.forward(is_train=True)[0]))
    assert agree(gradient.asnumpy(), expected)


def test_python_numbers_reach_an_array_whole():
    assert agree(mx.nd.array([W53, 2.0], dtype="int64").asnumpy(), i64(W53, 2))
    assert agree((W53 - held(i64(2))).asnumpy(), i64(W53 - 2))
    assert agree((held(f64(1)) * np.float16(0.1)).asnumpy(), f64(np.float16(0.1)))


def test_positions_pass_no_gradient():
    x = mx.sym.var("x")
    net = mx.sym.take(x, mx.sym.argsort(x)) + mx.sym.topk(x, k=3) + mx.sym.one_hot(x, 3).sum(1)
    executor = net.bind(mx.cpu(), [held(f32(2, 0, 1))], [gradient := mx.nd.zeros(3)])
    executor.forward(is_train=True)
    executor.backward(held(f32(10, 20, 30)))
    assert agree(gradient.asnumpy(), f32(30, 10, 20))


def test_a_float32_sum_counts_past_2_to_the_24():
    count = 2**24 + 2**20
    net = mx.sym.broadcast_to(mx.sym.var("x"), (count,)).sum()
    assert net.bind(mx.cpu(), [mx.nd.ones(1)]).forward()[0].asscalar() == count


def test_positions_past_2_to_the_31_are_read():
    """The long array is never stored."""
    position = 2**31 + 5
    numbers = mx.sym.arange(position + 59, dtype="int64")
    taken = mx.sym.take(numbers, mx.sym.var("x"))
    net = mx.sym.Group([taken, mx.sym.slice(numbers, position, position + 1)])
    results = net.bind(mx.cpu(), [held(i64(position))]).forward()
    assert [y.asscalar() for y in results] == [position] * 2


@pytest.mark.parametrize("operator", ["argsort", "topk"])
def test_a_type_too_narrow_for_sorted_positions_is_refused(operator):
    function = getattr(mx.nd, operator)
    assert function(mx.nd.arange(2049), dtype="float16").asnumpy().max() == 2048
    with pytest.raises(refold.Error, match="float16 cannot hold every position"):
        function(mx.nd.arange(2050), dtype="float16")


def test_random_integers_of_a_wide_range_have_random_low_bits():
    mx.random.seed(0)
    drawn = mx.nd.random.randint(-5, 2**62 - 5, shape=200, dtype="int64").asnumpy()
    assert set(drawn % 8) == set(range(8))
    assert -5 <= drawn.min() < 2**59 < 2**61 < drawn.max() < 2**62 - 5
