"""The functions of `mx.sym`, `mx.nd` and the namespaces inside them, made alike for both."""

import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refold.errors import Error
from refold.mx.calls.operands import Operand, operator_functions
from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.util import is_np_shape

Functions = dict[str, Callable[..., Any]]


def top_level(kind: type[Operand]) -> Functions:
    """Returns the functions that `mx.sym` or `mx.nd` holds directly."""
    written_here: Functions = {"split_v2": _split_v2, "eye": partial(_eye, kind)}
    written_here["histogram"] = partial(histogram, kind)
    return operator_functions(kind, internal=False) | written_here


def prefixed(kind: type[Operand], prefix: str) -> Functions:
    """Returns the operators whose names have `prefix`, by their names without it."""
    return {
        name.removeprefix(prefix): call
        for name, call in operator_functions(kind, internal=True).items()
        if name.startswith(prefix)
    }


def _split_v2(ary: Operand, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(ary, Operand):
        raise Error(f"split_v2 takes a Symbol or an NDArray, not {type(ary).__name__}")
    return ary.split_v2(*args, **kwargs)


def commutative(kind: type[Operand], name: str) -> Callable[[Any, Any], Any]:
    """Returns a function of two operands, one of which may be a number."""

    def call(lhs: Any, rhs: Any) -> Any:
        array, other = (lhs, rhs) if isinstance(lhs, Operand) else (rhs, lhs)
        if isinstance(other, Operand):
            return kind._call(f"broadcast_{name}" if kind._broadcasts else f"_{name}", array, other)
        return kind._call(f"_{name}_scalar", array, scalar=other)

    return call


def _eye(kind: type[Operand], N: int, M: int = 0, k: int = 0, **kwargs: Any) -> Any:
    return kind._call("_eye", N, M, k, **kwargs)


def histogram(kind: type[Operand], a: Any, bins: Any = 10, range: Any = None, **kwargs: Any) -> Any:
    if isinstance(bins, kind):
        return kind._call("_histogram", a, bins, **kwargs)
    if not isinstance(bins, numbers.Integral) or range is None:
        raise InvalidValue(
            f"histogram takes the edges as {kind.__name__}, or a number of bins and their range"
        )
    return kind._call("_histogram", a, bin_cnt=bins, range=range, **kwargs)


class Samplers:
    """`mx.nd.random` or `mx.sym.random`. The parameters of a distribution are all numbers, or all
    arrays: then `shape` is that of the draws for each of their elements."""

    def __init__(self, kind: type[Operand]) -> None:
        self._kind = kind

    def functions(self) -> Functions:
        like = prefixed(self._kind, "_random_")
        own = {name: getattr(self, name) for name in vars(Samplers) if not name.startswith("_")}
        del own["functions"]
        return {name: call for name, call in like.items() if name.endswith("_like")} | own

    def _draw(self, name: str, parameters: tuple[Any, ...], /, *rest: Any, **kwargs: Any) -> Any:
        """Draws from a distribution. `rest` has whichever of shape, dtype, ctx and out were given
        by position."""
        kwargs |= dict(zip(("shape", "dtype", "ctx", "out"), rest, strict=False))
        kwargs = {key: value for key, value in kwargs.items() if value is not None}
        arrays = [isinstance(parameter, Operand) for parameter in parameters]
        if any(arrays):
            if not all(arrays):
                raise FailedCheck(f"the parameters of {name} must be all numbers or all arrays")
            kwargs.pop("ctx", None)
            return self._kind._call(f"_sample_{name}", *parameters, **kwargs)
        if np.size(kwargs.get("shape", 1)) == 0 and not is_np_shape():
            del kwargs["shape"]
        if "out" in kwargs:
            kwargs = {"shape": kwargs["out"].shape, "dtype": kwargs["out"].dtype} | kwargs
        return self._kind._call(f"_random_{name}", *parameters, **kwargs)

    def uniform(self, low: Any = 0, high: Any = 1, *rest: Any, **kwargs: Any) -> Any:
        return self._draw("uniform", (low, high), *rest, **kwargs)

    def normal(self, loc: Any = 0, scale: Any = 1, *rest: Any, **kwargs: Any) -> Any:
        return self._draw("normal", (loc, scale), *rest, **kwargs)

    def randn(self, *shape: int, **kwargs: Any) -> Any:
        return self.normal(shape=shape or None, **kwargs)

    def randint(self, low: int, high: int, *rest: Any, **kwargs: Any) -> Any:
        return self._draw("randint", (int(low), int(high)), *rest, **kwargs)

    def exponential(self, scale: Any = 1, *rest: Any, **kwargs: Any) -> Any:
        return self._draw("exponential", (1 / scale,), *rest, **kwargs)

    def poisson(self, lam: Any = 1, *rest: Any, **kwargs: Any) -> Any:
        return self._draw("poisson", (lam,), *rest, **kwargs)

    def gamma(self, alpha: Any = 1, beta: Any = 1, *rest: Any, **kwargs: Any) -> Any:
        return self._draw("gamma", (alpha, beta), *rest, **kwargs)

    def negative_binomial(self, k: Any = 1, p: Any = 1, *rest: Any, **kwargs: Any) -> Any:
        return self._draw("negative_binomial", (k, p), *rest, **kwargs)

    def generalized_negative_binomial(
        self, mu: Any = 1, alpha: Any = 1, *rest: Any, **kwargs: Any
    ) -> Any:
        return self._draw("generalized_negative_binomial", (mu, alpha), *rest, **kwargs)

    def multinomial(self, data: Any, shape: Any = (), get_prob: bool = False, **kwargs: Any) -> Any:
        return self._kind._call("_sample_multinomial", data, shape, get_prob, **kwargs)

    def shuffle(self, data: Any, **kwargs: Any) -> Any:
        return self._kind._call("_shuffle", data, **kwargs)
