"""One call of a model as a step."""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from refold.ir.dtypes import INT32
from refold.ir.elementwise import cast, select
from refold.ir.graph import Graph, Origin, Value, origin_scope
from refold.ir.step import Step
from refold.ir.views import full, transpose
from refold.support.collector import collecting_by_hand
from refold.support.progress import progress
from refold.torch import internals
from refold.torch.capture.refusal import refuse
from refold.torch.capture.state import ModelState, snapshot
from refold.torch.capture.tensors import Traced
from refold.torch.capture.tracer import Tracer
from refold.torch.capture.trees import Tree, flatten
from refold.torch.faults import Fault
from refold.torch.memories import axis_order, dtype_from
from refold.train.differentiate import reached_by_gradients

# Their hooks only help to compute. Any other may be there for its effects, which a graph lacks.
_TRUSTED_HOOKS = "torch", "transformers", "peft", "accelerate"
_READS_DATA = torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__
_CASTS_TO_16_BITS = torch.Tensor.half, torch.Tensor.bfloat16
_CASTS_TO_A_GIVEN_TYPE = torch.Tensor.to, torch.Tensor.type, torch.Tensor.type_as
_USES_AUTOGRAD = (
    torch.Tensor.register_hook,
    torch.Tensor.retain_grad,
    torch.Tensor.backward,
    torch.autograd.grad,
    torch.autograd.backward,
)

_one_at_a_time = threading.RLock()  # since tracing sets flags for the whole process
_capturing = ContextVar("capturing", default=False)


def is_capturing() -> bool:
    return _capturing.get()


@contextmanager
def without_steps() -> Iterator[None]:
    """A block in which a prepared model runs its own code, as it must to be traced."""
    token = _capturing.set(True)
    try:
        yield
    finally:
        _capturing.reset(token)


class Assignment(NamedTuple):
    """The call leaves one of its outputs in an attribute of a module."""

    module: int  # its place in `ModelState.modules`
    name: str
    output: int


@dataclass(frozen=True, eq=False)
class Captured:
    """The step's parameters are its `sources`, then the random key if it has one. Its outputs are
    the tensors of `tree` and of `assignments`, then the number of a fault if any can arise."""

    step: Step
    sources: tuple[int | torch.Tensor, ...]  # a place in `ModelState.tensors`, or a global tensor
    learnt: tuple[int, ...]  # the parameters that get a gradient
    varying: tuple[int, ...]  # the outputs that pass one on
    tree: Tree
    complexes: frozenset[int]  # outputs whose last axis holds the real and the imaginary part
    assignments: tuple[Assignment, ...]
    faults: tuple[Fault, ...]  # by their numbers, from 1
    wants_checkpoints: bool


def capture(
    model: torch.nn.Module,
    function: Callable[..., Any],
    arguments: Tree,
    tensors: Sequence[torch.Tensor],
    device: torch.device,
) -> Captured | None:
    """Of `function`, which calls the model. None if that changed the model's own Python state,
    as setting something up on first use does: it then has to be captured again."""
    # Leaves of their own, so that an autograd.Function can tell which they are.
    given = [x.detach().requires_grad_(x.requires_grad) for x in tensors]
    state = ModelState(model, given)
    require_no_hooks(state.modules[1:])
    restore, earlier = snapshot(state.modules), [_attributes(module) for module in state.modules]
    tracer = Tracer(device, _tensor_names(model), {x.dtype for x in model.parameters()})
    checkpoints: list[None] = []
    try:
        with _one_at_a_time, collecting_by_hand(), _no_draws_in_python(type(model).forward):
            args, kwargs = arguments.fill(given)
            with _tracing(model, tracer, lambda: checkpoints.append(None)):
                returned = function(*args, **kwargs)
            if flatten((args, kwargs))[0] != arguments:
                refuse("the call changes one of its arguments", type(model).forward)
            tree, outputs = flatten(returned)
            assignments = _take_assignments(state.modules, earlier, outputs)
            with internals.tracing(lambda: None):
                captured = _assembled(tracer, state, tree, outputs, assignments, bool(checkpoints))
            del returned, outputs
            if tracer.has_escapees():
                refuse(
                    "the call keeps a tensor for later, where no graph can put it",
                    type(model).forward,
                )
    except BaseException:
        restore()
        raise
    return captured if ModelState(model, given).key == state.key else None


@contextmanager
def _tracing(model: torch.nn.Module, tracer: Tracer, on_checkpoint: Any) -> Iterator[None]:
    names, thread = {module: name for name, module in model.named_modules()}, threading.get_ident()
    scopes: list[Any] = []
    entered: set[torch.nn.Module] = set()

    def enter(module: torch.nn.Module, _: Any) -> None:
        if module in names and threading.get_ident() == thread:
            entered.add(module)
            advance(len(entered) / len(names))
            scopes.append(origin_scope(Origin(names[module])))
            scopes[-1].__enter__()

    def leave(module: torch.nn.Module, *_: Any) -> None:
        if module in names and threading.get_ident() == thread:
            scopes.pop().__exit__(None, None, None)

    with ExitStack() as stack:
        advance = stack.enter_context(progress("Tracing"))
        stack.enter_context(without_steps())
        stack.enter_context(origin_scope(Origin(type(model).__name__)))
        stack.callback(lambda: [scope.__exit__(None, None, None) for scope in reversed(scopes)])
        stack.enter_context(register_module_forward_pre_hook(enter))
        stack.enter_context(register_module_forward_hook(leave, always_call=True))
        with internals.tracing(on_checkpoint), _Watcher(tracer), tracer:
            yield


class _Watcher(TorchFunctionMode):
    """Sees what does not go through an operator."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _USES_AUTOGRAD:
            refuse(f"it calls {func.__name__} inside the forward pass")
        if func in _READS_DATA:
            with internals.untraced():
                return func(self._tracer.known(args[0], func.__name__), *args[1:], **kwargs or {})
        if func in _CASTS_TO_16_BITS or func in _CASTS_TO_A_GIVEN_TYPE:
            # A cast that the user wrote rounds even under autocast. But `x.to(weight.dtype)` is
            # how a model follows its weights, and would do nothing if they were float32.
            spared = () if func in _CASTS_TO_16_BITS else self._tracer.weight_types
            with self._tracer.rounding_all_but(spared):
                return func(*args, **kwargs or {})
        return func(*args, **kwargs or {})


@contextmanager
def _no_draws_in_python(culprit: Any) -> Iterator[None]:
    def states() -> Any:
        numpy: Any = np.random.get_state(legacy=False)["state"]
        return random.getstate(), numpy["key"].tobytes(), numpy["pos"]

    before = states()
    yield
    if states() != before:
        refuse("the call draws random numbers in Python or NumPy", culprit)


def require_no_hooks(modules: Sequence[torch.nn.Module]) -> None:
    for module in modules:
        for hook in internals.hooks_of(module, backward=True):
            refuse(f"a {type(module).__name__} has a backward hook", getattr(hook, "hook", hook))
        for hook in internals.hooks_of(module, backward=False):
            home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
            if home.partition(".")[0] not in _TRUSTED_HOOKS:
                refuse(f"a {type(module).__name__} has a hook, which a graph would not call", hook)


def _tensor_names(model: torch.nn.Module) -> dict[int, str]:
    return {id(x): name for name, x in (*model.named_buffers(), *model.named_parameters())}


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    return vars(module) | internals.buffers_of(module)


def _take_assignments(
    modules: Sequence[torch.nn.Module], earlier: Sequence[dict[str, Any]], outputs: list[Any]
) -> list[Assignment]:
    """Moves the tensors that modules were given to the outputs, and puts back what they had."""
    found = []
    for number, (module, before) in enumerate(zip(modules, earlier, strict=True)):
        for name, value in _attributes(module).items():
            if isinstance(value, Traced):
                found.append(Assignment(number, name, len(outputs)))
                outputs.append(value)
                setattr(module, name, before[name]) if name in before else delattr(module, name)
    return found


def _assembled(
    tracer: Tracer,
    state: ModelState,
    tree: Tree,
    tensors: Sequence[torch.Tensor],
    assignments: Sequence[Assignment],
    wants_checkpoints: bool,
) -> Captured:
    def stored(value: Value, like: torch.Tensor) -> Value:
        return cast(value, dtype_from(like.dtype.to_real() if like.is_complex() else like.dtype))

    outputs = [stored(tracer.read(x), x) for x in tensors]
    if tracer.faults:
        code = full((), 0, INT32)
        for number, fault in enumerate(tracer.faults.values(), 1):
            code = select(fault, number, code)
        outputs.append(code)
    inputs = list(tracer.inputs.values())
    changed = [position for position, x in enumerate(inputs) if x.state.writes]
    updates = []
    for tensor, _, now in [inputs[position] for position in changed]:
        if tensor.requires_grad or tensor.is_complex():
            refuse("the call writes to a weight or an input that needs a gradient, or is complex")
        updates.append(transpose(stored(now.read(), tensor), axis_order(tensor)))
    parameters = tuple(x.parameter for x in inputs)
    graph = Graph((*parameters, *tracer.random.keys), (*outputs, *updates))

    trainable = {x.parameter for x in inputs if x.tensor.requires_grad and torch.is_grad_enabled()}
    learnt, varying = reached_by_gradients(Graph(graph.parameters, tuple(outputs)), trainable)
    places = {id(tensor): place for place, tensor in enumerate(state.tensors)}
    given = [position for position, x in enumerate(inputs) if id(x.tensor) not in tracer.names]
    batch_axes = [
        (position, axis)
        for position in given[:2]
        for axis in range(2)
        if axis < parameters[position].rank
    ]
    return Captured(
        Step.forward(
            graph, states=changed, has_key=bool(tracer.random.keys), batch_axes=batch_axes
        ),
        tuple(places.get(id(x.tensor), x.tensor) for x in inputs),
        tuple(position for position, value in enumerate(parameters) if value in learnt),
        tuple(position for position, value in enumerate(outputs) if value in varying),
        tree,
        frozenset(position for position, x in enumerate(tensors) if x.is_complex()),
        tuple(assignments),
        tuple(tracer.faults),
        wants_checkpoints,
    )
