"""Runs every case on one implementation of MXNet's API. As a script, it runs them on real MXNet:

    python probe.py FOLDER

It needs only NumPy beside that, as real MXNet cannot share a process with a current NumPy.
"""

import json
import sys
import zlib
from pathlib import Path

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
    name = case.op.removeprefix("_contrib_").removeprefix("_image_")
    scope = getattr(mx.sym, case.op.split("_")[1]) if name != case.op else mx.sym
    scope = mx.sym._internal if name.startswith("_") else scope
    variables = [None if given is None else mx.sym.var(key) for key, given in case.inputs.items()]
    return getattr(scope, name)(*variables, name="node", **case.settings)


def observe(mx, case):
    """The names, outputs, gradients and states of one training step, or of one inference."""
    symbol = build(mx, case)
    shapes = {
        name: given if isinstance(given, tuple) else drawn(case, name, None).shape
        for name, given in case.inputs.items()
        if given is not None
    }
    arguments = symbol.list_arguments()
    wanted = arguments if case.gradients is True else list(case.gradients or "")
    request = {name: "write" if name in wanted else "null" for name in arguments} or "null"
    dtypes = dict.fromkeys(arguments, "float32") | case.dtypes
    executor = symbol.simple_bind(mx.cpu(), grad_req=request, type_dict=dtypes, **shapes)
    for name, array in {**executor.arg_dict, **executor.aux_dict}.items():
        array[:] = drawn(case, name, array.shape).astype(array.dtype)
    outputs = executor.forward(is_train=bool(case.gradients))
    arrays = {f"output {number}": y.asnumpy() for number, y in enumerate(outputs)}
    if case.gradients:
        heads = [mx.nd.array(drawn(case, "head", y.shape), dtype=y.dtype) for y in outputs]
        executor.backward(heads)
        arrays |= {f"gradient of {name}": executor.grad_dict[name].asnumpy() for name in wanted}
        arrays |= {name: array.asnumpy() for name, array in executor.aux_dict.items()}
    names = [arguments, symbol.list_auxiliary_states(), symbol.list_outputs()]
    return {"names": names, "arrays": {k: [a.dtype.name, a.tolist()] for k, a in arrays.items()}}


def main(folder):
    """Writes a file for each case that has none, so that a second run goes on after a crash."""
    import mxnet

    operators = dir(mxnet.sym) + dir(mxnet.sym._internal)
    for scope in ("contrib", "image", "linalg"):
        operators += [f"_{scope}_{name}" for name in dir(getattr(mxnet.sym, scope))]
    (folder / "operators").write_text(json.dumps(operators))
    for case in CASES:
        if not (path := folder / case.name).exists():
            path.write_text(json.dumps({"error": "it crashed"}))
            try:
                path.write_text(json.dumps(observe(mxnet, case)))
            except Exception as error:
                path.write_text(json.dumps({"error": " ".join(str(error).split())[-150:]}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
