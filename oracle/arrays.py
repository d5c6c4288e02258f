"""Runs the lines of `arrays.txt`, which are uses of `mx.np` and `mx.npx`.

As a script, on a Python that has MXNet 2.0, it rewrites `answers/arrays.json`.
"""

import copy
import json
import math
import os
import pickle
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as onp

ANSWERS = Path(__file__).parent / "answers" / "arrays.json"
KINDS = (IndexError, TypeError, ValueError, RuntimeError)


class Line(NamedTuple):
    """Statements, and last an expression. `arrays.txt` explains the notes."""

    code: str
    note: str

    @property
    def leaves(self):
        """The names of the arrays whose gradients count."""
        names = compile(self.code, "line", "exec").co_names
        is_pure = "; " not in self.code and "random" not in names
        return [name for name in "xvtspq" if name in names and is_pure]

    def __call__(self, names):
        statements, _, expression = self.code.rpartition("; ")
        exec(statements, names)
        return eval(expression, names)


_TEXT = Path(__file__).with_suffix(".txt").read_text().splitlines()
LINES = [Line(*text.partition("  # ")[::2]) for text in _TEXT if text and text[0] != "#"]


def values():
    rng = onp.random.RandomState(0)

    def normal(*shape):
        return rng.standard_normal(shape).round(2).astype("float32")

    x, i = normal(3, 4), onp.arange(12, dtype="int32").reshape(3, 4)
    found = {"x": x, "v": normal(4), "t": normal(2, 3, 4), "s": onp.array(1.5, "float32")}
    found["p"] = rng.uniform(0.5, 1.5, (3, 4)).round(2).astype("float32")
    found["q"] = normal(3, 3) + 3 * onp.eye(3, dtype="float32")
    found |= {"e": normal(0, 4), "m": x > 0.3, "h": x.astype("float16"), "d": x.astype("float64")}
    return found | {"i": i, "l": i.astype("int64"), "u": i.astype("uint8")}


def namespace(mx, folder="", **changed):
    names = {name: mx.np.array(x, dtype=x.dtype) for name, x in (values() | changed).items()}
    names |= {"mx": mx, "np": mx.np, "npx": mx.npx, "onp": onp, "path": f"{folder}/file"}
    return names | {"copy": copy, "math": math, "pickle": pickle, "form": _form}


def _form(array):
    return f"{array.dtype} {array.shape}"


def described(result):
    """Returns a result as JSON. Arrays and numbers become a dict of their form and values."""
    if isinstance(result, dict):
        return described(sorted(result.items()))
    if isinstance(result, list | tuple):
        return list(map(described, result))
    if isinstance(result, int | float | onp.number) and not isinstance(result, bool):
        return {"form": "number", "values": [float(result)]}
    if hasattr(result, "asnumpy"):
        kind, array = "np" if type(result).__name__ == "ndarray" else "nd", result.asnumpy()
    elif isinstance(result, onp.ndarray):
        kind, array = "onp", result
    else:
        return str(result)
    rounded = [float(f"{x:.6g}") for x in array.ravel().tolist()]
    return {"form": f"{kind} {_form(array)}", "values": rounded}


def weighted(mx, result):
    """Returns each array of floats in a result, with the gradient that it is to be given."""
    if isinstance(result, list | tuple):
        return [pair for part in result for pair in weighted(mx, part)]
    if not (isinstance(result, mx.np.ndarray) and result.dtype.kind == "f"):
        return []
    head = onp.cos(onp.arange(result.size)).reshape(result.shape)
    return [(result, mx.np.array(head, dtype=result.dtype))]


def gradients(mx, line):
    names = namespace(mx)
    for name in line.leaves:
        names[name].attach_grad()
    with mx.autograd.record():
        pairs = weighted(mx, line(names))
    if not pairs:
        return []
    mx.autograd.backward(*map(list, zip(*pairs, strict=True)))
    return [names[name].grad for name in line.leaves]


def answer(mx, line, folder):
    try:
        found = {"result": described(line(namespace(mx, folder)))}
    except KINDS as error:
        return {"raises": next(kind.__name__ for kind in KINDS if isinstance(error, kind))}
    if line.leaves and not line.note:
        found["gradients"] = described(gradients(mx, line))
    return found


if __name__ == "__main__":
    import mxnet

    mxnet.npx.set_np()
    with tempfile.TemporaryDirectory() as scratch:
        answers = {x.code: answer(mxnet, x, scratch) for x in LINES if x.note != "as NumPy"}
    rows = [json.dumps({code: x}, separators=(",", ":"))[1:-1] for code, x in answers.items()]
    ANSWERS.write_text("{\n" + ",\n".join(rows) + "\n}\n")
    os._exit(0)  # MXNet 2.0.0b1 frees some memory twice as Python ends
