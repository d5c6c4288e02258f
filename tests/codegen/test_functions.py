"""Our own float32 functions."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from native import inference_step, run_step

from refold.codegen.cpu import llvm
from refold.codegen.functions import OWN_FUNCTIONS
from refold.ir import elementwise, special  # noqa: F401 (declares its operators)
from refold.ir.dtypes import FLOAT16, FLOAT32
from refold.ir.graph import OPERATORS, trace
from refold.ir.types import type_of

UNARY = [name for name in OWN_FUNCTIONS if OPERATORS[name].arity == 1]


def native(function, x):
    return run_step(inference_step(trace(function, type_of(x))), [x])[0][0]


@pytest.mark.parametrize("name", UNARY)
def test_within_four_units_in_the_last_place(name):
    every_scale = np.arange(0, 2**32, 30011, dtype="uint64").astype("uint32").view(FLOAT32)
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 88.72, 88.73, 89.4, -103.9, 1e-45]
    edges += [*np.arange(1, 2000) * np.pi / 2, 16367173 * 2.0**72]  # nearest to a multiple of it
    x = np.concatenate([every_scale, np.linspace(-11, 11, 100_001), edges], dtype=FLOAT32)
    with np.errstate(all="ignore"):
        exact = OPERATORS[name].numpy(x.astype("float64"))
        rounded = exact.astype(FLOAT32)
    y, finite = native(OPERATORS[name], x), np.isfinite(rounded)
    np.testing.assert_array_equal(y[~finite], rounded[~finite])
    assert (np.abs(y[finite] - exact[finite]) <= 4 * np.spacing(np.abs(rounded[finite]))).all()
    zeros = (x == 0) & ~np.isnan(rounded)
    np.testing.assert_array_equal(np.signbit(y[zeros]), np.signbit(rounded[zeros]))


@pytest.mark.parametrize("name", ["power", "hypot"])
def test_functions_of_two_are_rounded_once(name):
    edges = [0.0, 0.5, 1, 2, 3, 10, 1e-45, 3e38, 2.0**24 - 1, np.inf, np.nan]
    sizes = np.array([*edges, *np.random.default_rng(0).lognormal(0, 3, 60)], FLOAT32)
    a, b = (x.ravel() for x in np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2))
    (y,), _, _ = run_step(inference_step(trace(OPERATORS[name], type_of(a), type_of(b))), [a, b])
    with np.errstate(all="ignore"):
        rounded = OPERATORS[name].numpy(a.astype("float64"), b.astype("float64")).astype(FLOAT32)
    assert np.mean((y == rounded) | np.isnan(y)) > 0.999
    np.testing.assert_allclose(y, rounded, rtol=2e-7)
    assert (np.signbit(y) == np.signbit(rounded))[~np.isnan(y)].all()


@pytest.mark.parametrize("has_instructions", [True, False])
def test_every_float16_converts_both_ways(has_instructions, monkeypatch):
    if not has_instructions:
        features = llvm.host().features.replace("+f16c", "-f16c").replace("+avx512", "-avx512")
        target = replace(llvm.host(), features=features, vector_bytes=16)
        monkeypatch.setattr(llvm, "host", lambda: target)
    halves = np.arange(2**16, dtype="uint16").view("float16")
    with np.errstate(all="ignore"):
        wide = halves.astype("float32")
        ties = wide + np.spacing(halves).astype("float32") / 2
        x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)])
        x = np.concatenate([x, np.float32([65520, 65519.99, 1e30, -1e30, 1e-30, -1e-45])])
        for given, to in (halves, FLOAT32), (x, FLOAT16):
            found, wanted = native(partial(elementwise.cast, dtype=to), given), given.astype(to)
            np.testing.assert_array_equal(found, wanted)
            assert (np.signbit(found) == np.signbit(wanted))[~np.isnan(wanted)].all()


def test_float64_becomes_float16_with_one_rounding():
    halves = np.arange(0, 0x7C00, 7, dtype="uint16").view("float16")
    ties = halves.astype("float64") + np.spacing(halves).astype("float64") / 2
    x = np.concatenate([ties, ties * (1 + 1e-12), -ties * (1 - 1e-12), [1e300, np.nan]])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(
            native(lambda x: elementwise.cast(x, FLOAT16), x), x.astype("f2")
        )


def test_integer_division_never_traps():
    x = np.array([0, -1, 7, -(2**31)], "int32")
    assert native(lambda x: (-(2**31)) / x, x).tolist() == [0, -(2**31), -306783378, 1]
