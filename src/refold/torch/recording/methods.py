"""The methods of a deferred tensor that are no operators: those that read it, and autograd's."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from refold.errors import Error
from refold.support.collector import suspending_collection
from refold.torch import internals
from refold.torch.preparation import Scope
from refold.torch.recording import pending, writes
from refold.torch.recording.backward import Route, with_history
from refold.torch.recording.deferred import (
    Base,
    Deferred,
    Handle,
    apply,
    handles,
    lend,
    make_leaf,
    make_leaf_if_asked,
    scope_among,
    tensor_for,
)
from refold.torch.recording.functions import ordinary
from refold.torch.recording.handover import hand_over
from refold.torch.recording.operations import alias
from refold.torch.recording.snapshots import RETAINING, Snapshot
from refold.torch.recording.state import recording, state, suspended, update_mode

_F = TypeVar("_F", bound=Callable[..., Any])


def _method(function: _F) -> _F:
    """Makes a function the method of its name, also where that is called through torch.Tensor."""
    setattr(Deferred, function.__name__, internals.hidden_from_dynamo(function))
    Deferred.handlers[getattr(torch.Tensor, function.__name__)] = function
    return function


def _attribute(name: str, get: Callable[[Any], Any], set: Callable[..., Any] | None = None) -> None:
    setattr(Deferred, name, property(internals.hidden_from_dynamo(get), set))


def _current(tensor: Deferred) -> Snapshot:
    handle = handles[id(tensor)]
    if handle.is_new:
        make_leaf_if_asked(handle, tensor)
    return pending.current(tensor)


# Its layout. These are asked for all the time, and this is several times as fast as PyTorch's way.

_attribute("shape", lambda self: handles[id(self)].layout.shape)
_attribute("dtype", lambda self: handles[id(self)].layout.dtype)
_attribute("device", lambda self: handles[id(self)].layout.device)
_attribute("ndim", lambda self: len(handles[id(self)].layout.shape))


@_method
def dim(self: Deferred) -> int:
    return len(self.shape)


@_method
def size(self: Deferred, dim: int | None = None) -> Any:
    return self.shape if dim is None else self.shape[dim]


# Its value


@internals.hidden_from_dynamo
def with_data(tensor: torch.Tensor) -> torch.Tensor:
    """Computes a deferred tensor. Returns it, if it has become ordinary, or else its value."""
    if not isinstance(tensor, Deferred):
        return tensor
    requires_grad = _current(tensor).requires_grad
    value = ordinary(tensor)
    pending.settle_all()
    if not isinstance(tensor, Deferred):
        return tensor
    with suspended():
        return value.requires_grad_(requires_grad)


_SHARING = "numpy", "__array__", "__dlpack__"


def _reads(name: str) -> None:
    def read(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        value = with_data(self)
        if name in _SHARING and value is not self and not value.requires_grad:
            value = lend(handles[id(self)], value)
        with suspended() if state.scope else nullcontext():
            result = getattr(value, name)(*args, **kwargs)
        if state.scope is None:
            update_mode()
        return result

    read.__name__ = name
    _method(read)


for _name in (
    *("item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__complex__"),
    *("__index__", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "__dlpack__"),
    *("data_ptr", "untyped_storage", "storage", "share_memory_", "is_shared", "is_pinned"),
):
    _reads(_name)


def set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Serves `tensor.data = value`, for any two tensors."""
    if isinstance(tensor, Deferred) and isinstance(value, torch.Tensor):
        handle = handles[id(tensor)]
        with torch.no_grad(), recording(handle.scope):
            if value.shape == tensor.shape and value.dtype == tensor.dtype:
                old = _current(tensor)
                handle.move_to(Base(old))  # its former views keep the old value
                tensor.copy_(value)
            elif _current(tensor).requires_grad:
                raise Error("a recorded tensor's data can only be replaced by data of its shape")
            else:
                writes.rebind(tensor, value[...])  # type: ignore[arg-type]
        return
    if isinstance(value, Deferred):
        value = ordinary(value)
    if state.watched or state.written or state.copied:
        pending.before_replacing(tensor)
    with internals.without_dispatch():
        internals.set_data(tensor, value)


_attribute("data", lambda self: self.detach(), set_data)


# Casts


def _casts(name: str, spares_weights: bool) -> None:
    """A cast that the user wrote rounds even under autocast. But `x.to(weight.dtype)` is how a
    model follows its weights, and would do nothing if they were float32."""
    own = getattr(torch.Tensor, name)

    def cast(self: Deferred, *args: Any, **kwargs: Any) -> Any:
        scope = state.scope or handles[id(self)].scope
        state.spared_types = scope.weight_types if spares_weights else frozenset()
        try:
            return own(self, *args, **kwargs)
        finally:
            state.spared_types = None

    setattr(Deferred, name, cast)


for _name in ("half", "bfloat16", "to", "type", "type_as"):
    _casts(_name, spares_weights=_name not in ("half", "bfloat16"))


# Subclasses


@cache
def _deferred_kind_of(cls: type) -> type[Deferred]:
    if issubclass(cls, Deferred):
        return cls
    return type(cls.__name__, (cls, Deferred), {"ordinary_class": cls})


@_method
def as_subclass(self: Deferred, cls: Any) -> Any:
    """Returns a deferred tensor that is of the user's class too."""
    source = handles[id(self)]
    handle = Handle(source.base, source.layout, source.scope)
    handle.views, handle.viewed, handle.offset = source.views, source.viewed, source.offset
    if issubclass(Deferred, cls):
        return tensor_for(handle)
    return tensor_for(handle, _deferred_kind_of(cls))


# Autograd


@_method
def requires_grad_(self: Deferred, requires_grad: bool = True) -> Deferred:
    snapshot, handle = _current(self), handles[id(self)]
    if requires_grad and not snapshot.requires_grad:
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            raise Error("only Tensors of floating point dtype can require gradients")
        make_leaf(handle)
    elif snapshot.requires_grad and not requires_grad:
        if snapshot.leaf is None:
            raise Error("you can only change requires_grad flags of leaf variables")
        handle.move_to(Base(apply(alias(snapshot.layout, False), [snapshot], (), handle.scope)[0]))
    return self


class RecordedNode:
    """The `grad_fn` of a recorded result. Anything but its name needs the value, and the node by
    which autograd's engine would reach the recording."""

    def __init__(self, snapshot: Snapshot, scope: Scope) -> None:
        self._snapshot, self._scope = snapshot, scope

    def name(self) -> str:
        return "RecordedBackward"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        (tensor,) = hand_over([self._snapshot], self._scope)
        return getattr(tensor.grad_fn, name)


def _grad_fn(self: Deferred) -> Any:
    snapshot = _current(self)
    if snapshot.original is not None:
        return snapshot.original.grad_fn
    if snapshot.call is not None:
        return snapshot.call.node()
    if not snapshot.requires_grad or snapshot.leaf is not None:
        return None
    return RecordedNode(snapshot, handles[id(self)].scope)


def _grad(self: Deferred) -> torch.Tensor | None:
    original, own = _current(self).original, handles[id(self)].grad
    return original.grad if own is None and original is not None and original.is_leaf else own


_attribute("requires_grad", lambda self: _current(self).requires_grad, requires_grad_)
_attribute("grad_fn", _grad_fn)
_attribute("is_leaf", lambda self: _grad_fn(self) is None)
_attribute("grad", _grad, lambda self, grad: setattr(handles[id(self)], "grad", grad))


def _hook_on(snapshot: Snapshot, hook: Callable[[torch.Tensor], Any]) -> RemovableHandle:
    if snapshot.original is not None:
        return snapshot.original.register_hook(hook)  # type: ignore[no-any-return, no-untyped-call]
    if snapshot.hooks is None:
        snapshot.hooks = OrderedDict()
    removable = RemovableHandle(snapshot.hooks)
    snapshot.add_hook(removable.id, hook)
    return removable


@_method
def register_hook(self: Deferred, hook: Callable[[torch.Tensor], Any]) -> RemovableHandle:
    if not self.requires_grad:
        raise Error("cannot register a hook on a tensor that doesn't require gradient")
    return _hook_on(_current(self), hook)


@_method
def retain_grad(self: Deferred) -> None:
    reference = weakref.ref(handles[id(self)])

    def keep(gradient: torch.Tensor) -> None:
        if (handle := reference()) is not None:
            handle.grad = gradient.clone() if handle.grad is None else handle.grad + gradient

    if not self.requires_grad:
        raise Error("can't retain_grad on Tensor that has requires_grad=False")
    if (snapshot := _current(self)).original is None and not self.is_leaf:
        snapshot.add_hook(RETAINING, keep)
    elif not self.is_leaf:
        register_hook(self, keep)


@_method
def backward(
    self: Deferred,
    gradient: torch.Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    _backward(self, gradient, retain_graph, create_graph, inputs=inputs)


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, torch.Tensor) else list(given)


class _Roots:
    """The start of a backward pass, as tensors that autograd's own engine can take."""

    def __init__(self, outputs: Any, seeds: Any, inputs: Sequence[Any], create_graph: bool) -> None:
        outputs = _listed(outputs)
        seeds = [None] * len(outputs) if seeds is None else _listed(seeds)
        scope = scope_among([outputs, seeds, inputs])
        assert scope is not None
        for output, seed in zip(outputs, seeds, strict=True):
            if isinstance(output, Deferred):
                _require_differentiable(output, seed)
        if create_graph:
            hand_over([_current(x) for x in outputs if isinstance(x, Deferred)], scope)
        self.outputs: list[torch.Tensor] = []
        self.seeds: list[torch.Tensor | None] = []
        recorded, recorded_seeds = [], []
        for output, seed in zip(outputs, seeds, strict=True):
            if isinstance(native := _in_autograd(output), Deferred):
                recorded.append(_current(native))
                recorded_seeds.append(seed)
            else:
                self.outputs.append(native)
                is_deferred = isinstance(seed, Deferred)
                self.seeds.append(with_history(_current(seed), scope) if is_deferred else seed)
        self.route = Route(recorded, scope)
        self.route.seeds = recorded_seeds

    def bridge(self, inputs: Sequence[torch.Tensor] | None, retains: bool) -> None:
        """Joins the recorded part to the rest. With `inputs`, no other leaf needs a gradient."""
        route = self.route
        if inputs is not None:
            asked = set(map(id, inputs))
            route.fills_leaves = False
            route.sources = [
                source
                for source in route.sources
                if id(source.original) in asked or not source.original.is_leaf  # type: ignore[union-attr]
            ]
        if route.sources:
            self.outputs += route.bridged(lambda: [torch.zeros((), device="cpu")])
            self.seeds.append(None)
        elif route.roots:
            with torch.no_grad():
                route.go_back((), retains)


def _require_differentiable(output: Deferred, seed: torch.Tensor | None) -> None:
    if not output.requires_grad:
        raise Error("element 0 of tensors does not require grad and does not have a grad_fn")
    if seed is None and (output.shape.numel() != 1 or output.dtype.is_complex):
        raise Error("grad can be implicitly created only for real scalar outputs")


def _in_autograd(tensor: Any) -> Any:
    """Returns the tensor of autograd's own graph that a deferred one stands for, if any."""
    if isinstance(tensor, Deferred) and (original := _current(tensor).original) is not None:
        return original
    return tensor


def _catching(stack: ExitStack, inputs: Sequence[Any]) -> dict[int, torch.Tensor]:
    """Returns a mapping that the backward pass fills with the deferred inputs' gradients."""
    caught: dict[int, torch.Tensor] = {}
    for position, tensor in enumerate(inputs):
        if isinstance(tensor, Deferred):
            stack.enter_context(register_hook(tensor, _catcher(caught, position)))
    return caught


def _catcher(caught: dict[int, torch.Tensor], position: int) -> Callable[[torch.Tensor], None]:
    return lambda gradient: caught.__setitem__(position, gradient)


def _in_the_engine(stack: ExitStack) -> None:
    """Leaves any recording block, since the engine's own work has to be real."""
    if state.scope is not None:
        stack.enter_context(suspended())
    else:
        stack.callback(update_mode)
        update_mode()


def _backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Any = None,
    inputs: Any = None,
) -> None:
    """Serves `torch.autograd.backward`."""
    retains = create_graph if retain_graph is None else retain_graph
    asked = _listed(inputs) if inputs is not None and len(_listed(inputs)) else None
    seeds = grad_variables if grad_tensors is None else grad_tensors
    with ExitStack() as stack:
        stack.enter_context(suspending_collection())
        roots = _Roots(tensors, seeds, asked or (), create_graph)
        roots.route.accumulates = True
        targets = [_in_autograd(x) for x in asked or ()]
        real = [x for x in targets if not isinstance(x, Deferred)] if asked else None
        caught = _catching(stack, targets)
        _in_the_engine(stack)
        roots.bridge(real, retains)
        if roots.outputs and real != []:
            torch.autograd.backward(roots.outputs, roots.seeds, retains, create_graph, inputs=real)
    for position, gradient in caught.items():
        earlier = targets[position].grad
        targets[position].grad = gradient if earlier is None else earlier + gradient


def _grad_of(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[torch.Tensor | None, ...]:
    """Serves `torch.autograd.grad`."""
    retains = create_graph if retain_graph is None else retain_graph
    inputs = _listed(inputs)
    roots = _Roots(outputs, grad_outputs, inputs, create_graph or is_grads_batched)
    targets = [_in_autograd(x) for x in inputs]
    real = {at: x for at, x in enumerate(targets) if not isinstance(x, Deferred)}
    with ExitStack() as stack:
        found: dict[int, Any] = _catching(stack, targets)
        _in_the_engine(stack)
        roots.bridge(list(real.values()), retains)
        if roots.route.sources and len(real) < len(targets):
            real |= {-1 - at: x.original for at, x in enumerate(roots.route.sources)}  # so it runs
        if roots.outputs and real:
            taken = torch.autograd.grad(
                roots.outputs,
                list(real.values()),
                roots.seeds,
                retains,
                create_graph,
                allow_unused=True,
                is_grads_batched=is_grads_batched,
            )
            found |= zip(real, taken, strict=True)
    gradients = [found.get(position) for position in range(len(inputs))]
    if materialize_grads:
        pairs = zip(inputs, gradients, strict=True)
        return tuple(torch.zeros_like(x) if dx is None else dx for x, dx in pairs)
    if not allow_unused and any(gradient is None for gradient in gradients):
        raise Error(
            "One of the differentiated Tensors appears to not have been used in the graph. Set "
            "allow_unused=True if this is the desired behavior."
        )
    return tuple(gradients)


Deferred.handlers[torch.autograd.backward] = _backward
Deferred.handlers[torch.autograd.grad] = _grad_of
