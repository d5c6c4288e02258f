"""`mx.np.random`. A parameter may be a number or an array, and arrays broadcast against `size`."""

from inspect import Parameter, Signature
from typing import Any

from refold.ir.dtypes import INT64
from refold.mx import random as _generator
from refold.mx.compat.dtypes import as_dtype
from refold.mx.compat.exceptions import InvalidValue, raising
from refold.mx.numpy.creation import arange
from refold.mx.numpy.multiarray import (
    NUMBER,
    alike,
    apply,
    dtype_or_default,
    operand,
    placed,
    plain,
    sizes,
)
from refold.mx.numpy.shaping import take

__all__ = [
    "beta",
    "chisquare",
    "choice",
    "exponential",
    "f",
    "gamma",
    "gumbel",
    "laplace",
    "logistic",
    "lognormal",
    "multinomial",
    "multivariate_normal",
    "normal",
    "pareto",
    "permutation",
    "poisson",
    "power",
    "rand",
    "randint",
    "randn",
    "random",
    "rayleigh",
    "seed",
    "shuffle",
    "standard_normal",
    "uniform",
    "weibull",
]


@placed
def seed(seed_state: int, device: Any = "all") -> None:
    _generator.seed(seed_state, device)


def draw(name: str, parameters: dict[str, Any], size: Any, device: Any, **attrs: Any) -> Any:
    """Calls a sampler. A parameter that is an array becomes an input, and its attribute None."""
    numbers = {key: float(x) if isinstance(x, NUMBER) else None for key, x in parameters.items()}
    arrays = [operand(parameters[key]) for key, number in numbers.items() if number is None]
    size = None if size is None else sizes(size)
    with raising(InvalidValue):
        drawn = apply(f"_npi_{name}", *arrays, size=size, ctx=device, **numbers, **attrs)
    return drawn.to_device(device) if arrays and device else drawn


def _sampler(name: str, op: str = "", has_dtype: bool = False, **parameters: Any) -> Any:
    """Returns the function for a distribution, given the default of each of its parameters."""
    others = ("size", "dtype", "device", "out") if has_dtype else ("size", "device", "out")
    defaults = parameters | dict.fromkeys(others)
    kind = Parameter.POSITIONAL_OR_KEYWORD
    signature = Signature([Parameter(key, kind, default=x) for key, x in defaults.items()])

    def sample(*args: Any, **kwargs: Any) -> Any:
        given = defaults | signature.bind(*args, **kwargs).arguments
        if has_dtype:
            given["dtype"] = dtype_or_default(given["dtype"])
        return draw(op or name, {key: given.pop(key) for key in parameters}, **given)

    sample.__name__ = sample.__qualname__ = name
    sample.__signature__ = signature  # type: ignore[attr-defined]
    return placed(sample)


_NEEDED = Parameter.empty

uniform = _sampler("uniform", has_dtype=True, low=0.0, high=1.0)
normal = _sampler("normal", has_dtype=True, loc=0.0, scale=1.0)
laplace = _sampler("laplace", has_dtype=True, loc=0.0, scale=1.0)
gamma = _sampler("gamma", has_dtype=True, shape=_NEEDED, scale=1.0)
beta = _sampler("beta", has_dtype=True, a=_NEEDED, b=_NEEDED)
chisquare = _sampler("chisquare", has_dtype=True, df=_NEEDED)
lognormal = _sampler("lognormal", has_dtype=True, mean=0.0, sigma=1.0)
poisson = _sampler("poisson", has_dtype=True, lam=1.0)
f = _sampler("f", dfnum=_NEEDED, dfden=_NEEDED)
gumbel = _sampler("gumbel", loc=0.0, scale=1.0)
logistic = _sampler("logistic", loc=0.0, scale=1.0)
exponential = _sampler("exponential", scale=1.0)
rayleigh = _sampler("rayleigh", scale=1.0)
pareto = _sampler("pareto", a=_NEEDED)
power = _sampler("power", "powerd", a=_NEEDED)
weibull = _sampler("weibull", a=_NEEDED)


def rand(*size: Any, **kwargs: Any) -> Any:
    return uniform(size=size, **kwargs)


def randn(*size: Any, **kwargs: Any) -> Any:
    return normal(size=size, **kwargs)


def random(size: Any = None) -> Any:
    return uniform(size=size)


def standard_normal(size: Any = None) -> Any:
    return normal(size=size)


@placed
def randint(
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    low, high = (0, int(low)) if high is None else (int(low), int(high))
    shape, dtype = () if size is None else sizes(size), INT64 if dtype is None else as_dtype(dtype)
    drawn = apply("_random_randint", low=low, high=high, shape=shape or 1, dtype=dtype, ctx=device)
    return drawn if shape and out is None else apply("_np_reshape", drawn, newshape=shape, out=out)


@placed
def choice(
    a: Any,
    size: Any = None,
    replace: bool = True,
    p: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    is_count = isinstance(a, NUMBER)
    count, weights = int(a) if is_count else len(a), [] if p is None else [operand(p)]
    attrs = {"a": count, "size": () if size is None else sizes(size), "replace": replace}
    attrs |= {"weighted": p is not None, "ctx": device, "out": out if is_count else None}
    with raising(InvalidValue):
        chosen = apply("_npi_choice", *weights, **attrs)
    return chosen if is_count else take(a, chosen, 0, out=out)


def multinomial(n: Any, pvals: Any, size: Any = None) -> Any:
    """Counts the outcomes of `n` trials. The last outcome has the chance that the others leave."""
    attrs = {"n": int(n), "size": None if size is None else sizes(size)}
    if isinstance(pvals, list | tuple):
        return apply("_npi_multinomial", pvals=tuple(map(float, pvals)), **attrs)
    return apply("_npi_multinomial", operand(pvals), **attrs)


def multivariate_normal(mean: Any, cov: Any, size: Any = None) -> Any:
    size = None if size is None else sizes(size)
    return apply("_npi_multivariate_normal", *alike(mean, cov), size=size)


def permutation(x: Any) -> Any:
    return apply("_shuffle", arange(plain(x), dtype=INT64) if isinstance(x, NUMBER) else operand(x))


def shuffle(x: Any) -> None:
    """Shuffles an array in place, along its first axis."""
    apply("_shuffle", x, out=x)
