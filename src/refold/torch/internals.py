"""All that Refold takes from the parts of PyTorch that are not public.

It has been run with releases 2.11.0, 2.13.0 and 2.14.1. To admit another, run tests/torch with it,
and widen the range in pyproject.toml.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch._C._autograd import _disable_profiler_legacy, _enable_profiler_legacy
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._decomp import decomposition_table
from torch._dynamo import config as dynamo_config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._inductor import config as inductor_config
from torch._library.fake_class_registry import FakeScriptObject
from torch._ops import HigherOrderOperator, OpOverload
from torch.autograd import Variable, forward_ad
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

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])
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


def hidden_from_dynamo(function: _F) -> _F:
    """Dynamo compiles neither it nor what it calls. Unlike `disable`, this takes no time."""
    set_code_exec_strategy(
        function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    )
    vars(function)["_torchdynamo_disable"] = True  # nor does it follow a call into the function
    return function


_uncompiled: list[None] = []  # an item for each such block, on any thread
_stance_lock, _stance = threading.Lock(), ExitStack()


@contextmanager
def without_compiling() -> Iterator[None]:
    """A block in which what `torch.compile` has made runs as ordinary Python."""
    with _stance_lock:
        if not _uncompiled:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _uncompiled.append(None)
    try:
        yield
    finally:
        with _stance_lock:
            _uncompiled.pop()
            if not _uncompiled:
                _stance.close()


# The dispatcher


def below_autograd() -> Any:
    """Returns a block whose operators reach a dispatch mode whole, and autograd records none."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


@contextmanager
def above_autograd() -> Iterator[None]:
    """A block, inside a dispatch mode's handler, whose operators autograd does record."""
    keys = torch._C.DispatchKey
    with torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False):
        yield


def _usual_keys() -> tuple[Any, Any]:
    """Returns the dispatch keys that a new thread includes, and those that it excludes."""
    readers = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
    with ThreadPoolExecutor(1) as thread:
        included, excluded = (thread.submit(read).result() for read in readers)
    return included, excluded


_USUAL_KEYS = _usual_keys()


@contextmanager
def ordinary_dispatch() -> Iterator[None]:
    """A block with no mode, autocast, subclass handler or hook on saved tensors, and with autograd
    at work, wherever it is entered."""
    modes = [pop_mode() for _ in range(mode_count())]
    hooks = []
    while (pair := torch._C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        hooks.append(pair)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        with (
            torch._C._InferenceMode(False),
            torch._C._ForceDispatchKeyGuard(*_USUAL_KEYS),
            torch._C.DisableTorchFunction(),
        ):
            yield
    finally:
        for pair in reversed(hooks):
            torch._C._autograd._push_saved_tensors_default_hooks(*pair)
        for mode in reversed(modes):
            push_mode(mode)


mode_count = torch._C._len_torch_dispatch_stack
mode_at = torch._C._get_dispatch_stack_at  # 0 is the last to see an operator
push_mode = torch._C._push_on_torch_dispatch_stack
without_dispatch = torch._C._DisableTorchDispatch
without_subclass_handlers = torch._C.DisableTorchFunctionSubclass


def pop_mode() -> Any:
    return torch._C._pop_torch_dispatch_stack(None)


def _leave_inference_mode(self: Any, *exception: Any) -> None:
    """PyTorch puts back the keys that it found, though a mode may have come or gone since."""
    _LEAVE_INFERENCE_MODE(self, *exception)
    for key in (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot):
        torch._C._dispatch_tls_set_dispatch_key_included(key, mode_count() > 0)


_LEAVE_INFERENCE_MODE = torch.inference_mode.__exit__


def callers_autocast(device: torch.device) -> torch.dtype | None:
    """Inside a dispatch mode's handler, returns the type of the autocast round the operator."""
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        is_on = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def autocast(device: torch.device, dtype: torch.dtype | None) -> Any:
    """Returns a block that has autocast on again, if a type is given."""
    return torch.autocast(device.type, dtype, cache_enabled=False) if dtype else nullcontext()


def has_autocast_rule(op: OpOverload, device: torch.device) -> bool:
    key = getattr(torch._C.DispatchKey, f"Autocast{device.type.upper()}")
    return torch._C._dispatch_has_kernel_for_dispatch_key(op._name, key)


def autocast_as_caller(op: OpOverload, tensors: Sequence[torch.Tensor]) -> Any:
    """Returns a block in which autocast reaches the operators inside a composite, as it would."""
    if not tensors or has_autocast_rule(op, tensors[0].device):
        return nullcontext()
    return autocast(tensors[0].device, callers_autocast(tensors[0].device))


def is_transforming() -> bool:
    """Whether torch.jit.trace, torch.func or forward-mode differentiation needs real operators."""
    return (
        torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


# Tensors

_wrapper = torch.Tensor._make_wrapper_subclass
_DATA = torch._C.TensorBase.__dict__["data"]
get_data, set_data = _DATA.__get__, _DATA.__set__
assert_on_device = torch._assert_async
no_function_handler: Any = torch._C._disabled_torch_function_impl  # as a `__torch_function__`

CAST = torch.ops.aten._to_copy.default  # what `to` comes down to
COPIES = torch.ops.aten.clone.default, torch.ops.aten._unsafe_view.default  # and `reshape`


def without_memory(
    cls: Any, shape: Any, strides: Any, offset: Any, dtype: torch.dtype, device: torch.device
) -> Any:
    """Returns a tensor of that subclass which has no data."""
    return _wrapper(cls, shape, strides, offset, None, dtype, torch.strided, device)


def is_wrapper(cls: Any) -> bool:
    """Whether a tensor subclass handles operators itself, and so may have no storage."""
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def take_layout(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Gives one tensor without memory the shape and strides of another."""
    with without_dispatch(), without_subclass_handlers():
        set_data(tensor, other)


def converted(results: Any, cls: type) -> Any:
    """Makes the tensors among some results into that subclass, as its default handler would."""
    return torch._tensor._convert(results, cls)  # type: ignore[no-untyped-call]


def is_held_only_by_python(tensor: torch.Tensor) -> bool:
    """Whether no operator that is running, and no node of autograd's, refers to the tensor."""
    return bool(tensor._use_count() == 1)  # type: ignore[attr-defined]


def become(tensor: torch.Tensor, other: torch.Tensor, cls: type) -> None:
    """Makes the Python object `tensor` stand for what `other` did, and be of that class."""
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__ = cls


def engine_requires_grad(tensor: torch.Tensor) -> bool:
    """Whether autograd's engine, whatever a subclass says, takes it to require a gradient."""
    with without_subclass_handlers():
        return bool(torch._C.TensorBase.__dict__["requires_grad"].__get__(tensor))


def engine_grad_fn(tensor: torch.Tensor) -> Any:
    with without_subclass_handlers():
        return torch._C.TensorBase.__dict__["grad_fn"].__get__(tensor)


def run_engine(
    outputs: Sequence[torch.Tensor],
    seeds: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    retain_graph: bool,
) -> tuple[torch.Tensor | None, ...]:
    """Does what `torch.autograd.grad` does, on this thread, and consults no tensor subclass."""
    with torch.autograd.set_multithreading_enabled(False):
        found: tuple[torch.Tensor | None, ...] = Variable._execution_engine.run_backward(
            tuple(outputs), tuple(seeds), retain_graph, False, tuple(inputs), True, False
        )
    return found


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Whether it has any but Refold's own."""
    hooks = (tensor._backward_hooks or {}).values()
    return bool(tensor._post_accumulate_grad_hooks) or not all(map(_is_ours, hooks))


def _is_ours(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("refold.")


def remove_gradient_hooks(tensor: torch.Tensor, kind: type) -> None:
    hooks = tensor._backward_hooks or {}
    for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
        del hooks[key]


def searches_for_unused_weights() -> bool:
    """Whether DistributedDataParallel is making this call, and will follow its outputs' nodes."""
    wrapper = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return wrapper is not None and bool(wrapper.find_unused_parameters)


def is_replica(module: torch.nn.Module) -> bool:
    """Whether nn.DataParallel has made it."""
    return "_is_replica" in vars(module)


# The attributes that hold a module's weights, buffers, parts and hooks.
_TABLES = [name for name, x in vars(torch.nn.Module()).items() if isinstance(x, dict)]


def restorer_of(module: torch.nn.Module) -> Callable[[], None]:
    """Returns a function that gives the module back its present attributes, buffers and hooks."""
    attributes = vars(module).copy()
    contents = {name: dict(table) for name in _TABLES if (table := attributes.get(name))}

    def restore() -> None:
        vars(module).clear()
        vars(module).update(attributes)
        for name in _TABLES:
            if isinstance(table := attributes.get(name), dict):  # a scripted module's are not
                table.clear()
                table.update(contents.get(name, ()))

    return restore


# What Refold intercepts

call_module: Callable[..., Any] = torch.nn.Module._call_impl


def intercept(module_call: Callable[..., Any], data: property) -> None:
    """Replaces the call of every module, `Tensor.data`, and the end of `inference_mode`."""
    torch.inference_mode.__exit__ = _leave_inference_mode  # type: ignore[method-assign]
    torch.nn.Module._call_impl = module_call  # type: ignore[method-assign]
    torch.Tensor.data = data  # type: ignore[assignment]
    skip_code(module_call.__code__)  # or Dynamo would compile every module as this one frame


class _Applying(threading.local):
    is_ours = False  # the next `apply` is to be left alone
    is_tracing = False  # every `apply` is to be left alone
    cls: type | None = None  # whose `apply` has begun, but has yet to look for `forward`
    has_gradients = False  # when it began


_applying = _Applying()
_APPLY = vars(torch.autograd.Function)["apply"]  # a subclass may have put its own in front


def intercept_functions(may_divert: Callable[[], bool], divert: Callable[..., Any]) -> None:
    """Has `apply` of an autograd.Function call `divert(cls, args, kwargs)` in place of `forward`,
    unless that returns NotImplemented.

    `apply` itself cannot be replaced: it is written in C, and libraries bind it as they are
    imported. But it looks for `_backward_cls` and then for `forward`, which a metaclass can see.
    """

    def attribute(cls: type, name: str) -> Any:
        found = type.__getattribute__(cls, name)
        if name == "_backward_cls":
            is_diverted = not (_applying.is_ours or _applying.is_tracing) and may_divert()
            _applying.cls, _applying.is_ours = cls if is_diverted else None, False
            _applying.has_gradients = torch.is_grad_enabled()
        elif name == "forward" and _applying.cls is cls:
            _applying.cls = None
            return partial(diverted, cls, found, _applying.has_gradients)
        return found

    def diverted(cls: Any, forward: Any, has_gradients: bool, /, *args: Any, **kwargs: Any) -> Any:
        takes_context = cls.setup_context is torch.autograd.Function.setup_context
        with torch.set_grad_enabled(has_gradients):
            returned = divert(cls, args[1:] if takes_context else args, kwargs)
        if returned is NotImplemented:
            return forward(*args, **kwargs)
        if takes_context:  # this outer call is to leave no trace in autograd's graph
            outputs = returned if isinstance(returned, tuple) else [returned]
            args[0].mark_non_differentiable(*[x for x in outputs if isinstance(x, torch.Tensor)])
        return returned

    torch.autograd.function.FunctionMeta.__getattribute__ = attribute  # type: ignore[assignment, method-assign]
    skip_code(attribute.__code__)


@contextmanager
def functions_left_alone() -> Iterator[None]:
    """A block in which no `apply` is diverted. An operator written in Python makes one."""
    before, _applying.is_tracing = _applying.is_tracing, True
    try:
        yield
    finally:
        _applying.is_tracing = before


def apply_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls an autograd.Function as if nothing intercepted it."""
    _applying.is_ours = True
    try:
        return _APPLY.__get__(None, cls)(*args, **kwargs)
    finally:
        _applying.is_ours = False


# Operators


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


def has_own_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a hook or a wrapper, other than Refold's or a scheduler's, adds to its `step`."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    tables = *own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks
    if not all(_is_ours(hook) for table in tables for hook in table.values()):
        return True
    if (wrapper := vars(optimizer).get("step")) is None:
        return False
    # A wrapper of the user's round a scheduler's may have copied the scheduler's mark.
    is_schedulers = getattr(wrapper, "_wrapped_by_lr_sched", False)
    return not (is_schedulers and getattr(wrapper, "__wrapped__", None) is type(optimizer).step)


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Or a scheduler would warn that it has been called first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def add_one_to_each(tensors: list[torch.Tensor]) -> None:
    """In place, and on a GPU with a few launches for them all."""
    if tensors:
        torch._foreach_add_(tensors, 1)


def output_count(node: Any) -> int:
    """How many outputs the operation had for which autograd made this node."""
    return len(node._input_metadata)


def version_of(tensor: torch.Tensor) -> int:
    """Returns its count of writes in place. A tensor made for inference keeps none."""
    return 0 if tensor.is_inference() else tensor._version


def version_counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor that shares its count of writes, but holds neither it nor its memory."""
    counter = tensor.detach()
    if type(counter) is torch.Tensor:
        set_data(counter, counter.new_empty(0))
    return counter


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


def retains_graph() -> bool:
    """Whether the backward pass that is running may be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_the_backward_pass(function: Callable[[], None]) -> None:
    """Has autograd call the function when the pass that is running ends."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def outside_any_backward_pass(function: Callable[[], _T]) -> _T:
    """Inside one, a node of autograd's skips every gradient which that pass has no need for."""
    if torch._C._current_graph_task_id() == -1:
        return function()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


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
