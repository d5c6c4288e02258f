"""Reducing, searching and sorting along axes."""

from collections.abc import Callable
from typing import Any

from refold.ir.dtypes import INT64
from refold.mx.compat.exceptions import Unimplemented
from refold.mx.numpy.multiarray import NUMBER, apply, dtype_or_none, operand, plain


def _typed(name: str) -> Callable[..., Any]:
    op = f"_npi_{name}"

    def call(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = None,
    ) -> Any:
        if where is not None and where is not True:
            raise Unimplemented(f"{name} takes no `where`; choose the elements with np.where first")
        dtype, keeps = dtype_or_none(dtype), bool(keepdims)
        return apply(
            op, operand(a), axis=axis, dtype=dtype, keepdims=keeps, initial=initial, out=out
        )

    call.__name__ = call.__qualname__ = name
    return call


def _untyped(name: str) -> Callable[..., Any]:
    op = f"_npi_{name}"

    def call(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
        return apply(op, operand(a), axis=axis, keepdims=bool(keepdims), out=out)

    call.__name__ = call.__qualname__ = name
    return call


def _spread(name: str) -> Callable[..., Any]:
    def call(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: int = 0,
        keepdims: Any = False,
        correction: int = 0,
    ) -> Any:
        attrs = {"dtype": dtype_or_none(dtype), "ddof": ddof or correction, "out": out}
        return apply(f"_npi_{name}", operand(a), axis=axis, keepdims=bool(keepdims), **attrs)

    call.__name__ = call.__qualname__ = name
    return call


def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    return apply("_npi_cumsum", operand(a), axis=axis, dtype=dtype_or_none(dtype), out=out)


def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, out: Any = None
) -> Any:
    given = [operand(a)] if weights is None else [operand(a), operand(weights, a)]
    attrs = {"axis": axis, "returned": returned, "weighted": weights is not None, "out": out}
    results = apply("_npi_average", *given, **attrs)
    return tuple(results) if returned else results


def sort(
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    descending: bool = False,
    stable: bool = True,
) -> Any:
    """Sorts into a new array. It is always stable, so `kind` changes nothing."""
    return apply("sort", operand(a), axis=axis, is_ascend=not descending)


def msort(a: Any) -> Any:
    return sort(a, 0)


def argsort(
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    descending: bool = False,
    stable: bool = True,
) -> Any:
    return apply("argsort", operand(a), axis=axis, is_ascend=not descending, dtype=INT64)


def percentile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: Any = None,
    interpolation: str = "linear",
    keepdims: bool = False,
    method: str | None = None,
) -> Any:
    attrs = {"axis": axis, "interpolation": method or interpolation, "keepdims": keepdims}
    if isinstance(q, NUMBER):
        return apply("_npi_percentile", operand(a), q_scalar=plain(q), out=out, **attrs)
    return apply("_npi_percentile", operand(a), operand(q, a), out=out, **attrs)


def quantile(a: Any, q: Any, *args: Any, **kwargs: Any) -> Any:
    return percentile(a, (q if isinstance(q, NUMBER) else operand(q, a)) * 100, *args, **kwargs)


def median(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: Any = None, keepdims: bool = False
) -> Any:
    return percentile(a, 50, axis, out, keepdims=keepdims)


FUNCTIONS = {name: _typed(name) for name in ("sum", "prod", "mean")}
FUNCTIONS |= {name: _untyped(name) for name in ("max", "min", "any", "all", "argmax", "argmin")}
FUNCTIONS |= {name: _spread(name) for name in ("std", "var")}
FUNCTIONS |= {f.__name__: f for f in (argsort, msort, sort, average, cumsum)}
FUNCTIONS |= {f.__name__: f for f in (median, percentile, quantile)}
_SYNONYMS = {"amax": "max", "amin": "min", "product": "prod", "sometrue": "any", "alltrue": "all"}
FUNCTIONS |= {other: FUNCTIONS[name] for other, name in _SYNONYMS.items()}
