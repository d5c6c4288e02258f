"""Rewrites `answers/` with what real MXNet gives for each case, a line for each.

MXNet 2.0 gives the answers of Gluon 2, and MXNet 1.9.1 all others.
"""

import json
from pathlib import Path

import gluon_two
import mxnet
import numpy as np
import probe
import training
from cases import CASES, FAMILIES

ANSWERS = Path(__file__).parent / "answers"


def written(array):
    """Floats keep six digits, which is finer than the comparison."""
    values = array.ravel().tolist()
    if array.dtype.kind == "f":
        values = [float(f"{value:.6g}") for value in values]
    return [array.dtype.name, array.shape, values]


def answer(case):
    if case.eager:
        return {"outputs": [written(y) for y in probe.call(mxnet, case)]}
    if not case.refused:
        names, arrays = probe.observe(mxnet, case)
        return {"names": names, "arrays": {key: written(x) for key, x in arrays.items()}}
    try:
        probe.call(mxnet, case)
    except Exception as error:
        builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        return {"raises": builtin.__name__}
    raise SystemExit(f"MXNet accepts {case}")


def operators():
    names = dir(mxnet.sym) + dir(mxnet.sym._internal)
    for scope in ("contrib", "image", "linalg"):
        names += [f"_{scope}_{name}" for name in dir(getattr(mxnet.sym, scope))]
    return sorted({name for name in names if "__" not in name and "_backward" not in name})


def record_runs(module, file):
    lines = []
    for name in module.RUNS:
        seen = module.observe(mxnet, name)
        answer = [x if isinstance(x, str) else written(np.asarray(x)) for x in seen]
        lines.append(f"{json.dumps(name)}:{json.dumps(answer, separators=(',', ':'))}")
    (ANSWERS / file).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__" and mxnet.__version__.startswith("2."):
    record_runs(gluon_two, "gluon_two.json")
elif __name__ == "__main__":
    record_runs(training, "training.json")
    (ANSWERS / "operators.txt").write_text("\n".join(operators()) + "\n")
    for family in FAMILIES:
        answers = [[case.name, answer(case)] for case in CASES if case.family == family]
        lines = [json.dumps(pair, separators=(",", ":")) + "\n" for pair in answers]
        (ANSWERS / f"{family}.jsonl").write_text("".join(lines))
