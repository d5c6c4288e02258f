"""The entry point that Dynamo calls with each graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from refold import settings
from refold.errors import Error
from refold.torch import internals
from refold.torch.rescheduling.compiled import CompiledGraph


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph for `torch.compile(model, backend="refold", options={"memory": ...})`.

    `memory` is "keep", "auto", "sublinear", or a size such as "2GiB". A size also needs
    `fullgraph=True` and fixed shapes. Without it, `refold.options` and REFOLD_MEMORY apply.
    """
    options = options or {}
    if mode is not None:
        raise Error(f"the refold backend has no mode {mode!r}; it takes options={{'memory': ...}}")
    if unknown := [name for name in options if name != "memory"]:
        raise Error(f"the refold backend has no option {unknown[0]!r}; its one option is 'memory'")
    with settings.options(memory=options.get("memory")):
        setting = settings.current_options().memory
    pinned = options.get("memory") is not None
    return CompiledGraph(setting, pinned, _why_not_entire()).compile(graph, example_inputs)


def _why_not_entire() -> str | None:
    """Says what the user must change, if anything, for this graph to be the entire step."""
    if internals.allows_graph_breaks():
        return (
            "fullgraph=True in torch.compile: without it Dynamo may hand over a piece of the step "
            "as if it were the whole"
        )
    if internals.cuts_at_gradient_buckets():
        return (
            "torch._dynamo.config.optimize_ddp = False: under DistributedDataParallel, Dynamo "
            "otherwise cuts the step into a graph for each bucket of gradients"
        )
    return None
