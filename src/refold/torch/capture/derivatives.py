"""Gives an operator's results PyTorch's own derivative, by tracing the node that autograd makes.

That serves operators whose arithmetic here is right only forwards. Differentiating it would give
NaN where PyTorch's formula takes care, as for the norm of a row of zeros.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from refold.ir.composites import WithGradient, stop_gradient, summed_to
from refold.ir.graph import Graph, Kind, Value, parameter
from refold.ir.views import full_like
from refold.torch import internals
from refold.torch.capture.operators import leaves_of, mapped
from refold.torch.capture.tensors import Traced


class Tracing(Protocol):
    """What this module needs of the tracer."""

    def read(self, tensor: torch.Tensor) -> Value: ...

    def wrap(self, meta: torch.Tensor, value: Value) -> Traced: ...

    def twin(self, tensor: torch.Tensor) -> Traced: ...

    def unrecorded(self, function: Callable[..., Any], *args: Any) -> Any: ...

    def under_autograd(self, op: Any, args: Any, kwargs: Any, results: Any) -> Any: ...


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
            _attach(tracer, node, twin.output_nr, result)


def _attach(tracer: Tracing, node: Any, number: int, output: Traced) -> None:
    """Traces an autograd node with a gradient for the output of that number alone."""
    value = output.state.read()
    seed = parameter("gradient", value.type)
    arriving: list[Traced | None] = [None] * internals.output_count(node)
    arriving[number] = tracer.wrap(output.state.meta, seed)
    returned = tracer.unrecorded(node, *arriving)
    returned = returned if isinstance(returned, tuple) else (returned,)
    inputs, gradients = [], []
    for (edge, _), dx in zip(node.next_functions, returned, strict=True):
        if edge is not None:
            inputs.append(x := tracer.read(edge.variable))
            gradients.append(full_like(x, 0) if dx is None else summed_to(tracer.read(dx), x))
    saved = _made_before(seed, gradients)
    op = WithGradient(1, Graph((seed, *saved), tuple(gradients)))
    output.state.replace(op(value, *inputs, *saved))


def _made_before(seed: Value, results: Sequence[Value]) -> list[Value]:
    """The values from outside that the results are made of."""
    found: dict[Value, None] = {}
    pending, seen = list(results), {seed}
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if value.node.serial < seed.node.serial or value.op.kind is Kind.PARAMETER:
                found[value] = None
            else:
                pending += value.node.inputs
    return list(found)
