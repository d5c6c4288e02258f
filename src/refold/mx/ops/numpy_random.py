"""The samplers of MXNet 2.0's NumPy mode. Each parameter is an attribute or, if that is None, an
input."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.checks import checked
from refold.ir.composites import Sigmoid, stop_gradient
from refold.ir.dtypes import FLOAT32, FLOAT64, INT64, DType, widened
from refold.ir.elementwise import cast, exp
from refold.ir.graph import Value
from refold.ir.types import Floats, Shape, require
from refold.ir.views import broadcast, full, reshape
from refold.mx.ops.attributes import Settings
from refold.mx.ops.random import signed
from refold.mx.ops.registry import LoweringContext, operator
from refold.mx.ops.relations import derived_dtype, fixed_dtype
from refold.ops import random
from refold.ops.shapes import vector

_NOT_NEGATIVE = ("scale", "sigma", "lam")
_POSITIVE = ("a", "b", "shape", "df", "dfnum", "dfden")
_DRAWN = derived_dtype(lambda settings, *inputs: settings.dtype or FLOAT32)


def _parameter(name: str, given: float | Value, dtype: DType) -> Value:
    """Returns a parameter as a value, and refuses one out of range."""
    if not isinstance(given, Value):
        require(name not in _NOT_NEGATIVE or given >= 0, f"{name} cannot be {given}")
        require(name not in _POSITIVE or given > 0, f"{name} must be above 0, not {given}")
        return full((), given, dtype)
    x = cast(given, dtype)
    if name in _NOT_NEGATIVE:
        return checked(x, x >= 0, f"{name} cannot be {{}}")
    return checked(x, x > 0, f"{name} must be above 0, not {{}}") if name in _POSITIVE else x


def _shape_of_draws(size: Shape | None, *parameters: Shape) -> Shape:
    if size is not None:
        require(min(size, default=0) >= 0, f"size {size} is negative")
        return size
    try:
        return np.broadcast_shapes(*parameters)
    except ValueError:
        raise Error(f"parameters of shapes {parameters} cannot be broadcast together") from None


def _distribution(name: str, draw: Callable[..., Value], keys: str, smooth: bool = False) -> None:
    """Gradients reach the parameters of a `smooth` distribution."""
    names, inputs = keys.split(), ["input1", "input2"][: len(keys.split())]

    def lower(
        *arrays: Value | None,
        size: Shape | None,
        ctx: str,
        dtype: DType | None,
        run: LoweringContext,
        **numbers: float | None,
    ) -> Value:
        dtype, pending = dtype or FLOAT32, list(filter(None, arrays))
        require(dtype.kind == "f" or name == "poisson", f"can only draw floats, not {dtype}")
        wide = widened(dtype) if dtype.kind == "f" else FLOAT64
        values = [
            _parameter(key, pending.pop(0) if (x := numbers[key]) is None else x, wide)
            for key in names
        ]
        shape = _shape_of_draws(size, *[x.shape for x in values])
        drawn = cast(draw(run, *[broadcast(x, shape) for x in values]), dtype)
        return drawn if smooth else stop_gradient(drawn)

    def given_as_arrays(settings: Settings) -> list[str]:
        return inputs[: sum(getattr(settings, key) is None for key in names)]

    attributes: dict[str, tuple[Any, Any]] = dict.fromkeys(names, (float | None, None))
    attributes |= {"size": (Shape | None, None), "ctx": (str, ""), "dtype": (DType | None, None)}
    declare = operator(f"_npi_{name}", dtypes=_DRAWN, named_inputs=given_as_arrays)
    declare(signed(lower, inputs, attributes))


_distribution("uniform", random.uniform, "low high")
_distribution("normal", random.normal, "loc scale", smooth=True)
_distribution("lognormal", lambda *args: exp(random.normal(*args)), "mean sigma", smooth=True)
_distribution("laplace", random.laplace, "loc scale")
_distribution("gumbel", random.gumbel, "loc scale", smooth=True)
_distribution("logistic", random.logistic, "loc scale", smooth=True)
_distribution("exponential", random.waiting_time, "scale", smooth=True)
_distribution("rayleigh", random.rayleigh, "scale", smooth=True)
_distribution("weibull", random.weibull, "a", smooth=True)
_distribution("pareto", random.pareto, "a", smooth=True)
_distribution("powerd", random.power_law, "a")
_distribution("gamma", random.gamma, "shape scale")
_distribution("beta", random.beta, "a b")
_distribution("chisquare", random.chi_square, "df")
_distribution("f", random.variance_ratio, "dfnum dfden")
_distribution("poisson", random.poisson, "lam")


@operator(
    "_npi_bernoulli", dtypes=_DRAWN, takes_optional=lambda s: s.prob is None and s.logit is None
)
def bernoulli(
    input1: Value | None = None,
    *,
    prob: float | None = None,
    logit: float | None = None,
    size: Shape | None = None,
    ctx: str = "",
    dtype: DType | None = None,
    is_logit: bool = False,
    run: LoweringContext,
) -> Value:
    x = cast(input1, FLOAT32) if input1 else full((), (logit if is_logit else prob) or 0, FLOAT32)
    x = Sigmoid()(x) if is_logit else checked(x, (x >= 0) & (x <= 1), "prob cannot be {}")
    shape = _shape_of_draws(size, x.shape)
    return cast(run.uniform(shape) < broadcast(x, shape), dtype or FLOAT32)


@operator("_npi_choice", dtypes=fixed_dtype(INT64), takes_optional=lambda s: s.weighted)
def choice(
    input1: Value | None = None,
    *,
    a: int,
    size: Shape = (),
    ctx: str = "",
    replace: bool = True,
    weighted: bool = False,
    run: LoweringContext,
) -> Value:
    count = math.prod(_shape_of_draws(size))
    require(a > 0 and (replace or count <= a), f"cannot choose {count} of {a}")
    require(input1 is None or input1.shape == (a,), f"p must have shape ({a},)")
    return reshape(random.choices(run, a, count, input1, replace), size)


@operator("_npi_multinomial", dtypes=fixed_dtype(INT64), takes_optional=lambda s: s.pvals is None)
def multinomial(
    a: Value | None = None,
    *,
    n: int,
    pvals: Floats | None = None,
    size: Shape | None = None,
    run: LoweringContext,
) -> Value:
    chances, shape = a or vector(pvals or (), FLOAT64), _shape_of_draws(size, ())
    require(
        chances.rank == 1 and chances.size > 0 and n >= 0, "needs trials, and a list of chances"
    )
    return reshape(random.outcome_counts(run, n, chances, math.prod(shape)), (*shape, chances.size))


@operator("_npi_multivariate_normal")
def multivariate_normal(
    mean: Value, cov: Value, *, size: Shape | None = None, run: LoweringContext
) -> Value:
    fits = mean.rank > 0 and cov.shape[-2:] == mean.shape[-1:] * 2
    require(fits, "cov must have a row and a column for each element of the mean")
    shape = (*(size or ()), *_shape_of_draws(None, mean.shape, cov.shape[:-1]))
    return random.correlated_normal(run, broadcast(mean, shape), cov)
