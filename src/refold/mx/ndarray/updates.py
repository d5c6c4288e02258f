"""The optimizer steps that scripts call by hand. Each changes its states in place, and gives the
next weight in `out` or in a new array.

An `mp_` form works on one more array, the weight in float32. A `multi_` form takes the arrays of
several weights in a row, and a list for each setting that ends in "s".
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature
from itertools import chain
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.elementwise import sqrt
from refold.ir.graph import Graph, Value, parameter
from refold.mx.context import cpu
from refold.mx.imperative.links import without_gradient
from refold.mx.ndarray.ndarray import NDArray, deliver, require_like
from refold.mx.ndarray.stepping import require_shapes, take_step
from refold.runtime.frame import interrupts_deferred
from refold.runtime.reference import evaluate
from refold.train import optimizers
from refold.train.optimizers import Formula, Hyperparameters, unbiasing
from refold.train.updates import Update

Functions = dict[str, Callable[..., Any]]

_NEEDED = Parameter.empty
_SCALARS = ("r1", "r2")  # norms, which come as arrays of one element
_BOUNDS = {"clip_gradient": "clip", "clip_grad": "clip", "clip_weights": "bound"}
_PLURALS = {"lrs": "lr", "learning_rates": "lr", "wds": "wd", "etas": "eta", "step_count": "t"}


def _arguments(name: str, defaults: Mapping[str, Any], args: Any, kwargs: Any) -> dict[str, Any]:
    kind = Parameter.POSITIONAL_OR_KEYWORD
    known = [Parameter(key, kind, default=None) for key in (*defaults, "out", "name")]
    try:
        given = Signature(known).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise Error(f"{name}: {error}") from None
    found = {"out": None, **defaults} | {key: x for key, x in given.items() if x is not None}
    if missing := [key for key, x in found.items() if x is _NEEDED]:
        raise Error(f"{name} needs {missing[0]!r}")
    found.pop("name", None)
    return found


def _numbers(name: str, settings: Mapping[str, Any]) -> dict[str, float]:
    """Returns the settings as the formulas know them. A negative bound is none."""
    numbers = {"rescale": 1.0, "correction": 1.0}  # the caller corrects Adam's bias
    for key, setting in settings.items():
        try:
            number = float(setting.asscalar() if isinstance(setting, NDArray) else setting)
        except (TypeError, ValueError):
            raise Error(f"{name}: {key} must be a number, not {setting!r}") from None
        is_unbounded = number < 0 and key in (*_BOUNDS, "upper_bound")
        numbers[_BOUNDS.get(key, key.removesuffix("_grad"))] = math.inf if is_unbounded else number
    if "t" in numbers:
        if (step := int(numbers["t"])) < 1:
            raise Error(f"{name}: steps count from 1, but t is {step}")
        corrects = numbers.get("bias_correction", True)
        for i in "12":
            numbers[f"unbias{i}"] = unbiasing(numbers[f"beta{i}"], step) if corrects else 1
    return numbers


def _require_arrays(name: str, arrays: Sequence[Any]) -> None:
    for array in arrays:
        if not isinstance(array, NDArray):
            raise Error(f"{name} works on NDArrays, not on a {type(array).__name__}")


def _undifferentiable(name: str, result: NDArray, inputs: Sequence[NDArray]) -> NDArray:
    """Returns the result, through which a backward pass raises."""
    if not result._is_recorded:
        tracked = [x._tracked for x in inputs]
        result._source = without_gradient(name, result._tracked, tracked).source
    return result


@dataclass(frozen=True)
class _UpdateOperator:
    formula: Formula
    inputs: str  # the names of the arrays that follow the weight
    settings: Mapping[str, Any]  # in MXNet's order, with their defaults

    def arrays(self, master: bool) -> list[str]:
        names = ["weight", *self.inputs.split()]
        return [*names, "weight32"] if master else names

    @interrupts_deferred()
    def step(self, name: str, given: Mapping[str, Any]) -> Any:
        """Takes one step. `given` has the arrays, the settings and `out`."""
        settings, master = dict(given), "weight32" in given
        out, arrays = settings.pop("out"), {key: settings.pop(key) for key in self.arrays(master)}
        _require_arrays(name, list(arrays.values()))
        if out is not None:
            _require_arrays(name, [out])
        settings |= {key: arrays.pop(key) for key in _SCALARS if key in arrays}
        numbers, weight = _numbers(name, settings), arrays.pop("weight")
        exact, (grad, *states) = arrays.pop("weight32", weight), arrays.values()
        form = Update(self.formula, tuple(numbers), exact._type, (exact.shape,) * len(states))
        require_shapes(f"{name}: the weight", form, grad, states)
        for array in (weight, weight if out is None else out):
            require_like(exact, array.shape, f"{name}: the weight and its result")
        moves = self.formula is not optimizers.lamb_direction
        new = exact if moves and (master or out is weight) else exact.detach().copy()
        # Loss scaling has AdamW skip a step by a scale of 0, or one that is not finite.
        if self.formula is not optimizers.adamw or 0 < abs(numbers["rescale"]) < math.inf:
            lazy = bool(numbers.get("lazy_update")) and not master
            take_step(form, new, grad, states, list(numbers.values()), lazy)
        if out is None:
            out = new.astype(weight.dtype) if master and moves else new
        elif out is not new:
            new.copyto(out)
        return out if out is weight else _undifferentiable(name, out, [weight, grad, *states])


def _single(name: str, update: _UpdateOperator, master: bool = False) -> Callable[..., Any]:
    defaults = {**dict.fromkeys(update.arrays(master), _NEEDED), **update.settings}
    return lambda *args, **kwargs: update.step(name, _arguments(name, defaults, args, kwargs))


def _multi(
    name: str, update: _UpdateOperator, master: bool = False, last: str = ""
) -> Callable[..., Any]:
    """Builds the `multi_` form of an operator. `last` names the settings that come as arrays, after
    those of all the weights."""
    keys, trailing = update.arrays(master), last.split()
    counter = "num_tensors" if update.formula is optimizers.lamb else "num_weights"

    @interrupts_deferred()
    def call(*data: NDArray, **kwargs: Any) -> Any:
        _require_arrays(name, data)
        count, spare = divmod(len(data) - len(trailing), len(keys))
        if count < 1 or spare or int(kwargs.pop(counter, count)) != count:
            then = f", then {' and '.join(trailing)}" if trailing else ""
            raise Error(f"{name} takes {', '.join(keys)} for each of {counter}{then}")
        kwargs |= zip(trailing, data[count * len(keys) :], strict=True)
        given = _arguments(name, update.settings, (), kwargs)
        out = given.pop("out")
        columns: dict[str, Any] = {key: data[i :: len(keys)][:count] for i, key in enumerate(keys)}
        columns |= {
            one: _listed(given.pop(many)) for many, one in _PLURALS.items() if many in given
        }
        columns["out"] = (
            [None] * count if out is None else [out] if isinstance(out, NDArray) else out
        )
        for key, column in columns.items():
            if len(column) != count:
                raise Error(f"{name} needs one {key} for each of {count} weights")
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        results = [update.step(name, given | row) for row in rows]
        return out if out is not None else results if count > 1 else results[0]

    return call


def _listed(setting: Any) -> Any:
    return np.ravel(setting.asnumpy() if isinstance(setting, NDArray) else setting)


def _by_lists(name: str, lists: Sequence[str], settings: Sequence[str]) -> Callable[..., Any]:
    """Builds a `multi_` form as `mx.nd.contrib` has it, with a list for each kind of array."""

    def call(*args: Any, **kwargs: Any) -> Any:
        own = {key: kwargs.pop(key) for key in (*lists, *settings, "out", "name") if key in kwargs}
        given = _arguments(name, dict.fromkeys((*lists, *settings), _NEEDED), args, own)
        columns = [given.pop(key) for key in lists]
        if len(set(map(len, columns))) > 1:
            raise Error(f"{name} needs as many of each of {', '.join(lists)}")
        data = list(chain(*zip(*columns, strict=True)))
        if "lamb" in name:
            given["learning_rates"] = given.pop("lrs")
        else:
            data.append(_as_array(given.pop("rescale_grad")))
            kwargs.pop("size", None)
        return INTERNAL[f"_{name}"](*data, **given, **kwargs)

    return call


def _as_array(scale: Any) -> NDArray:
    return (
        scale if isinstance(scale, NDArray) else NDArray._holding(np.array([scale], float), cpu())
    )


def _lamb_phase2(n: Hyperparameters, weight: Value, direction: Value) -> Sequence[Value]:
    return [optimizers.lamb_step(n, weight, direction, n.r1, n.r2)]


def _multi_lars(*args: Any, **kwargs: Any) -> Any:
    """Returns lARS's rate for each layer, from the sums of the squares of its weight and its
    gradient."""
    keys = "lrs", "weights_sum_sq", "grads_sum_sq", "wds"
    defaults = {**dict.fromkeys((*keys, "eta", "eps"), _NEEDED), "rescale_grad": 1}
    given = _arguments("multi_lars", defaults, args, kwargs)
    out, arrays = given.pop("out"), [given.pop(key) for key in keys]
    _require_arrays("multi_lars", arrays)
    for key, array in zip(keys, arrays, strict=True):
        require_like(arrays[0], array.shape, f"multi_lars: {key}")
    lr, weights, grads, wd = inputs = [parameter(key, arrays[0]._type) for key in keys]
    n = Hyperparameters(**{**_numbers("multi_lars", given), "lr": lr, "wd": wd})
    rates = optimizers.lars_rate(n, sqrt(weights), sqrt(grads) * n.rescale)
    results = evaluate(Graph(tuple(inputs), (rates,)), [array._values for array in arrays])
    return _undifferentiable("multi_lars", deliver(results, arrays[0].context, out), arrays)


def _counted(name: str, arrays: Sequence[NDArray], num_arrays: int | None) -> None:
    _require_arrays(name, arrays)
    if not arrays or num_arrays not in (None, len(arrays)):
        raise Error(f"{name} got {len(arrays)} arrays, and num_arrays={num_arrays}")


def _multi_sum_sq(
    *arrays: NDArray, num_arrays: int | None = None, out: Any = None, name: str | None = None
) -> Any:
    """Returns the sum of the squares of each array, in float32."""
    _counted("multi_sum_sq", arrays, num_arrays)
    with np.errstate(over="ignore"):
        sums = np.array([np.square(x._values, dtype=float).sum() for x in arrays], np.float32)
    return _undifferentiable("multi_sum_sq", deliver([sums], arrays[0].context, out), arrays)


def _reset_arrays(*arrays: NDArray, num_arrays: int | None = None, name: str | None = None) -> None:
    _counted("reset_arrays", arrays, num_arrays)
    for array in arrays:
        array[...] = 0


_LR, _LRS = {"lr": _NEEDED}, {"lrs": _NEEDED, "wds": _NEEDED}
_SCALING = {"rescale_grad": 1, "clip_gradient": -1}
_COMMON, _MOMENTUM = {**_LR, "wd": 0, **_SCALING}, {**_LR, "momentum": 0, "wd": 0, **_SCALING}
_LAZY = {"lazy_update": True}  # which matters only to a row-sparse gradient
_ADAM = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
_RMS = {"epsilon": 1e-8, "wd": 0, **_SCALING, "clip_weights": -1}
_LAMB, _TRUST = {**_ADAM, "epsilon": 1e-6}, {"lower_bound": -1, "upper_bound": -1}

_WITH_MP = {
    "sgd_update": _UpdateOperator(optimizers.sgd, "grad", _COMMON | _LAZY),
    "sgd_mom_update": _UpdateOperator(optimizers.sgd, "grad mom", _MOMENTUM | _LAZY),
    "nag_mom_update": _UpdateOperator(optimizers.nag, "grad mom", _MOMENTUM),
    "lamb_update_phase1": _UpdateOperator(
        optimizers.lamb_direction,
        "grad mean var",
        {**_LAMB, "t": _NEEDED, "bias_correction": True, "wd": _NEEDED, **_SCALING},
    ),
    "lamb_update_phase2": _UpdateOperator(_lamb_phase2, "g r1 r2", _LR | _TRUST),
}
_WITHOUT_MP = {
    "signsgd_update": _UpdateOperator(optimizers.signum, "grad", _COMMON),
    "signum_update": _UpdateOperator(optimizers.signum, "grad mom", {**_MOMENTUM, "wd_lh": 0}),
    "adam_update": _UpdateOperator(
        optimizers.adam, "grad mean var", {**_LR, **_ADAM, **_COMMON, **_LAZY}
    ),
    "rmsprop_update": _UpdateOperator(
        optimizers.rmsprop, "grad n", {**_LR, "gamma1": 0.95, **_RMS}
    ),
    "rmspropalex_update": _UpdateOperator(
        optimizers.rmsprop, "grad n g delta", {**_LR, "gamma1": 0.95, "gamma2": 0.9, **_RMS}
    ),
    "ftrl_update": _UpdateOperator(
        optimizers.ftrl, "grad z n", {**_LR, "lamda1": 0.01, "beta": 1, **_COMMON}
    ),
    "ftml_update": _UpdateOperator(
        optimizers.ftml,
        "grad d v z",
        {**_LR, **_ADAM, "beta1": 0.6, "t": _NEEDED, "wd": 0, "rescale_grad": 1, "clip_grad": -1},
    ),
}
_MULTI_SGD = {
    "sgd_update": _UpdateOperator(optimizers.sgd, "grad", _LRS | _SCALING),
    "sgd_mom_update": _UpdateOperator(
        optimizers.sgd, "grad mom", {**_LRS, "momentum": 0, **_SCALING}
    ),
}
_ADAMW = {"rescale_grad": _NEEDED, **_LR, "eta": _NEEDED, **_ADAM, "wd": 0, "clip_gradient": -1}
_MULTI_ADAMW = {**_LRS, "etas": _NEEDED, **_ADAM, **_SCALING}
_MULTI_LAMB = {
    **dict.fromkeys(("learning_rates", "wds", "step_count"), _NEEDED),
    **{"bias_correction": True, **_LAMB, **_TRUST, **_SCALING},
}

TOP_LEVEL: Functions = {name: _single(name, update) for name, update in _WITHOUT_MP.items()}
TOP_LEVEL |= {
    "multi_lars": _multi_lars,
    "multi_sum_sq": _multi_sum_sq,
    "reset_arrays": _reset_arrays,
}
CONTRIB: Functions = {}
INTERNAL: Functions = {}


def _add_family(mp: str) -> None:
    """Declares the operators that come both with and without the prefix "mp_"."""

    def add(table: Functions, name: str, make: Callable[..., Any], *rest: Any) -> None:
        table[name] = make(name, *rest)

    master, moments = bool(mp), "grad mean var"
    for name, update in _WITH_MP.items():
        add(TOP_LEVEL, mp + name, _single, update, master)
    for name, update in _MULTI_SGD.items():
        add(TOP_LEVEL, f"multi_{mp}{name}", _multi, update, master)
        add(TOP_LEVEL, f"preloaded_multi_{mp}{name}", _multi, update, master, "lrs wds")
    add(
        CONTRIB,
        f"{mp}adamw_update",
        _single,
        _UpdateOperator(optimizers.adamw, moments, _ADAMW),
        master,
    )
    INTERNAL[f"_{mp}adamw_update"] = CONTRIB[f"{mp}adamw_update"]
    adamw = _UpdateOperator(optimizers.adamw, moments, _MULTI_ADAMW)
    add(INTERNAL, f"_multi_{mp}adamw_update", _multi, adamw, master, "rescale_grad")
    lamb = _UpdateOperator(optimizers.lamb, moments, _MULTI_LAMB)
    add(INTERNAL, f"_multi_{mp}lamb_update", _multi, lamb, master)
    lists = ["weights", "grads", "mean", "var"]
    if master:
        lists.append("weights32")
    add(CONTRIB, f"multi_{mp}adamw_update", _by_lists, lists, ["rescale_grad", *_LRS, "etas"])
    add(CONTRIB, f"multi_{mp}lamb_update", _by_lists, lists, ["step_count", *_LRS])


_add_family("")
_add_family("mp_")
