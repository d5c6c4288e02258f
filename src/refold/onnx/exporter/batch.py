"""Frees the batch size of a model.

A graph has fixed shapes, so it is translated for three batch sizes. The graphs must differ only in
constants that are linear in the size: two graphs give each line, and the third confirms it. The
model then computes those constants from the shape of an input.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import INT64, Array, dtype_of
from refold.onnx.exporter.builder import GraphBuilder, Operation, ValueInfo

BATCH = "batch"


def trial_sizes(batch: int) -> list[int]:
    """Multiples of a size that is known to work, and unlikely to equal the size of another axis."""
    return [batch * prime for prime in (1009, 1013, 1031)]


def with_free_batch(graphs: Sequence[GraphBuilder], sizes: Sequence[int]) -> GraphBuilder:
    """Makes one model for any batch size, from its translations for the trial sizes."""
    first = graphs[0]
    for built in graphs[1:]:
        for ours, theirs in zip([*first.operations, None], [*built.operations, None], strict=False):
            differing = theirs if ours is None else ours
            if ours != theirs and differing is not None:
                raise _fixed(differing.origin)

    def freed(*ports: ValueInfo) -> ValueInfo:
        shape: list[int | str | None] = []
        for seen in zip(*[port.shape for port in ports], strict=True):
            if len(set(seen)) == 1:
                shape.append(seen[0])
            else:
                shape.append(BATCH if seen == tuple(sizes) else None)
        return ports[0]._replace(shape=tuple(shape))

    inputs = list(map(freed, *[built.inputs for built in graphs]))
    outputs = list(map(freed, *[built.outputs for built in graphs]))
    constants = dict(first.constants)
    prologue: list[Operation] = []

    def emit(type: str, *operands: str | Array, name: str = "", **attributes: Any) -> str:
        names = [x if isinstance(x, str) else first.names.claim(f"{BATCH}/c") for x in operands]
        constants.update(
            (n, x) for n, x in zip(names, operands, strict=True) if not isinstance(x, str)
        )
        name = name or first.names.claim(f"{BATCH}/{type}")
        prologue.append(Operation(type, tuple(names), (name,), attributes, INT64, BATCH))
        return name

    batch = ""
    for name, array in first.constants.items():
        arrays = [built.constants[name] for built in graphs]
        if all(_same(array, other) for other in arrays[1:]):
            continue
        source = next((port for port in inputs if BATCH in port.shape), None)
        if source is None or (line := _line(arrays, sizes)) is None:
            raise _fixed(name.rpartition("/")[0])
        axis = np.array(source.shape.index(BATCH), INT64)
        if not batch:
            batch = emit("Gather", emit("Shape", source.name), axis)
        slope, offset, divisor = line
        computed = emit("Div", emit("Add", emit("Mul", batch, slope), offset), divisor)
        del constants[name]
        emit("Cast", computed, name=name, to=dtype_of(array))
    operations = prologue + first.operations
    return replace(
        first, inputs=inputs, outputs=outputs, operations=operations, constants=constants
    )


def _same(a: Array, b: Array) -> bool:
    return a is b or np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def _line(arrays: Sequence[Array], sizes: Sequence[int]) -> tuple[Array, Array, Array] | None:
    """Finds integers (slope, offset, divisor) such that each array is (size * slope + offset) /
    divisor."""
    if len({a.shape for a in arrays}) > 1 or not all(np.isfinite(a).all() for a in arrays):
        return None
    start, end = (array.astype(INT64) for array in arrays[:2])
    common = np.gcd(end - start, sizes[1] - sizes[0])
    slope, divisor = (end - start) // common, (sizes[1] - sizes[0]) // common
    offset = start * divisor - sizes[0] * slope
    pairs = zip(arrays, sizes, strict=True)
    if not all((size * slope + offset == array * divisor).all() for array, size in pairs):
        return None
    return np.array(slope, INT64), np.array(offset, INT64), np.array(divisor, INT64)


def _fixed(origin: str) -> Error:
    return Error(f"what node {origin!r} computes changes with the batch size")
