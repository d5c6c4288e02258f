"""Runs a case on one implementation of MXNet's API.

It needs only NumPy beside that, as real MXNet cannot share a process with a current NumPy.
"""

import zlib

import numpy as np


def drawn(case, name, shape=None):
    rng = np.random.RandomState(zlib.crc32(f"{case.name} {name}".encode()))
    given = case.inputs.get(name)
    if isinstance(given, list | np.ndarray):
        return np.asarray(given, "float32")
    if callable(given):
        return given(rng)
    low, high = (0.5, 1.5) if name.endswith("_var") else case.between
    return rng.uniform(low, high, given or shape)


def function(package, op):
    """The operator in `mx.sym` or `mx.nd`, from the namespace in which scripts find it."""
    for scope in ("contrib", "image", "linalg"):
        if op.startswith(f"_{scope}_"):
            return getattr(getattr(package, scope), op.removeprefix(f"_{scope}_"))
    return getattr(package._internal if op.startswith("_") else package, op)


def bind(mx, case):
    """The case's symbol, and an executor that holds its inputs."""
    variables = [None if given is None else mx.sym.var(key) for key, given in case.inputs.items()]
    symbol = function(mx.sym, case.op)(*variables, name="node", **case.settings)
    shapes = {name: drawn(case, name).shape for name, x in case.inputs.items() if x is not None}
    arguments = symbol.list_arguments()
    wanted = arguments if case.gradients is True else list(case.gradients or "")
    request = {name: "write" if name in wanted else "null" for name in arguments} or "null"
    dtypes = dict.fromkeys(arguments, "float32") | case.dtypes
    executor = symbol.simple_bind(mx.cpu(), grad_req=request, type_dict=dtypes, **shapes)
    for name, array in {**executor.arg_dict, **executor.aux_dict}.items():
        array[:] = drawn(case, name, array.shape).astype(array.dtype)
    return symbol, executor


def observe(mx, case):
    """The names, and the outputs, gradients and states of one training step or one inference."""
    symbol, executor = bind(mx, case)
    outputs = executor.forward(is_train=bool(case.gradients))
    arrays = {f"output {number}": y.asnumpy() for number, y in enumerate(outputs)}
    if case.gradients:
        heads = [mx.nd.array(drawn(case, "head", y.shape), dtype=y.dtype) for y in outputs]
        executor.backward(heads)
        gradients = {name: dx for name, dx in executor.grad_dict.items() if dx is not None}
        arrays |= {f"gradient of {name}": dx.asnumpy() for name, dx in gradients.items()}
        arrays |= {name: array.asnumpy() for name, array in executor.aux_dict.items()}
    return [symbol.list_arguments(), symbol.list_auxiliary_states(), symbol.list_outputs()], arrays


def call(mx, case):
    """The outputs of the operator in `mx.nd`, for a case that gives all its inputs."""
    dtypes = dict.fromkeys(case.inputs, "float32") | case.dtypes
    inputs = [mx.nd.array(drawn(case, name), dtype=dtypes[name]) for name in case.inputs]
    outputs = function(mx.nd, case.op)(*inputs, **case.settings)
    return [y.asnumpy() for y in (outputs if isinstance(outputs, list | tuple) else [outputs])]
