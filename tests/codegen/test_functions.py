"""Our own exp, logarithms, tanh and erf."""

import math

import numpy as np
import pytest
from native import inference_step, run_step

from refold.ir import elementwise
from refold.ir.dtypes import FLOAT16, FLOAT32
from refold.ir.graph import trace
from refold.ir.types import type_of

EXACT = {"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf)}
EXACT |= {"log2": np.log2, "log10": np.log10}


def native(function, x):
    return run_step(inference_step(trace(function, type_of(x))), [x])[0][0]


@pytest.mark.parametrize("name", EXACT)
def test_within_four_units_in_the_last_place(name):
    every_scale = np.arange(0, 2**32, 30011, dtype="uint64").astype("uint32").view(FLOAT32)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, 88.72, 88.73, -103.9, 1e-45]
    x = np.concatenate([every_scale, np.linspace(-11, 11, 100_001), special], dtype=FLOAT32)
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.astype("float64"))
        rounded = exact.astype(FLOAT32)
    y, finite = native(getattr(elementwise, name), x), np.isfinite(rounded)
    np.testing.assert_array_equal(y[~finite], rounded[~finite])
    assert (np.abs(y[finite] - exact[finite]) <= 4 * np.spacing(np.abs(rounded[finite]))).all()
    zeros = x == 0
    np.testing.assert_array_equal(np.signbit(y[zeros]), np.signbit(rounded[zeros]))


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
