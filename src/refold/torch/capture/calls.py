"""One call of an ATen operator as a graph, from its tensors' layouts and its other arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from refold.ir.graph import Graph, Origin, origin_scope, parameter
from refold.torch import internals
from refold.torch.capture.operators import facts_of, leaves_of, replaced
from refold.torch.capture.recorder import Precision
from refold.torch.capture.refusal import refuse
from refold.torch.capture.tensors import Traced
from refold.torch.capture.tracer import Tracer
from refold.torch.faults import Fault
from refold.torch.layouts import META, Layout, layout_of


@dataclass(frozen=True, slots=True)
class Given:
    """Stands for one of a call's tensors, by its position among them."""

    position: int


@dataclass(frozen=True, slots=True)
class Made:
    """Stands for one of a call's results, by its position among them."""

    position: int


class Operand(NamedTuple):
    layout: Layout
    learns: bool  # the call must pass a gradient to it


class Result(NamedTuple):
    layout: Layout
    requires_grad: bool
    view_offset: int | None = None  # if it is a view of the first tensor: where it starts in that


@dataclass(frozen=True, eq=False)
class Captured:
    """The graph takes the tensors, then a random key if it needs one. It gives the `results`, then
    for each of the `faults` whether to raise it.

    A graph changes nothing. For each tensor that the call writes to, one of the last results is
    the new value.
    """

    graph: Graph
    returned: Any  # what the call returns, with `Given` and `Made` in place of tensors
    results: tuple[Result, ...]
    written: tuple[int, ...]  # the positions of the tensors that it writes to
    faults: tuple[Fault, ...]
    is_random: bool


def capture(
    op: Any,
    args: Any,
    kwargs: Any,
    operands: Sequence[Operand],
    device: torch.device,
    precision: Precision,
) -> Captured:
    """Traces `op(*args, **kwargs)`, whose tensors are `Given`. Raises Uncapturable, and the errors
    that PyTorch has for these shapes. No other dispatch mode may be active."""
    tracer, is_constant = Tracer(device, precision), _has_no_gradient(op, args, kwargs, operands)
    with origin_scope(Origin()), torch.enable_grad(), internals.below_autograd():
        metas = [x.layout.meta() for x in operands]
        parameters = [parameter("operand", tracer.type_for(meta)) for meta in metas]
        tensors = [
            tracer.wrap(meta, value, operand.learns)
            for meta, value, operand in zip(metas, parameters, operands, strict=True)
        ]
        states = [x.state for x in tensors]
        args, kwargs = replaced((args, kwargs), Given, lambda x: tensors[x.position])
        with tracer:
            returned = op(*args, **kwargs)

        made: list[Traced] = []

        def placeholder(tensor: Traced) -> Given | Made:
            for position, given in enumerate(tensors):
                if tensor is given:
                    return Given(position)
            made.append(tensor)
            return Made(len(made) - 1)

        returned = replaced(returned, Traced, placeholder)
        results = []
        for tensor in made:
            is_view = tensor.state.owner in states
            if is_view and len(tensors) > 1:
                refuse(f"{op} gives a view, and takes other tensors too")
            offset = int(tensor.state.meta.storage_offset()) if is_view else None
            tensor.requires_grad_(tensor.requires_grad and not is_constant)
            results.append(_result(tensor, device, offset))
        written = [
            at for at, x in enumerate(tensors) if x.state.writes or x.state is not states[at]
        ]
        results += [_result(tensors[at], device, None) for at in written]
        values = [x.state.read() for x in (*made, *[tensors[at] for at in written])]
    return Captured(
        Graph((*parameters, *tracer.random.keys), (*values, *tracer.faults.values())),
        returned,
        tuple(results),
        tuple(written),
        tuple(tracer.faults),
        bool(tracer.random.keys),
    )


def _has_no_gradient(op: Any, args: Any, kwargs: Any, operands: Sequence[Operand]) -> bool:
    """Whether autograd gives its results no gradient though an input has one, as `zeros_like`."""
    if not isinstance(op, internals.OpOverload) or not any(x.learns for x in operands):
        return False
    if internals.is_composite(op) or facts_of(op).mutates or op.is_view:
        return False
    if facts_of(op).name.endswith("_like"):  # for some, only PyTorch's Python binding says so
        return True
    metas = [x.layout.meta().requires_grad_(x.learns) for x in operands]
    args, kwargs = replaced((args, kwargs), Given, lambda x: metas[x.position])
    try:
        with torch.enable_grad():
            made = op(*args, **replaced(kwargs, torch.device, lambda _: META))
    except Exception:  # tracing will meet the same, and knows what to do
        return False
    return not any(isinstance(y, torch.Tensor) and y.requires_grad for y in leaves_of([made]))


def _result(tensor: Traced, device: torch.device, view_offset: int | None) -> Result:
    return Result(layout_of(tensor.state.meta, device), tensor.requires_grad, view_offset)
