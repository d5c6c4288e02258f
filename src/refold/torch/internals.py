"""All that the backend takes from the parts of PyTorch that are not public.

It has been run with releases 2.13.0 and 2.14.1. To admit another, run tests/pytorch with it, and
widen the range in pyproject.toml.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._C._autograd import _disable_profiler_legacy, _enable_profiler_legacy
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch._aot_autograd.graph_compile import is_opaque_node
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.fx.graph import _BoxedCodeGen

__all__ = [  # passed on as they are
    "BackendCompilerFailed",
    "HigherOrderOperator",
    "OpOverload",
    "default_partition",
    "is_opaque_node",
    "optimization_hint",
]

# Dynamo


def allows_graph_breaks() -> bool:
    """Never where the caller made the graph, without Dynamo."""
    return TracingContext.try_get() is not None and not InstructionTranslator.current_tx().one_graph


def cuts_at_gradient_buckets() -> bool:
    context = TracingContext.try_get()
    return context is not None and context.ddp_optimizer_ctx is not None


def source_of(argument: Node) -> str | None:
    """The expression by which Dynamo reaches an argument of its graph."""
    source = getattr(argument, "_dynamo_source", None)
    return source.name if source else None


# AOTAutograd


def through_aot_autograd(
    graph: GraphModule, inputs: Sequence[Any], **compilers: Callable[..., Any]
) -> Callable[..., Any]:
    # Or a draw whose result goes unused would be dropped, and later ones differ from eager's.
    with inductor_config.patch(fallback_random=True):
        return aot_autograd(keep_inference_input_mutations=True, **compilers)(graph, inputs)


def boxed(method: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    """AOTAutograd then passes a list that is ours to empty, so saved tensors can be freed."""

    def call(inputs: list[Any]) -> Any:
        return method(inputs)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def box(graph: Graph) -> None:
    """Its code will take a list of arguments, and empty it."""
    graph.set_codegen(_BoxedCodeGen())


def position_of(primal: Node) -> int | None:
    """Among the arguments of Dynamo's graph, if it is one of them."""
    origin = primal.meta.get("desc")
    return origin.idx if isinstance(origin, PlainAOTInput) else None


def let_saved_tensors_vary(most: int) -> object:
    """Clears what AOTAutograd has noted by position among the saved tensors, which differ from
    plan to plan. Returns the mark of this graph's autograd nodes, for `is_marked`."""
    if (context := TracingContext.try_get()) is None:
        return None
    metadata = context.fw_metadata
    assert metadata is not None
    # It would refuse retain_graph=True, for which the backward graph makes copies.
    metadata.bw_donated_idxs = []
    metadata.dynamic_saved_tensors_idxs.clear()
    # Since 2.14, views that are inputs are saved without being detached. Detaching is always safe.
    getattr(metadata, "saved_tensor_is_graph_input", [])[:] = [False] * most
    return metadata


def is_marked(autograd_node: object, mark: object) -> bool:
    function = getattr(autograd_node, "_forward_cls", None)
    return mark is not None and getattr(function, "metadata", None) is mark


# Operators, autograd and the allocator


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def retains_graph() -> bool:
    """Whether the backward pass that is running may be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@contextmanager
def allocations(on_gpu: bool) -> Iterator[list[int]]:
    """Afterwards, the list holds the bytes that this thread took, or freed if they are negative.

    Unlike the current profiler, the older one belongs to one thread and writes no log.
    """
    changes: list[int] = []
    _enable_profiler_legacy(
        ProfilerConfig(ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig())
    )
    try:
        yield changes
    finally:
        threads: Any = _disable_profiler_legacy()
    events = [event for events in threads for event in events if event.kind() == "memory_alloc"]
    changes += [e.cuda_memory_usage() if on_gpu else e.cpu_memory_usage() for e in events]
