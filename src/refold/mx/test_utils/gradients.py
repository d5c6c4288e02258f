"""Checking a symbol's outputs and gradients. Arrays come as lists, or as dicts by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refold.ir.dtypes import Array
from refold.mx.context import Context
from refold.mx.executor import Executor
from refold.mx.ndarray.creation import array
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.symbol.symbol import Symbol
from refold.mx.test_utils.comparing import assert_almost_equal

__all__ = [
    "check_numeric_gradient",
    "check_symbolic_backward",
    "check_symbolic_forward",
    "simple_forward",
]


def _named(given: Any, names: Sequence[str]) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    return dict(zip(names, given, strict=False))


def _bound(
    sym: Symbol, location: Any, aux_states: Any, ctx: Context | None, dtype: Any, grad_req: Any
) -> Executor:
    """Binds the symbol to copies of the arrays. An NDArray keeps its type, and so does any array if
    `dtype` is "asnumpy"."""

    def copied(values: Any) -> NDArray:
        keeps_type = isinstance(values, NDArray) or dtype == "asnumpy"
        return array(values, ctx, values.dtype if keeps_type else dtype)

    arguments, states = (
        {name: copied(values) for name, values in _named(given, names).items()}
        for given, names in (
            (location, sym.list_arguments()),
            (aux_states, sym.list_auxiliary_states()),
        )
    )
    gradients = {
        name: NDArray._zeros(values._type, values.context) for name, values in arguments.items()
    }
    return sym.bind(ctx, arguments, gradients, grad_req, states)


def simple_forward(
    sym: Symbol, ctx: Context | None = None, is_train: bool = False, **inputs: Any
) -> Any:
    """Runs the symbol, and returns its output as a NumPy array, or a list of them."""
    outputs = [y.asnumpy() for y in _bound(sym, inputs, None, ctx, None, "null").forward(is_train)]
    return outputs[0] if len(outputs) == 1 else outputs


def check_symbolic_forward(
    sym: Symbol,
    location: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    aux_states: Any = None,
    ctx: Context | None = None,
    equal_nan: bool = False,
    dtype: Any = np.float32,
) -> list[NDArray]:
    outputs, names = (
        _bound(sym, location, aux_states, ctx, dtype, "null").forward(),
        sym.list_outputs(),
    )
    for name, values in _named(expected, names).items():
        found = outputs[names.index(name)]
        assert_almost_equal(found, values, rtol, atol, (name, "what was expected"), equal_nan)
    return outputs


def check_symbolic_backward(
    sym: Symbol,
    location: Any,
    out_grads: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    aux_states: Any = None,
    grad_req: Any = "write",
    ctx: Context | None = None,
    grad_stypes: object = None,
    equal_nan: bool = False,
    dtype: Any = np.float32,
) -> list[NDArray | None]:
    """Compares a symbol's gradients with those expected. Gradients start at 1, so that "add" and
    "null" show in them too."""
    executor, names = _bound(sym, location, aux_states, ctx, dtype, grad_req), sym.list_arguments()
    for gradient in executor.grad_arrays:
        assert gradient is not None
        gradient[...] = 1
    outputs = dict(zip(sym.list_outputs(), executor.forward(is_train=True), strict=True))
    heads = _named(out_grads, list(outputs)).items()
    executor.backward({name: array(dy, ctx, outputs[name].dtype) for name, dy in heads} or None)
    requests = dict(zip(names, executor._bound.requests, strict=True))
    for name, values in _named(expected, names).items():
        values = np.asarray(values)
        wanted = {"write": values, "add": values + 1, "null": 1}[requests[name]]
        labels = f"the gradient of {name}", "what was expected"
        assert_almost_equal(executor.grad_dict[name], wanted, rtol, atol, labels, equal_nan)
    return executor.grad_arrays


def check_numeric_gradient(
    sym: Symbol,
    location: Any,
    aux_states: Any = None,
    numeric_eps: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    grad_nodes: Any = None,
    use_forward_train: bool = True,
    ctx: Context | None = None,
    grad_stype_dict: object = None,
    dtype: Any = np.float32,
) -> None:
    """Compares the gradients of a random sum of the outputs with central differences."""
    names = sym.list_arguments() if grad_nodes is None else grad_nodes
    requests = names if isinstance(names, Mapping) else dict.fromkeys(names, "write")
    executor = _bound(sym, location, aux_states, ctx, dtype, requests)
    outputs = executor.forward(use_forward_train)
    weights = [array(np.random.random_sample(y.shape) + 0.1, ctx, y.dtype) for y in outputs]
    executor.backward(weights)

    def total(target: NDArray, values: Array) -> float:
        target[...] = values
        pairs = zip(executor.forward(use_forward_train), weights, strict=True)
        return sum(float(np.sum(np.asarray(y, np.float64) * np.asarray(w))) for y, w in pairs)

    for name in (name for name, request in requests.items() if request != "null"):
        target = executor.arg_dict[name]
        centre, slopes = target.asnumpy(), np.zeros(target.shape, target.dtype)
        step = numeric_eps or float(np.finfo(target.dtype).eps) ** (1 / 3)
        for place in np.ndindex(target.shape):
            (nudge := np.zeros_like(centre))[place] = step / 2
            slopes[place] = (total(target, centre + nudge) - total(target, centre - nudge)) / step
        target[...] = centre
        labels = f"the gradient of {name}", "its estimate"
        assert_almost_equal(executor.grad_dict[name], slopes, rtol, atol, labels)
