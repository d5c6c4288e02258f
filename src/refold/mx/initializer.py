"""`mx.init`: first values for parameters, chosen by their names."""

from __future__ import annotations

import json
import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from refold.errors import Error
from refold.mx.compat.messages import require_one_of
from refold.mx.formats.files import FileName
from refold.mx.ndarray.creation import load
from refold.mx.ndarray.ndarray import NDArray, require_like
from refold.mx.random import next_key
from refold.mx.recurrent.packing import Packing
from refold.mx.registry import Registry

__all__ = [
    "Bilinear",
    "Constant",
    "FusedRNN",
    "InitDesc",
    "Initializer",
    "LSTMBias",
    "Load",
    "MSRAPrelu",
    "Mixed",
    "Normal",
    "One",
    "Orthogonal",
    "Uniform",
    "Xavier",
    "Zero",
    "alias",
    "create",
    "register",
]

# The method for each ending of a name.
_BY_ENDING = {
    ("weight", "parameters"): "_init_weight",
    ("bias",): "_init_bias",
    ("gamma",): "_init_gamma",
    ("beta",): "_init_beta",
    ("min", "moving_mean", "running_mean", "moving_inv_var", "moving_avg"): "_init_zero",
    ("max", "moving_var", "running_var"): "_init_one",
}


class InitDesc(str):
    """A parameter's name, with its attributes and the initializer of the model."""

    attrs: Mapping[str, str]
    global_init: Any

    def __new__(
        cls, name: str, attrs: Mapping[str, str] | None = None, global_init: Any = None
    ) -> Self:
        self = super().__new__(cls, name)
        self.attrs, self.global_init = attrs or {}, global_init
        return self


def _generator() -> np.random.Generator:
    return np.random.default_rng(next_key())


class Initializer:
    """Fills an array when called with `(name, array)`. A subclass writes `_init_weight`, and passes
    its keywords on so that `dumps` can describe it."""

    _print_func: Callable[[NDArray], Any] | None = None

    def __init__(self, **kwargs: Any) -> None:
        self._kwargs = kwargs

    def set_verbosity(
        self, verbose: bool = False, print_func: Callable[[NDArray], Any] | None = None
    ) -> Self:
        """Logs a statistic of each array that it fills: by default, the root mean square."""
        chosen = print_func or (lambda array: np.sqrt(np.mean(np.square(array))))
        self._print_func = chosen if verbose else None
        return self

    def dumps(self) -> str:
        return json.dumps([type(self).__name__.lower(), self._kwargs], default=_as_list)

    def __call__(self, desc: str, arr: NDArray) -> None:
        desc = desc if isinstance(desc, InitDesc) else InitDesc(desc)
        desc.global_init = desc.global_init or self
        if own := desc.attrs.get("__init__"):
            create(own)._init_weight(desc, arr)
        else:
            methods = (name for endings, name in _BY_ENDING.items() if desc.endswith(endings))
            getattr(self, next(methods, "_init_default"))(desc, arr)
        if self._print_func:
            logging.info("Initialized %s: %s", desc, self._print_func(arr))

    def _init_weight(self, name: Any, arr: NDArray) -> None:
        raise NotImplementedError

    def _init_zero(self, name: str, arr: NDArray) -> None:
        arr[...] = 0

    def _init_one(self, name: str, arr: NDArray) -> None:
        arr[...] = 1

    _init_bias = _init_beta = _init_zero
    _init_gamma = _init_one

    def _init_bilinear(self, name: str, arr: NDArray) -> None:
        height, width = arr.shape[-2:]
        factor = math.ceil(width / 2)
        centre = factor - (1 + factor % 2) / 2
        rows, columns = (1 - abs(np.arange(size) - centre) / factor for size in (height, width))
        arr[...] = np.outer(rows, columns)

    def _init_default(self, name: str, arr: NDArray) -> None:
        raise Error(
            f"cannot tell how to initialize {str(name)!r}, since it does not end in weight, bias, "
            "gamma or beta; give its variable an `init`, or if it is an input, list it in "
            "data_names or label_names"
        )


def _as_list(values: Any) -> Any:
    return np.asarray(values).tolist()


_INITIALIZERS = Registry(Initializer, "initializer")
register, alias, create = _INITIALIZERS.register, _INITIALIZERS.alias, _INITIALIZERS.create


@register
@alias("zeros")
class Zero(Initializer):
    _init_weight = Initializer._init_zero


@register
@alias("ones")
class One(Initializer):
    _init_weight = Initializer._init_one


@register
class Constant(Initializer):
    """Fills with a number, or an array that broadcasts."""

    def __init__(self, value: Any) -> None:
        super().__init__(value=value)
        self.value = value

    def dumps(self) -> str:
        # As in MXNet, `_kwargs` holds plain numbers from now on. Doing so sooner would copy every
        # large constant into lists.
        self._kwargs["value"] = _as_list(self.value)
        return super().dumps()

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[...] = self.value


@register
class Uniform(Initializer):
    """Draws uniformly between -`scale` and `scale`."""

    def __init__(self, scale: float = 0.07) -> None:
        super().__init__(scale=scale)
        self.scale = scale

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[...] = (_generator().random(arr.shape, np.float32) * 2 - 1) * self.scale


@register
class Normal(Initializer):
    """Draws from a normal distribution with mean 0 and standard deviation `sigma`."""

    def __init__(self, sigma: float = 0.01) -> None:
        super().__init__(sigma=sigma)
        self.sigma = sigma

    def _init_weight(self, name: str, arr: NDArray) -> None:
        arr[...] = _generator().standard_normal(arr.shape, np.float32) * self.sigma


@register
class Orthogonal(Initializer):
    """Draws orthogonal rows, or columns if those are fewer, of length `scale`."""

    def __init__(self, scale: float = 1.414, rand_type: str = "uniform") -> None:
        super().__init__(scale=scale, rand_type=rand_type)
        self.scale, self.rand_type = scale, rand_type

    def _init_weight(self, name: str, arr: NDArray) -> None:
        shape = len(arr), arr.size // len(arr)
        generator = _generator()
        draws = {"uniform": (generator.uniform, -1), "normal": (generator.normal, 0)}
        draw, first = _choice(draws, self.rand_type, "rand_type")
        left, _, right = np.linalg.svd(draw(first, 1, shape), full_matrices=False)
        arr[...] = self.scale * (left if left.shape == shape else right).reshape(arr.shape)


def _choice(choices: Mapping[str, Any], chosen: str, what: str) -> Any:
    require_one_of(chosen, choices, what, Error)
    return choices[chosen]


@register
class Xavier(Initializer):
    """Draws from a uniform or gaussian distribution, with scale sqrt(`magnitude` / fan)."""

    def __init__(
        self, rnd_type: str = "uniform", factor_type: str = "avg", magnitude: float = 3
    ) -> None:
        super().__init__(rnd_type=rnd_type, factor_type=factor_type, magnitude=magnitude)
        self.rnd_type, self.factor_type, self.magnitude = rnd_type, factor_type, float(magnitude)

    def _init_weight(self, name: str, arr: NDArray) -> None:
        if arr.ndim < 2:
            raise Error(f"Xavier needs 2 or more dimensions, but {str(name)!r} is {arr.shape}")
        fan_out, fan_in = (size * math.prod(arr.shape[2:]) for size in arr.shape[:2])
        fans = {"avg": (fan_in + fan_out) / 2, "in": fan_in, "out": fan_out}
        scale = math.sqrt(self.magnitude / _choice(fans, self.factor_type, "factor_type"))
        kind = _choice({"uniform": Uniform, "gaussian": Normal}, self.rnd_type, "rnd_type")
        kind(scale)._init_weight(name, arr)


@register
class MSRAPrelu(Xavier):
    """Keeps the variance through rectifiers whose negative side has `slope`."""

    def __init__(self, factor_type: str = "avg", slope: float = 0.25) -> None:
        super().__init__("gaussian", factor_type, 2 / (1 + slope**2))
        self._kwargs = {"factor_type": factor_type, "slope": slope}


@register
class Bilinear(Initializer):
    """The kernel with which a deconvolution interpolates."""

    _init_weight = Initializer._init_bilinear


@register
class LSTMBias(Initializer):
    """Fills an LSTM's bias with 0, and the forget gate's part with `forget_bias`."""

    def __init__(self, forget_bias: float = 1.0) -> None:
        super().__init__(forget_bias=forget_bias)
        self.forget_bias = forget_bias

    def _init_weight(self, name: str, arr: NDArray) -> None:
        gate = len(arr) // 4
        arr[...] = 0
        arr[gate : 2 * gate] = self.forget_bias


@register
class FusedRNN(Initializer):
    """Fills each weight in a fused RNN's parameters with `init`, or the model's initializer."""

    def __init__(
        self,
        init: Initializer | str | None,
        num_hidden: int,
        num_layers: int,
        mode: str,
        bidirectional: bool = False,
        forget_bias: float = 1.0,
    ) -> None:
        self._init = None if init is None else create(init)
        self._packing = Packing("", mode, num_hidden, num_layers, bidirectional)
        self._forget_bias = forget_bias
        super().__init__(
            init=self._init.dumps() if self._init else None,
            num_hidden=num_hidden,
            num_layers=num_layers,
            mode=mode,
            bidirectional=bidirectional,
            forget_bias=forget_bias,
        )

    def _init_weight(self, name: InitDesc, arr: NDArray) -> None:
        for part, view in self._packing.views(arr).items():
            if part.endswith("_f_bias"):
                view[...] = self._forget_bias
            else:
                (self._init or name.global_init)(InitDesc(part, None, name.global_init), view)


class Load:
    """Takes values from a parameter file or a dict, and the rest from `default_init`."""

    def __init__(
        self,
        param: FileName | Mapping[str, NDArray],
        default_init: Any = None,
        verbose: bool = False,
    ) -> None:
        given = param if isinstance(param, Mapping) else load(param)
        self.param = {re.sub("^(arg|aux):", "", name): array for name, array in given.items()}
        self.default_init, self.verbose = default_init, verbose

    def __call__(self, name: str, arr: NDArray) -> None:
        if name in self.param:
            require_like(arr, self.param[name].shape, f"the loaded parameter {str(name)!r}")
            arr[...] = self.param[name]
        elif self.default_init is None:
            raise Error(f"{str(name)!r} is not among the loaded parameters; give a default_init")
        else:
            self.default_init(name, arr)
        if self.verbose:
            logging.info(
                "Initialized %s by %s", name, "loading" if name in self.param else "default"
            )


class Mixed:
    """Uses the initializer of the first pattern that matches the start of a name."""

    def __init__(self, patterns: Sequence[str], initializers: Sequence[Any]) -> None:
        if len(patterns) != len(initializers):
            raise Error(f"got {len(patterns)} patterns for {len(initializers)} initializers")
        self.map = list(zip(map(re.compile, patterns), initializers, strict=True))

    def __call__(self, name: str, arr: NDArray) -> None:
        for pattern, initializer in self.map:
            if pattern.match(name):
                initializer(name, arr)
                return
        raise Error(f"no pattern matches {str(name)!r}; end the patterns with '.*'")
