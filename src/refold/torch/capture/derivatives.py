"""Gives values the gradient that autograd would, by tracing the node that autograd made for them.

That serves a user's `torch.autograd.Function`. It also serves operators whose arithmetic here is
right only forwards: differentiating it would give NaN where PyTorch's own formula takes care, as
for the norm of a row of zeros.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from refold.ir.composites import WithGradient, stop_gradient, summed_to
from refold.ir.graph import Graph, Kind, Value, parameter
from refold.ir.views import full_like
from refold.torch import internals
from refold.torch.capture.operators import leaves_of, mapped
from refold.torch.capture.refusal import refuse
from refold.torch.capture.tensors import Traced


class Tracing(Protocol):
    """What this module needs of the tracer."""

    def read(self, tensor: torch.Tensor) -> Value: ...

    def wrap(self, meta: torch.Tensor, value: Value) -> Traced: ...

    def twin(self, tensor: torch.Tensor) -> Traced: ...

    def unrecorded(self, function: Callable[..., Any], *args: Any) -> Any: ...

    def under_autograd(self, op: Any, args: Any, kwargs: Any, results: Any) -> Any: ...


def attach_function_backward(tracer: Tracing, context: Any, tensors: Iterable[Traced]) -> None:
    """Gives the outputs of an `autograd.Function` the gradient that its `backward` computes.

    `context` is the `grad_fn` of those outputs, which are among `tensors`.
    """
    made = {(x.grad_fn, x.output_nr): x for x in tensors if x.grad_fn}
    outputs = {number: x for (maker, number), x in made.items() if maker is context}
    edges = [edge for edge in context.next_functions if edge[0]]
    inputs: list[Any] = [
        edge[0].variable if hasattr(edge[0], "variable") else made.get(edge) for edge in edges
    ]
    if any(x is None for x in inputs):
        refuse("an autograd.Function reads a tensor with a history from before this call")

    def backward(*arriving: Any) -> list[Any]:
        returned = _as_tuple(context.apply(*arriving))
        pairs = zip(returned, context.needs_input_grad, strict=False)
        return [dx for dx, needed in pairs if needed]

    _attach(tracer, backward, internals.output_count(context), inputs, outputs)


def attach_derivative(tracer: Tracing, op: Any, args: Any, kwargs: Any, results: Any) -> None:
    """Gives the results of an ATen operator PyTorch's own derivative, in place of any other."""
    answer = mapped(results, lambda y: tracer.twin(y).requires_grad_(False))
    recorded = tracer.under_autograd(
        op, mapped(args, tracer.twin), mapped(kwargs, tracer.twin), answer
    )
    for result, twin in zip(leaves_of([results]), leaves_of([recorded]), strict=True):
        if result is None or not result.is_floating_point():
            continue
        result.state.replace(stop_gradient(result.state.read()))
        result.requires_grad_(twin.requires_grad)
        if node := twin.grad_fn:
            # One output at a time, since autograd passes over those that get no gradient.
            inputs = [edge.variable for edge, _ in node.next_functions if edge]
            backward = partial(_call_node, node)
            _attach(
                tracer, backward, internals.output_count(node), inputs, {twin.output_nr: result}
            )


def _call_node(node: Any, *arriving: Any) -> list[Any]:
    """The gradients of those inputs of a built-in node that need one."""
    pairs = zip(_as_tuple(node(*arriving)), node.next_functions, strict=True)
    return [dx for dx, (edge, _) in pairs if edge]


def _as_tuple(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _attach(
    tracer: Tracing,
    backward: Callable[..., Sequence[Any]],
    output_count: int,
    inputs: Sequence[torch.Tensor],
    outputs: dict[int, Traced],
) -> None:
    """Traces `backward`, which takes a gradient or None for each of so many outputs and gives one
    for each of the `inputs`. The `outputs` that get a gradient are given by their numbers."""
    given, values = [tracer.read(x) for x in inputs], [y.state.read() for y in outputs.values()]
    seeds = [parameter("gradient", value.type) for value in values]
    arriving: list[Any] = [None] * output_count
    for (number, y), seed in zip(outputs.items(), seeds, strict=True):
        arriving[number] = tracer.wrap(y.state.meta, seed)
    gradients = tuple(
        full_like(x, 0) if dx is None else summed_to(tracer.read(dx), x)
        for dx, x in zip(tracer.unrecorded(backward, *arriving), given, strict=True)
    )
    saved = _made_before(seeds, gradients)
    op = WithGradient(len(values), Graph((*seeds, *saved), gradients))
    for y, value in zip(outputs.values(), op.apply(*values, *given, *saved), strict=True):
        y.state.replace(value)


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
