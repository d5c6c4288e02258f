"""One operator on inputs of given types, as a routine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from refold.errors import Error
from refold.ir.graph import Graph, parameter
from refold.ir.step import Step
from refold.ir.types import Shape, tensor_type
from refold.mx.graph.inference import checked_graph
from refold.mx.graph.nodes import SymbolNode
from refold.mx.imperative.modes import modes
from refold.mx.imperative.routines import Routine
from refold.mx.ops.registry import LoweringContext, Operator
from refold.mx.util import is_np_shape
from refold.runtime.tensors import Memory


def routine_for(
    op: Operator, label: str, attrs: Mapping[str, str], inputs: Sequence[Memory | None]
) -> Routine:
    """Returns the routine for an operator on inputs like these. None stands for an input that was
    left out."""
    forms = tuple([None if x is None else (x.shape, x.dtype) for x in inputs])
    key = op, label, tuple(attrs.items()), forms, modes.training, is_np_shape()
    routine = _lowered(*key)
    # An operator written in Python may remember its forward pass, so each call has its own.
    return routine if routine.is_repeatable else _lowered.__wrapped__(*key)


@lru_cache(maxsize=2048)
def _lowered(
    op: Operator,
    label: str,
    attrs: tuple[tuple[str, str], ...],
    given: tuple[tuple[Shape, Any] | None, ...],
    training: bool,
    np_shape: bool,
) -> Routine:
    node, types = SymbolNode(op, label, dict(attrs)), [tensor_type(*x) for x in given if x]
    names = op.input_names(node.settings)
    expected = max(len(given), 1) if op.variadic else len(names)
    if len(types) != expected or None in given[:expected]:
        raise node.failure(f"needs the inputs {', '.join(names) or 'to combine'}")
    try:
        graph = checked_graph(node, types)
        if not op.takes_context:
            return Routine(Step.forward(graph), node)
        run, inputs = LoweringContext(training), [parameter("input", type) for type in types]
        outputs = op.lower(node.settings, inputs, run)
    except Error as error:
        raise node.failure(error) from None
    states = {at: run.updates[x] for at, x in enumerate(inputs) if x in run.updates}
    graph = Graph((*inputs, *run.keys), (*outputs, *states.values()))
    return Routine(Step.forward(graph, states=list(states), has_key=bool(run.keys)), node)
