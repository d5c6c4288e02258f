"""Operators that summarise arrays, for tests and for watching over training."""

import functools
import math

from refold.ir.composites import StopGradient
from refold.ir.dtypes import FLOAT32, INT64, UINT8
from refold.ir.elementwise import bit_and, cast
from refold.ir.graph import Value
from refold.ir.types import Count, Floats, require
from refold.ir.views import reshape
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import operator
from refold.mx.ops.relations import Slots, fixed_dtype, tie_dtypes, tie_shapes
from refold.ops.histogram import even_edges, histogram
from refold.ops.predicates import everywhere, is_close, is_finite


def _allclose_dtypes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_dtypes(*inputs)
    outputs[0].learn_dtype(UINT8)


@operator(
    "_contrib_allclose", shapes=lambda _, ins, outs: tie_shapes(*ins), dtypes=_allclose_dtypes
)
def allclose(
    a: Value, b: Value, *, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = True
) -> Value:
    return cast(everywhere(is_close(a, b, rtol, atol, equal_nan)), UINT8)


@operator("all_finite", dtypes=fixed_dtype(FLOAT32))
def all_finite(data: Value, *, init_output: bool = True) -> Value:
    return multi_all_finite(data)


@operator("multi_all_finite", dtypes=fixed_dtype(FLOAT32))
def multi_all_finite(*data: Value, num_arrays: Count = 1, init_output: bool = True) -> Value:
    require(len(data) == num_arrays, f"num_arrays is {num_arrays}, but there are {len(data)}")
    finite = functools.reduce(bit_and, [everywhere(is_finite(x)) for x in data])
    return reshape(cast(finite, FLOAT32), (1,))


def _histogram_dtypes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    outputs[0].learn_dtype(INT64)
    tie_dtypes(*inputs, outputs[1])


@operator(
    "_histogram",
    dtypes=_histogram_dtypes,
    outputs=lambda _: ["output0", "output1"],
    takes_optional=lambda settings: settings.bin_cnt is None,
)
def count_in_bins(
    data: Value,
    bins: Value | None = None,
    *,
    bin_cnt: Count | None = None,
    range: Floats | None = None,
) -> list[Value]:
    if bins is None:
        assert bin_cnt is not None
        ends = range or ()
        fits = len(ends) == 2 and -math.inf < ends[0] <= ends[1] < math.inf
        require(fits, f"range must be two finite numbers, the lower first, not {range}")
        bins = even_edges(ends[0], ends[1], bin_cnt, data.dtype)
    return [histogram(data, bins), StopGradient()(bins)]
