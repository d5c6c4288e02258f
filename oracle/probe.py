"""Runs every case on one implementation of MXNet's API. As a script, it runs them on real MXNet:

    python probe.py RESULTS.json

It needs only NumPy beside that, as real MXNet cannot share a process with a current NumPy.
"""

import json
import sys
import zlib

import numpy as np
from cases import CASES


def drawn(case, name, shape):
    rng = np.random.RandomState(zlib.crc32(f"{case.name} {name}".encode()))
    given = case.inputs.get(name)
    if isinstance(given, list | np.ndarray):
        return np.asarray(given, "float32")
    if callable(given):
        return given(rng)
    low, high = (0.5, 1.5) if name.endswith("_var") else case.between
    return rng.uniform(low, high, shape)


def build(mx, case):
    scope = mx.sym._internal if case.op.startswith("_") else mx.sym
    variables = [mx.sym.var(name) for name in case.inputs]
    return getattr(scope, case.op)(*variables, name="node", **case.settings)


def observe(mx, case):
    """The names, outputs, gradients and states of one training step, or of one inference."""
    symbol = build(mx, case)
    shapes = {
        name: given if isinstance(given, tuple) else drawn(case, name, None).shape
        for name, given in case.inputs.items()
    }
    request = "write" if case.gradients else "null"
    executor = symbol.simple_bind(mx.cpu(), grad_req=request, type_dict=case.dtypes, **shapes)
    for name, array in {**executor.arg_dict, **executor.aux_dict}.items():
        array[:] = drawn(case, name, array.shape).astype(array.dtype)
    outputs = executor.forward(is_train=bool(case.gradients))
    arrays = {f"output {number}": y.asnumpy() for number, y in enumerate(outputs)}
    if case.gradients:
        heads = [mx.nd.array(drawn(case, "head", y.shape), dtype=y.dtype) for y in outputs]
        executor.backward(heads)
        wanted = executor.grad_dict if case.gradients is True else case.gradients
        arrays |= {f"gradient of {name}": executor.grad_dict[name].asnumpy() for name in wanted}
        arrays |= {name: array.asnumpy() for name, array in executor.aux_dict.items()}
    names = [symbol.list_arguments(), symbol.list_auxiliary_states(), symbol.list_outputs()]
    return {"names": names, "arrays": {k: [a.dtype.name, a.tolist()] for k, a in arrays.items()}}


def main(path):
    import mxnet

    results = {"operators": [name for name in dir(mxnet.sym) + dir(mxnet.sym._internal)]}
    for case in CASES:
        print(case.name, flush=True)  # so that a crash can be traced
        try:
            results[case.name] = observe(mxnet, case)
        except Exception as error:
            results[case.name] = {"error": str(error)}
    with open(path, "w", encoding="utf-8") as file:  # noqa: PTH123
        json.dump(results, file)


if __name__ == "__main__":
    main(sys.argv[1])
