"""Honours the `backward` of a user's `torch.autograd.Function`, by tracing that too."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from refold.ir.composites import WithGradient, summed_to
from refold.ir.graph import Graph, Kind, Value, parameter
from refold.ir.views import full_like
from refold.torch import internals
from refold.torch.capture.refusal import refuse
from refold.torch.capture.tensors import Traced


class Tracing(Protocol):
    def read(self, tensor: torch.Tensor) -> Value: ...

    def wrap(self, meta: torch.Tensor, value: Value) -> Traced: ...

    def unrecorded(self, function: Callable[..., Any], *args: Any) -> Any: ...


def attach_backward(tracer: Tracing, context: Any, tensors: Iterable[Traced]) -> None:
    """`context` is the `grad_fn` of its outputs, which are among `tensors`."""
    made = {(x.grad_fn, x.output_nr): x for x in tensors if x.grad_fn}
    outputs = {number: x for (maker, number), x in made.items() if maker is context}
    edges = [edge for edge in context.next_functions if edge[0]]
    inputs: list[Any] = [
        edge[0].variable if hasattr(edge[0], "variable") else made.get(edge) for edge in edges
    ]
    if any(x is None for x in inputs):
        refuse("an autograd.Function reads a tensor with a history from before this call")
    given, values = [tracer.read(x) for x in inputs], [x.state.read() for x in outputs.values()]

    seeds = [parameter("gradient", value.type) for value in values]
    arriving: list[Any] = [None] * internals.output_count(context)
    for (number, x), seed in zip(outputs.items(), seeds, strict=True):
        arriving[number] = tracer.wrap(x.state.meta, seed)
    returned = tracer.unrecorded(context.apply, *arriving)
    returned = returned if isinstance(returned, tuple) else (returned,)
    wanted = [dx for dx, needed in zip(returned, context.needs_input_grad, strict=False) if needed]
    gradients = tuple(
        full_like(x, 0) if dx is None else summed_to(tracer.read(dx), x)
        for dx, x in zip(wanted, given, strict=True)
    )

    saved = _made_before(seeds, gradients)
    op = WithGradient(len(values), Graph((*seeds, *saved), gradients))
    for x, value in zip(outputs.values(), op.apply(*values, *given, *saved), strict=True):
        x.state.replace(value)


def _made_before(seeds: list[Value], results: tuple[Value, ...]) -> list[Value]:
    """The values from outside that the results are made of."""
    found: dict[Value, None] = {}
    pending, seen = list(results), set(seeds)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if value.node.serial < seeds[0].node.serial or value.op.kind is Kind.PARAMETER:
                found[value] = None
            else:
                pending += value.node.inputs
    return list(found)
