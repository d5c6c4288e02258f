"""The tensor that a prepared model gives: it has a shape and a type, but perhaps no data yet.

Once its value is known and it needs no gradient, the same Python object becomes an ordinary tensor.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from refold.ir.dtypes import UINT32
from refold.torch import internals
from refold.torch.layouts import Layout, layout_of
from refold.torch.preparation import Scope
from refold.torch.recording.operations import (
    AtenOperation,
    Numbers,
    Operation,
    View,
    alias,
    write_back,
)
from refold.torch.recording.snapshots import Record, Snapshot
from refold.torch.recording.sources import source_of, watch
from refold.torch.recording.state import Hooks, recording, state, suspended

SMALL = 2**15  # elements, up to which an operator on known tensors simply runs
SMALL_IF_IT_WAS = 8 * SMALL  # the same, for a line of the model that has simply run before
MOST_ANSWERS = 2**14  # lines for which a model remembers that


class Loan(NamedTuple):
    """A value that NumPy has, and may write to unseen."""

    views: tuple[View, ...]  # which lead to it from its base
    scope: Scope
    lent: torch.Tensor
    seen: torch.Tensor  # what it held when last looked at


class Base:
    """What a tensor shares with its views: the value of all their memory.

    That is a `snapshot`, unless they are views of a tensor with data, which is then their `home`.
    """

    __slots__ = ("count", "home", "loans", "must_keep", "snapshot", "was_declined")

    def __init__(self, snapshot: Snapshot | None, home: torch.Tensor | None = None) -> None:
        self.snapshot, self.home = snapshot, home
        self.count = 0  # of the deferred tensors that share it
        self.loans: list[Loan] | None = None
        self.must_keep = False  # `keep` names it
        self.was_declined = False  # a step had no space to keep it

    def current(self) -> Snapshot:
        if self.home is not None:
            return source_of(self.home)
        assert self.snapshot is not None
        for loan in self.loans or ():
            self.snapshot = _after_any_write(self.snapshot, loan)
        return self.snapshot


class Handle:
    """Refold's side of one deferred tensor. It is kept apart from the tensor's attributes, which a
    subclass may copy or replace."""

    __slots__ = (
        "__weakref__",
        "base",
        "grad",
        "is_new",
        "layout",
        "live",
        "offset",
        "scope",
        "tensor",
        "viewed",
        "views",
    )
    tensor: weakref.ref[Deferred]

    def __init__(self, base: Base, layout: Layout, scope: Scope) -> None:
        self.base, self.layout, self.scope, self.live = base, layout, scope, state.live
        self.views: tuple[View, ...] = ()  # which lead to it from its base
        self.viewed: tuple[Snapshot, Snapshot] | None = (
            None  # a value of the base, and its own then
        )
        self.offset = 0  # in its base
        self.grad: torch.Tensor | None = None
        self.is_new = False  # a factory made it, and may yet set `requires_grad` behind our back
        base.count += 1

    def current(self) -> Snapshot:
        """Returns its value now. A view is made again if its base has been written to."""
        whole = self.base.current()
        if not self.views:
            return whole
        if self.viewed is None or self.viewed[0] is not whole:
            own = whole
            for view in self.views:
                operation = view.on(own.layout, own.requires_grad)
                own = apply(operation, [own], (), self.scope)[view.number]
            self.viewed = whole, own
        return self.viewed[1]

    def on_its_memory(self) -> torch.Tensor:
        """Returns its value as a view of its base's, which must be known."""
        value = self.base.current().tensor() if self.base.home is None else self.base.home
        for view in self.views:
            value = view.operation.eagerly([value], ())[view.number]
        return value

    def move_to(self, base: Base, views: tuple[View, ...] = ()) -> None:
        self.base.count -= 1
        self.base, self.views, self.viewed = base, views, None
        base.count += 1


handles: dict[int, Handle] = {}  # by the id of each deferred tensor, of any thread


class Deferred(torch.Tensor):
    """`methods.py` adds whatever needs a value or autograd."""

    handlers: ClassVar[dict[Callable[..., Any], Callable[..., Any]]] = {}  # for torch's functions
    ordinary_class: ClassVar[type] = torch.Tensor  # what it becomes

    @classmethod
    @internals.hidden_from_dynamo
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in cls.handlers:
            return cls.handlers[func](*args, **kwargs)
        if state.scope is None:
            if (scope := scope_among([*args, *kwargs.values()])) is not None:
                with recording(scope):
                    return cls.__torch_function__(func, types, args, kwargs)
        elif len(types) > 1 or cls is not Deferred:
            return _with_other_subclasses(cls, func, types, args, kwargs)
        with internals.without_subclass_handlers():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return Hooks.mode.__torch_dispatch__(op, types, args, kwargs)

    def __del__(self) -> None:
        if handles is not None:  # Python is not shutting down
            _forget(self)


def _with_other_subclasses(
    cls: type[Deferred], func: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    """Lets a subclass of the user's, such as one that carries metadata, have its usual say."""
    others = [x for x in types if not issubclass(x, Deferred) and x is not torch.Tensor]
    if others and cls is Deferred:
        return others[0].__torch_function__(func, tuple(others), args, kwargs)
    with internals.without_subclass_handlers():
        made = func(*args, **kwargs)
        if cls is Deferred or func in torch.overrides.get_default_nowrap_functions():
            return made
        return internals.converted(made, cls.ordinary_class)


def _forget(tensor: torch.Tensor) -> None:
    if (handle := handles.pop(id(tensor), None)) is not None:
        handle.base.count -= 1
        handle.live.pop(id(tensor), None)


def scope_among(parts: Sequence[Any]) -> Scope | None:
    """Returns the scope of the first deferred tensor among some arguments."""
    for part in parts:
        if isinstance(part, Deferred) and id(part) in handles:
            return handles[id(part)].scope
        if isinstance(part, list | tuple) and (scope := scope_among(part)):
            return scope
    return None


def tensor_for(handle: Handle, cls: type[Deferred] = Deferred) -> Deferred:
    layout = handle.layout
    tensor: Deferred = internals.without_memory(
        cls, layout.shape, layout.strides, handle.offset, layout.dtype, layout.device
    )
    handle.tensor = weakref.ref(tensor)
    handles[id(tensor)] = handle.live[id(tensor)] = handle
    return tensor


def deferred(snapshot: Snapshot, scope: Scope) -> Deferred:
    """Returns a new tensor with that value, which shares its memory with no other."""
    handle = Handle(Base(snapshot), snapshot.layout, scope)
    if snapshot.data is not None:
        state.fresh.append(handle)
    return tensor_for(handle)


def lend(handle: Handle, value: torch.Tensor) -> torch.Tensor:
    """Returns a copy of a deferred tensor's value. A write to the copy reaches the tensor too."""
    if handle.base.home is not None:
        return value
    with suspended():
        loan = Loan(
            handle.views, handle.scope, value.contiguous().clone(), value.contiguous().clone()
        )
    handle.base.loans = [*(handle.base.loans or ()), loan]
    return loan.lent


def _after_any_write(whole: Snapshot, loan: Loan) -> Snapshot:
    with suspended():
        if torch.equal(*[x.view(-1).view(torch.uint8) for x in (loan.lent, loan.seen)]):
            return whole
        new = loan.seen.copy_(loan.lent).clone()
        operation = write_back(whole.layout, loan.views, False, (whole.requires_grad, False))
        return apply(operation, [whole, Snapshot(layout_of(new), data=new)], (), loan.scope)[0]


def make_leaf(handle: Handle) -> None:
    """Has a tensor with no history require a gradient, and keep that as its `grad`."""
    (leaf,) = apply(alias(handle.layout, True), [handle.current()], (), handle.scope)
    leaf.leaf = weakref.ref(handle)
    handle.move_to(Base(leaf))


def make_leaf_if_asked(handle: Handle, tensor: torch.Tensor) -> None:
    """A factory such as `torch.zeros(requires_grad=True)` tells only autograd's engine."""
    handle.is_new = False
    if internals.engine_requires_grad(tensor):
        make_leaf(handle)


def apply(
    operation: Operation, inputs: Sequence[Snapshot], numbers: Numbers, scope: Scope
) -> list[Snapshot]:
    """Records an operation, or simply runs it if its inputs are known and it is cheap."""
    data = None
    if not operation.is_view and _may_run_now(operation, inputs, scope):
        data = operation.eagerly([x.tensor() for x in inputs], numbers)
        if not operation.learns:
            return [Snapshot(layout_of(y), data=y.resolve_conj().resolve_neg()) for y in data]
    if operation.is_random:
        inputs = [*inputs, _random_key()]
    record = Record(operation, inputs, numbers, scope, state.module, state.is_going_back)
    state.records_since_run += 1
    if operation.faults and data is None:
        _check_if_known(record)
    made = [
        Snapshot(result.layout, result.requires_grad, record, number)
        for number, result in enumerate(operation.results)
    ]
    if data is not None:
        record.is_checked = True
        for snapshot, tensor in zip(made, data, strict=True):
            snapshot.data, snapshot.layout = tensor, layout_of(tensor)
    return made


def _may_run_now(operation: Operation, inputs: Sequence[Snapshot], scope: Scope) -> bool:
    for snapshot in inputs:
        if (holder := snapshot.holder()) is None or holder.is_weight:
            return False
    if operation.learns:  # a step will compute it again for its gradient, and must draw the same
        return not operation.is_random and _is_small(operation, scope)
    return not state.is_in_model or _is_small(operation, scope)


def _is_small(operation: Operation, scope: Scope) -> bool:
    """A line of the model keeps the answer that it first got, as far as it can. Otherwise the
    recordings of short and long batches would differ, and could not share a plan."""
    if operation.size <= 1 or operation.size == math.inf:
        return operation.size <= 1
    line = id(state.module), operation.kind
    scope.sightings[line] += 1
    key, answers = (line, scope.sightings[line]), scope.preparation.small_operations
    was_small = answers.get(key, operation.size <= SMALL)
    if len(answers) < MOST_ANSWERS or key in answers:
        answers[key] = was_small and operation.size <= SMALL_IF_IT_WAS
    return was_small and operation.size <= SMALL_IF_IT_WAS


def _random_key() -> Snapshot:
    """It comes from PyTorch's generator, so that seeding that, or restoring its state, works."""
    key = torch.randint(2**32, (2,), device="cpu").to(getattr(torch, UINT32.name))
    return Snapshot(layout_of(key), data=key)


def _check_if_known(record: Record) -> None:
    """A bad index or label that is known already raises at the line that passed it."""
    operation = record.operation
    assert isinstance(operation, AtenOperation)
    inputs = [record.inputs[at] for at in operation.checked_inputs]
    holders = [x.holder() for x in inputs]
    if all(x and x.data is not None and x.data.is_cpu and not x.data.is_complex() for x in holders):
        operation.check([x.tensor() for x in inputs])
        record.is_checked = True
    else:
        state.unchecked.append(record)


def settle(candidates: Sequence[Handle]) -> None:
    """Turns those tensors into ordinary ones whose values are known, if autograd can do without
    their records. Tensors that share memory change together or not at all. Recording must be
    suspended."""
    groups: dict[Base, dict[Handle, Deferred]] = {}
    for handle in candidates:
        if (tensor := handle.tensor()) is not None and id(tensor) in handles:
            groups.setdefault(handle.base, {})[handle] = tensor
    for base, group in groups.items():
        if len(group) != base.count or not all(map(_can_settle, group, group.values())):
            continue
        if (holder := base.current().holder()) is not None:
            values = [handle.on_its_memory() for handle in group]
        elif base.count == 1 and base.home is None:  # a view that has outlived its base
            own = next(iter(group)).current()
            if (holder := own.holder()) is None:
                continue
            values = [own.tensor()]
        else:
            continue
        if holder.version is None and base.home is None:
            watch(holder)
        for (handle, tensor), value in zip(group.items(), values, strict=True):
            snapshot = handle.current()
            _forget(tensor)
            ordinary = value.detach().requires_grad_(snapshot.requires_grad)
            internals.become(tensor, ordinary, type(tensor).ordinary_class)
            if snapshot.requires_grad:  # a leaf, whose gradient autograd accumulates from now on
                snapshot.original, snapshot.leaf = tensor, None
                snapshot.data, snapshot.record = value.detach(), None
                watch(snapshot)


def _can_settle(handle: Handle, tensor: Deferred) -> bool:
    if not internals.is_held_only_by_python(tensor) or handle.grad is not None:
        return False
    if handle.is_new:
        make_leaf_if_asked(handle, tensor)
    snapshot = handle.current()
    if not snapshot.requires_grad:
        return not internals.engine_requires_grad(tensor)
    is_leaf = snapshot.leaf is not None and snapshot.original is None
    return is_leaf and handle.base.count == 1 and not snapshot.hooks
