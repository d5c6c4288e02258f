"""Random operators. Each distribution comes in up to three forms: with numbers for parameters and
a shape, with numbers and the shape of an input, and with arrays for parameters. Its density is
an operator too."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from refold.ir.composites import stop_gradient
from refold.ir.dtypes import FLOAT32, FLOAT64, INT32, DType, widened
from refold.ir.elementwise import cast, exp, log
from refold.ir.graph import Value
from refold.ir.indexing import gather
from refold.ir.types import Shape, replaced, require
from refold.ir.views import broadcast, full, reshape
from refold.mx.ops.attributes import Settings
from refold.mx.ops.creation import declared_shape
from refold.mx.ops.indexing import numbered
from refold.mx.ops.registry import LoweringContext, operator
from refold.mx.ops.relations import Slots, derived_dtype, same_shape, tie_dtypes, tie_shapes
from refold.ops import densities, random


class _Statistic(NamedTuple):
    number: str  # its name as an attribute
    array: str  # and as an input
    default: float = 1
    least: float = 0
    most: float = math.inf
    positive: bool = False  # 0 itself is refused


def _require_allowed(parameter: _Statistic, value: float) -> None:
    name = parameter.number
    require(value >= parameter.least, f"{name} must be at least {parameter.least}, not {value}")
    require(value <= parameter.most, f"{name} must be at most {parameter.most}, not {value}")
    require(value > 0 or not parameter.positive, f"{name} must be above 0, not {value}")


def signed(
    lowering: Callable[..., Value], inputs: list[str], attributes: dict[str, tuple[Any, Any]]
) -> Callable[..., Value]:
    """Declares the inputs of a generic lowering, and each attribute's type and default."""
    entry = inspect.Parameter
    if "run" in inspect.signature(lowering).parameters:
        attributes = attributes | {"run": (LoweringContext, None)}
    entries = [entry(name, entry.POSITIONAL_OR_KEYWORD) for name in inputs]
    for name, (kind, default) in attributes.items():
        entries.append(entry(name, entry.KEYWORD_ONLY, default=default, annotation=kind))
    lowering.__signature__ = inspect.Signature(entries)  # type: ignore[attr-defined]
    return lowering


def _result_dtype(settings: Settings, given: DType = FLOAT32, *others: DType) -> DType:
    return _or_else(settings.dtype, given if given.kind == "f" else FLOAT32)


def _or_else(dtype: DType | None, usual: DType) -> DType:
    return usual if dtype is None else dtype


def _made_shape(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    if settings.shape is not None:
        declared_shape(settings, inputs, outputs)


_MADE: dict[str, Any] = {"shapes": _made_shape, "inferred_shape": True}


def _density(name: str, *parameters: str, event_rank: int = 0) -> None:
    """One draw has `event_rank` axes. The samples may have one more axis than the parameters,
    before those."""

    def lower(sample: Value, *arrays: Value, is_log: bool) -> Value:
        require(sample.dtype.kind == "f", f"needs floats, not {sample.dtype}")
        shape = given = arrays[0].shape
        if sample.rank > len(given):
            at = len(given) - event_rank
            shape = (*given[:at], 1, *given[at:])
        drawn = replaced(sample.shape, sample.rank - event_rank - 1, 1)
        fits = sample.rank >= event_rank and shape in (sample.shape, drawn)
        require(fits, "needs a row of samples for each set of parameters")
        wide = [cast(x, FLOAT64) for x in (sample, *[reshape(x, shape) for x in arrays])]
        logarithm = getattr(densities, name)(*wide)
        logarithm = reshape(logarithm, sample.shape[: sample.rank - event_rank] or (1,))
        return cast(logarithm if is_log else exp(logarithm), sample.dtype)

    operator(
        f"_random_pdf_{name}",
        f"random_pdf_{name}",
        shapes=lambda _, ins, outs: tie_shapes(*ins[1:]),
    )(signed(lower, ["sample", *parameters], {"is_log": (bool, False)}))


def _distribution(
    name: str, draw: Callable[..., Value], *parameters: _Statistic, aliases: tuple[str, ...] = ()
) -> None:
    def drawn(run: LoweringContext, values: list[Value], shape: Shape, dtype: DType) -> Value:
        require(dtype.kind == "f", f"can only draw floats, not {dtype}")
        wide = [broadcast(cast(x, widened(dtype)), shape) for x in values]
        return stop_gradient(cast(draw(run, *wide), dtype))

    def from_numbers(
        *,
        shape: Shape | None,
        dtype: DType | None,
        run: LoweringContext,
        ctx: str = "",
        **given: float,
    ) -> Value:
        for parameter in parameters:
            _require_allowed(parameter, given[parameter.number])
        if "low" in given:
            low, high = given["low"], given["high"]
            require(low <= high, f"high must be at least low, but they are {high} and {low}")
        require(min(shape or (), default=0) >= 0, f"shape {shape} has a negative size")
        values = [full((), given[parameter.number], FLOAT64) for parameter in parameters]
        return drawn(run, values, (1,) if shape is None else shape, _or_else(dtype, FLOAT32))

    def like(data: Value, *, run: LoweringContext, **given: Any) -> Value:
        return from_numbers(shape=data.shape, dtype=data.dtype, run=run, **given)

    def from_arrays(
        *arrays: Value, shape: Shape, dtype: DType | None, run: LoweringContext
    ) -> Value:
        require(min(shape, default=0) >= 0, f"shape {shape} has a negative size")
        values = [reshape(x, x.shape + (1,) * len(shape)) for x in arrays]
        dtype = _result_dtype(Settings({"dtype": dtype}), arrays[0].dtype)
        return drawn(run, values, arrays[0].shape + shape, dtype)

    numbers: dict[str, tuple[Any, Any]] = {p.number: (float, p.default) for p in parameters}
    typed = {"dtype": (DType | None, None)}
    made = numbers | {"shape": (Shape | None, None), "ctx": (str, "")} | typed
    dtypes = derived_dtype(_result_dtype)
    operator(f"_random_{name}", f"random_{name}", *aliases, dtypes=dtypes, **_MADE)(
        signed(from_numbers, [], made)
    )
    operator(f"_random_{name}_like", shapes=same_shape)(signed(like, ["data"], numbers))
    operator(
        f"_sample_{name}",
        f"sample_{name}",
        shapes=lambda _, ins, outs: tie_shapes(*ins),
        dtypes=dtypes,
    )(signed(from_arrays, [p.array for p in parameters], {"shape": (Shape, ())} | typed))
    _density(name, *[parameter.array for parameter in parameters])


_ANY = -math.inf
_RATE, _ALPHA = _Statistic("lam", "lam"), _Statistic("alpha", "alpha")
_LOW, _HIGH = _Statistic("low", "low", 0, _ANY), _Statistic("high", "high", 1, _ANY)
_MEAN, _DEVIATION = _Statistic("loc", "mu", 0, _ANY), _Statistic("scale", "sigma")

_distribution("uniform", random.uniform, _LOW, _HIGH, aliases=("uniform",))
_distribution("normal", random.normal, _MEAN, _DEVIATION, aliases=("normal",))
_distribution("exponential", random.exponential, _RATE._replace(positive=True))
_distribution("poisson", random.poisson, _RATE)
_distribution(
    "gamma", random.gamma, _ALPHA._replace(positive=True), _Statistic("beta", "beta", positive=True)
)
_distribution(
    "negative_binomial",
    random.negative_binomial,
    _Statistic("k", "k"),
    _Statistic("p", "p", most=1, positive=True),
)
_distribution(
    "generalized_negative_binomial",
    random.generalized_negative_binomial,
    _Statistic("mu", "mu"),
    _ALPHA,
)
_density("dirichlet", "alpha", event_rank=1)


@operator(
    *("_random_randint", "random_randint"),
    dtypes=derived_dtype(lambda settings: _or_else(settings.dtype, INT32)),
    **_MADE,
)
def randint(
    *,
    low: int,
    high: int,
    shape: Shape | None = None,
    ctx: str = "",
    dtype: DType | None = None,
    run: LoweringContext,
) -> Value:
    require(min(shape or (), default=0) >= 0, f"shape {shape} has a negative size")
    return cast(random.integers(run, low, high, shape or (1,)), _or_else(dtype, INT32))


def _multinomial_dtypes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    outputs[0].learn_dtype(settings.dtype)
    tie_dtypes(*inputs, *outputs[1:])


@operator(
    *("_sample_multinomial", "sample_multinomial"),
    dtypes=_multinomial_dtypes,
    outputs=lambda settings: ["output0", "output1"] if settings.get_prob else ["output"],
)
def multinomial(
    data: Value,
    *,
    shape: Shape = (),
    get_prob: bool = False,
    dtype: DType = INT32,
    run: LoweringContext,
) -> list[Value]:
    require(data.rank > 0 and min(shape, default=0) >= 0, "needs probabilities, and a shape")
    rows, classes, draws = math.prod(data.shape[:-1]), data.shape[-1], math.prod(shape)
    chosen = random.categorical(run, reshape(data, (rows, classes)), draws)
    chances = gather(reshape(data, (rows, classes, 1)), chosen, 1)
    drawn = numbered(chosen, classes, dtype)
    results = [drawn, log(chances)] if get_prob else [drawn]
    return [reshape(x, data.shape[:-1] + shape or (1,)) for x in results]


@operator("_shuffle", "shuffle", shapes=same_shape)
def shuffle(data: Value, *, run: LoweringContext) -> Value:
    return random.shuffled(run, data)
