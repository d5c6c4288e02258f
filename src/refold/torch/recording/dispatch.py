"""What happens for each operator: it is recorded, or run, or it first has to wait for others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from refold.errors import Error
from refold.torch import internals
from refold.torch.capture.calls import Given, Made, Operand
from refold.torch.capture.operators import (
    facts_of,
    leaves_of,
    mapped,
    replaced,
    tensors_among,
    written_by,
)
from refold.torch.layouts import CPU, layout_of
from refold.torch.plans import stops_at_the_plan
from refold.torch.preparation import Scope
from refold.torch.recording import operations, pending, writes
from refold.torch.recording.deferred import (
    Base,
    Deferred,
    Handle,
    apply,
    deferred,
    handles,
    make_leaf_if_asked,
    scope_among,
    tensor_for,
)
from refold.torch.recording.functions import run_in_pytorch
from refold.torch.recording.operations import AtenOperation, Number, OperatorCall, View
from refold.torch.recording.snapshots import Snapshot
from refold.torch.recording.sources import address_of, is_plain
from refold.torch.recording.state import Hooks, state, suspended

aten = torch.ops.aten

# A Python number beside a tensor of floats in one of these may become an input of the step.
_TAKE_ANY_NUMBER = {
    *("add", "sub", "rsub", "mul", "div", "pow", "lerp", "masked_fill", "fill"),
    *("eq", "ne", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max"),
}
_CASTS = {aten.to.dtype, aten.to.device, aten.to.dtype_layout, aten._to_copy.default}
_ATOMS = {int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


class Mode(internals.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees every operator of a thread that is recording, or that has anything pending."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would wrap the handler, and double its time

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would do nothing for as long as a value is pending."""
        return state.scope is None

    @internals.hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for cls in types:
            if not issubclass(cls, Deferred) and internals.is_wrapper(cls):
                # The subclass breaks the call into operators on plain tensors.
                return NotImplemented if state.scope else _pass_on(op, args, kwargs)
        if state.scope is not None:
            return _record(op, args, kwargs, state.scope)
        if not types or (scope := scope_among([*args, *kwargs.values()])) is None:
            return _pass_on(op, args, kwargs)
        # PyTorch has reached a deferred tensor without asking its `__torch_function__`.
        state.scope = scope
        try:
            with internals.without_subclass_handlers():
                return _record(op, args, kwargs, scope)
        finally:
            state.scope = None


def _pass_on(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator on tensors with data, once nothing pending can be harmed by that."""
    if isinstance(op, internals.OpOverload):
        with internals.without_subclass_handlers():
            if state.written and any(address_of(x) in state.written for x in _dense(args, kwargs)):
                pending.compute_effects()
            if state.watched and facts_of(op).writes:
                for tensor in _dense(written_by(op, args, kwargs), {}):
                    pending.before_write(tensor, always_copies=False)
    return op(*args, **kwargs)


def _dense(args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Returns the tensors among the arguments that have a storage of their own."""
    return [
        x for x in tensors_among(args, kwargs) if is_plain(x) and not internals.is_wrapper(type(x))
    ]


def _record(op: Any, args: Any, kwargs: Any, scope: Scope) -> Any:
    if (special := _special_case(op)) and (
        made := special(op, args, kwargs, scope)
    ) is not NotImplemented:
        return made
    given = args
    if op is aten.as_strided.default and len(args) > 3 and args[3] is not None:
        # An operation knows no offsets but those from the start of its input.
        args = (*args[:3], args[3] - args[0].storage_offset())
    key: list[Any] = [op]
    tensors: list[torch.Tensor] = []
    numbers: list[float] = []
    takes_numbers = _takes_any_number(op) and _has_floats(args[0])
    if not (_describe(args, key, tensors, numbers if takes_numbers else None)):
        return run_in_pytorch(op, args, kwargs, scope)
    if kwargs and not _describe([*kwargs, *kwargs.values()], key, tensors, None):
        return run_in_pytorch(op, args, kwargs, scope)

    inputs, is_tracked = [], torch.is_grad_enabled()
    for tensor in tensors:
        if (handle := handles.get(id(tensor))) is not None:
            if handle.is_new:
                make_leaf_if_asked(handle, tensor)
            inputs.append(handle.current())
        elif is_plain(tensor):
            inputs.append(pending.snapshot_of(tensor))
        else:
            return run_in_pytorch(op, args, kwargs, scope)
    operands = tuple([(x.layout, is_tracked and x.requires_grad) for x in inputs])
    precision = scope.precision(
        internals.callers_autocast(inputs[0].layout.device if inputs else CPU)
    )
    spared = state.spared_types
    if precision.autocast and spared is None and op in _CASTS and type(args[0]) is torch.Tensor:
        spared = scope.weight_types  # it may be a cast that the user wrote, of an input
    if spared is not None:
        precision = precision._replace(unrounded=spared & precision.unrounded)
    try:
        operation = operations.known[tuple(key), operands, precision]
    except KeyError:
        call = OperatorCall(tuple(key), op, *_template(args, kwargs, takes_numbers))
        named = tuple(Operand(*operand) for operand in operands)
        try:
            operation = operations.aten_operation(call, named, precision, tuple(numbers))
        except Exception as error:
            return _after_a_failed_trace(error, op, given, kwargs, scope)
    if operation is None:
        return _without_a_graph(op, given, kwargs, scope)
    outputs = apply(operation, inputs, tuple(numbers), scope)
    return _returned(operation, tensors, inputs, outputs, scope)


def _after_a_failed_trace(error: Exception, op: Any, args: Any, kwargs: Any, scope: Scope) -> Any:
    """It may have failed only for want of data, so PyTorch's kernel has the last word."""
    try:
        return run_in_pytorch(op, args, kwargs, scope)
    except Error:  # its inputs could not be computed
        if "meta" in str(error).lower() or "not allocated" in str(error):
            raise
        raise error from None


@cache
def _takes_any_number(op: Any) -> bool:
    return facts_of(op).name.removesuffix("_") in _TAKE_ANY_NUMBER


def _has_floats(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.dtype.is_floating_point


def _describe(
    parts: Sequence[Any], key: list[Any], tensors: list[torch.Tensor], numbers: list[float] | None
) -> bool:
    """Adds some arguments to a key, but for their tensors and perhaps their numbers. Returns False
    if one is an object, such as a generator, that no key can stand for."""
    for part in parts:
        kind = type(part)
        if numbers is not None and (kind is float or kind is int):
            numbers.append(part)
            key.append(kind)
        elif kind in _ATOMS:
            key.append(part)
        elif isinstance(part, torch.Tensor):
            tensors.append(part)
            key.append(torch.Tensor)
        elif kind is list or kind is tuple:
            key.append((len(part),))
            if not _describe(part, key, tensors, None):
                return False
        elif kind is float or kind is bool or kind is complex:
            key.append((repr(part),))  # since 1.0 and True are equal, and so are 0.0 and -0.0
        else:
            return False
    return True


def _template(args: Any, kwargs: Any, takes_numbers: bool) -> tuple[Any, Any]:
    """Returns the arguments with placeholders, numbered in the order in which `_describe` went."""
    tensors, numbers = iter(range(2**31)), iter(range(2**31))
    args, kwargs = mapped((args, kwargs), lambda _: Given(next(tensors)))
    if takes_numbers:
        args = tuple(Number(next(numbers)) if type(x) in (int, float) else x for x in args)
    if stops_at_the_plan():  # a model on the meta device is planned for the CPU
        return replaced((args, kwargs), torch.device, lambda x: CPU if x.type == "meta" else x)  # type: ignore[no-any-return]
    return args, kwargs


def _returned(
    operation: AtenOperation,
    tensors: Sequence[torch.Tensor],
    inputs: Sequence[Snapshot],
    outputs: Sequence[Snapshot],
    scope: Scope,
) -> Any:
    """Makes the operation's writes, and the tensors that its operator returns."""
    count = len(outputs) - len(operation.written)
    if operation.written:
        # A running mean that is updated in passing is no part of autograd's graph.
        is_declared = bool(facts_of(operation.call.op).writes)
        is_tracked = is_declared and torch.is_grad_enabled()
        for position, new in zip(operation.written, outputs[count:], strict=True):
            writes.replace(tensors[position], new, scope, is_tracked)
    made: list[torch.Tensor] = []
    for number in range(count):
        if operation.results[number].view_offset is not None:
            made.append(_view(operation, number, tensors[0], inputs[0], outputs[number], scope))
        else:
            made.append(deferred(outputs[number], scope))
            if not tensors or operation.call.kwargs:
                handles[id(made[-1])].is_new = not outputs[number].requires_grad
    if type(operation.returned) is Made:
        return made[0]
    returned = replaced(operation.returned, Made, lambda x: made[x.position])
    return replaced(returned, Given, lambda x: tensors[x.position])


def _view(
    operation: AtenOperation,
    number: int,
    viewed: torch.Tensor,
    before: Snapshot,
    own: Snapshot,
    scope: Scope,
) -> Deferred:
    is_tracked = torch.is_grad_enabled() and facts_of(operation.call.op).name != "detach"
    link, offset = View(operation, number, is_tracked), operation.results[number].view_offset or 0
    if (parent := handles.get(id(viewed))) is None:
        handle = Handle(Base(None, home=viewed), own.layout, scope)
        handle.views, handle.viewed = (link,), (before, own)
        handle.offset = viewed.storage_offset() + offset  # type: ignore[assignment]
    else:
        handle = Handle(parent.base, own.layout, scope)
        whole = parent.viewed[0] if parent.viewed else before
        handle.views, handle.viewed = (*parent.views, link), (whole, own)
        handle.offset = parent.offset + offset
    if not own.requires_grad and own.holder() is not None:
        state.fresh.append(handle)
    return tensor_for(handle)


def _without_a_graph(op: Any, args: Any, kwargs: Any, scope: Scope) -> Any:
    """Only as much as depends on values runs now: a mask is read, and then indexes as positions."""
    name = facts_of(op).name
    if name == "masked_select":
        with _Nested():
            values, mask = aten.broadcast_tensors(args)
            return values[mask]
    if name in ("index", "index_put", "index_put_") and any(map(_is_mask, args[1])):
        with _Nested():
            parts = [x.nonzero(as_tuple=True) if _is_mask(x) else [x] for x in args[1]]
            return op(args[0], leaves_of(parts), *args[2:], **kwargs)
    if internals.is_composite(op) and not facts_of(op).needs_data:
        with _Nested(), internals.autocast_as_caller(op, tensors_among(args, kwargs)):
            return internals.run_composite(op, args, kwargs)
    return run_in_pytorch(op, args, kwargs, scope)


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8) and index.ndim > 0


class _Nested:
    """A block, inside the mode's handler, whose operators the mode sees again."""

    def __enter__(self) -> None:
        internals.push_mode(Hooks.mode)

    def __exit__(self, *_: object) -> None:
        internals.pop_mode()


# Operators that are not simply recorded. Each returns NotImplemented to have that done after all.

_Special = Callable[[Any, Any, Any, Scope], Any]


@cache
def _special_case(op: Any) -> _Special | None:
    if not isinstance(op, internals.OpOverload) or op.namespace == "profiler":
        return lambda op, args, kwargs, scope: op(*args, **kwargs)
    facts = facts_of(op)
    if facts.name in ("detach", "resolve_conj", "resolve_neg"):
        return _on_the_way_to_its_data
    if facts.name == "_to_copy":
        return _on_the_way_to_the_host
    if facts.name == "lift_fresh":
        return _constant
    if torch.Tag.inplace_view in op.tags or facts.name == "detach_":
        return _changing_its_layout
    return _writing_to_data if facts.writes else None


def _on_the_way_to_its_data(op: Any, args: Any, kwargs: Any, scope: Scope) -> Any:
    """`data`, `numpy` and `tolist` call these on a tensor with data, and need one back."""
    return NotImplemented if isinstance(args[0], Deferred) else _pass_on(op, args, kwargs)


def _on_the_way_to_the_host(op: Any, args: Any, kwargs: Any, scope: Scope) -> Any:
    """`tolist` copies a GPU's tensor with data to the CPU, and reads that copy's memory."""
    (tensor,) = args
    if kwargs.get("device") != CPU or not tensor.is_cuda or isinstance(tensor, Deferred):
        return NotImplemented
    is_learning = tensor.requires_grad and torch.is_grad_enabled()
    return NotImplemented if is_learning else _pass_on(op, args, kwargs)


def _constant(op: Any, args: Any, kwargs: Any, scope: Scope) -> Any:
    """What `torch.tensor` has made may be written to with values that are yet to be computed."""
    (tensor,) = args
    if (
        isinstance(tensor, Deferred)
        or not tensor.is_cpu
        or not tensor.untyped_storage().resizable()
    ):
        return tensor
    made = deferred(Snapshot(layout_of(tensor), data=tensor), scope)
    handles[id(made)].is_new = True
    return made


def _changing_its_layout(op: Any, args: Any, kwargs: Any, scope: Scope) -> Any:
    """Such as `unsqueeze_`, which makes a tensor into a view of what it was."""
    tensor, name = args[0], facts_of(op).name.removesuffix("_")
    if not isinstance(tensor, Deferred):
        pending.before_write(tensor, always_copies=True)
        with suspended(), torch.set_grad_enabled(tensor.requires_grad):
            return op(*args, **kwargs)
    if name == "detach" and not pending.snapshot_of(tensor).requires_grad:
        return tensor
    if name in ("resize", "resize_as", "set"):
        return run_in_pytorch(op, args, kwargs, scope)
    with _Nested():
        writes.rebind(tensor, getattr(aten, name)(*args, **kwargs))
    return tensor


def _writing_to_data(op: Any, args: Any, kwargs: Any, scope: Scope) -> Any:
    """A write into a tensor with data is simply made, if its inputs are known and none learns."""
    targets = written_by(op, args, kwargs)
    homes = [handles[id(x)].base.home if isinstance(x, Deferred) else x for x in targets]
    if any(home is None for home in homes):
        return NotImplemented
    tensors = tensors_among(args, kwargs)
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return NotImplemented
    if any(address_of(x) in state.written for x in _dense(tensors, {})):
        return NotImplemented
    if any(handles[id(x)].current().holder() is None for x in tensors if isinstance(x, Deferred)):
        return NotImplemented
    for home in _dense(homes, {}):
        pending.before_write(home, always_copies=True)

    def with_data(tensor: torch.Tensor) -> torch.Tensor:
        return handles[id(tensor)].on_its_memory() if isinstance(tensor, Deferred) else tensor

    with suspended():
        given, named = mapped((args, kwargs), with_data)
        originals = dict(zip(map(id, written_by(op, given, named)), targets, strict=True))
        return mapped(op(*given, **named), lambda x: originals.get(id(x), x))
