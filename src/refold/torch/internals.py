"""All that Refold takes from the parts of PyTorch that are not public.

It has been run with releases 2.11.0, 2.13.0 and 2.14.1. To admit another, run tests/torch with it,
and widen the range in pyproject.toml.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch._C._autograd import _disable_profiler_legacy, _enable_profiler_legacy
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._decomp import decomposition_table
from torch._dynamo import config as dynamo_config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch._library.fake_class_registry import FakeScriptObject
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import symbolic_shapes
from torch.fx.graph import _BoxedCodeGen
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

__all__ = [  # passed on as they are
    "BackendCompilerFailed",
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "TorchDynamoException",
    "default_partition",
    "tree_leaves",
]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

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


def patient_dynamo() -> Any:
    """A block in which it compiles recurrent layers, passes over logging, and takes many shapes."""
    loggers = {getattr(logging.Logger, name, None) for name in ("warning", "warning_once", "info")}
    return dynamo_config.patch(
        allow_rnn=True,
        recompile_limit=256,
        ignore_logging_functions={*dynamo_config.ignore_logging_functions, *filter(None, loggers)},
        optimize_ddp=False,
    )


# Tracing


@contextmanager
def tracing(on_checkpoint: Callable[[], None]) -> Iterator[None]:
    """Operators reach a dispatch mode whole, autograd records none of them, libraries take the
    paths that they keep for compilers, and a checkpoint is a plain call."""

    def reentrant(function: Any, _: bool, *args: Any) -> Any:
        on_checkpoint()
        return function(*args)

    def around(*_: Any, **__: Any) -> Iterator[None]:
        on_checkpoint()
        yield

    plain: dict[str, Any] = {
        "CheckpointFunction": SimpleNamespace(apply=reentrant),
        "_checkpoint_without_reentrant_generator": around,
    }
    with (
        patch.object(torch.compiler, "_is_compiling_flag", True),
        patch.multiple(checkpoint, **plain),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


@contextmanager
def above_autograd() -> Iterator[None]:
    """A block, inside a dispatch mode's handler, whose operators autograd does record."""
    keys = torch._C.DispatchKey
    with torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False):
        yield


def untraced() -> Any:
    """A block whose operators no dispatch mode sees."""
    return torch._C._DisableTorchDispatch()


def without_memory(cls: Any, like: torch.Tensor, device: torch.device, requires_grad: bool) -> Any:
    """A tensor of that subclass, with the shape, strides and type of another."""
    layout = like.shape, like.stride(), like.storage_offset()
    return torch.Tensor._make_wrapper_subclass(
        cls, *layout, dtype=like.dtype, device=device, requires_grad=requires_grad
    )


@cache
def is_composite(op: OpOverload) -> bool:
    """Whether eager PyTorch runs it as calls of other operators, which `run_composite` makes."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op._name, _COMPOSITE)


def run_composite(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Runs eager PyTorch's own definition. `op.decompose` would prefer one for compilers."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def decomposition_of(op: OpOverload) -> Callable[..., Any] | None:
    """One for compilers, in Python. Those of primitives lead back to ATen."""
    return getattr(op, "impl_aten", None) or decomposition_table.get(op)


def hooks_of(module: torch.nn.Module, backward: bool) -> list[Callable[..., Any]]:
    if backward:
        return [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return any((*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks))


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Or a scheduler would warn that it has been called first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def output_count(node: Any) -> int:
    """How many outputs the operation had for which autograd made this node."""
    return len(node._input_metadata)


def version_of(tensor: torch.Tensor) -> int:
    """It counts the writes in place."""
    return tensor._version


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


# AOTAutograd


def is_opaque_node(node: Node) -> bool:
    """Whether its value is an object, such as a process group."""
    if own := getattr(graph_compile, "is_opaque_node", None):  # 2.11 lacks it
        return bool(own(node))
    return isinstance(node.meta.get("val"), FakeScriptObject)


def optimization_hint(size: int | torch.SymInt, fallback: int) -> int:
    """What a size was while tracing, with `fallback` for whatever depended on the data."""
    names = vars(symbolic_shapes)
    return int((names.get("optimization_hint") or names["size_hint"])(size, fallback=fallback))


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


def running_backward_pass() -> int:
    """Returns a number that differs for each call of `backward`, or -1 outside any."""
    return int(torch._C._current_graph_task_id())


def retains_graph() -> bool:
    """Whether the backward pass that is running may be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """Returns the pack and unpack hooks that autograd would use now, if there are any."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_in_a_checkpoint() -> bool:
    """Whether what autograd saves now goes to torch.utils.checkpoint, in a call or its repeat."""
    hooks = saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__


def without_dispatch_modes() -> Any:
    """Returns a block in which no dispatch mode is active, though tensor subclasses still are."""
    return _disable_current_modes()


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
