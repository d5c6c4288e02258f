"""The tensor that stands for a weight in its file.

It has a shape and a type but no memory. An operator that reads it is given its decoded values: in
a recording those are deferred, and so never stored. Outside one, they last for that operator.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import torch

from refold.errors import Error
from refold.ir.types import TensorType
from refold.torch import internals
from refold.torch.capture.operators import facts_of, replaced, written_by
from refold.torch.layouts import CPU, META
from refold.torch.loading import piecewise
from refold.torch.loading.storage import Storage, combined
from refold.torch.memories import FEWEST_PAGED_BYTES
from refold.torch.recording.state import state, suspended

aten = torch.ops.aten

_is_loading = ContextVar("is_loading", default=False)


@contextmanager
def loading() -> Iterator[None]:
    """A block in which copies of stored weights stay in their files too, and all stay frozen."""
    token = _is_loading.set(True)
    try:
        yield
    finally:
        _is_loading.reset(token)


class _Link(NamedTuple):
    """One of the views and casts that lead from a storage's values to a weight's."""

    op: Any
    args: Any
    kwargs: Any
    number: int | None = None  # of the result, if there are several

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        made = self.op(x, *self.args, **self.kwargs)
        return made if self.number is None else made[self.number]  # type: ignore[no-any-return]

    def keeps_rows(self, rank: int) -> bool:
        """Whether it casts, or swaps the last two axes, and so suits any part of the first axis."""
        if self.op is aten.transpose.int:
            return {axis % rank for axis in self.args} == {rank - 2, rank - 1}
        return self.op in (aten.t.default, internals.CAST)


class StoredWeight(torch.Tensor):
    """A frozen weight that stays in its file, as it is stored there."""

    place: Storage
    links: tuple[_Link, ...]
    may_be_saved = False  # PEFT saves an embedding or a head together with the adapter on it

    __torch_function__ = internals.no_function_handler

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, facts = kwargs or {}, facts_of(op)
        if op is aten.set_.source_Tensor and args[0] is args[1]:  # as `parametrize` does
            return args[0]
        for target in written_by(op, args, kwargs):
            if isinstance(target, StoredWeight):
                raise Error(
                    f"{op} would write to {target.place}, which stays where it is stored. To "
                    "change it, as merging an adapter does, load the model with from_pretrained"
                )
        if internals.is_composite(op) and (facts.is_view or state.scope is None):
            return internals.run_composite(op, args, kwargs)
        if isinstance(first := args[0], StoredWeight) and _can_wait(op, kwargs):
            return first.followed_by(_Link(op, args[1:], kwargs))
        if _is_loading.get() and op in (aten.stack.default, aten.cat.default):
            return _combined(op, *args, **kwargs)
        if state.scope is None and op in piecewise.OPERATORS:
            position, function = piecewise.OPERATORS[op]
            if isinstance(weight := args[position], StoredWeight) and (rows := weight.by_rows()):
                given = replaced([*args[:position], rows, *args[position + 1 :]], cls, cls.decoded)
                if (made := function(*given, **kwargs)) is not NotImplemented:
                    return made
        args, kwargs = replaced((args, kwargs), cls, cls.decoded)
        return op(*args, **kwargs)

    def decoded(self) -> torch.Tensor:
        """Returns its values, as an ordinary tensor or a deferred one."""
        return self._linked(self.place.values(self.device))

    def _linked(self, values: torch.Tensor) -> torch.Tensor:
        for link in self.links:
            values = link(values)
        return values

    def by_rows(self) -> piecewise.Rows | None:
        rank = len(self.place.shape)
        if not all(link.keeps_rows(rank) for link in self.links):
            return None
        swaps = sum(link.op is not internals.CAST for link in self.links)
        return piecewise.Rows(self.place, self.device, self._linked, swaps % 2 == 1)

    def followed_by(self, link: _Link) -> Any:
        with internals.ordinary_dispatch():
            memory = torch.empty(self.numel() + self._reach(), dtype=self.dtype, device=META)
            before = memory.as_strided(self.shape, self.stride(), self.storage_offset())
            device = link.kwargs.get("device") or self.device  # where it is decoded from now on
            if "device" in link.kwargs:
                link = link._replace(kwargs={**link.kwargs, "device": None})
            after: Any = link(before)
            if not isinstance(after, torch.Tensor):
                links = [link._replace(number=number) for number in range(len(after))]
                return [_new(self.place, (*self.links, x), after[x.number], device) for x in links]
            is_same = _outline(after) == _outline(before) and link.op not in _SWAPS
            made = _new(self.place, self.links if is_same else (*self.links, link), after, device)
            made.may_be_saved = self.may_be_saved
            return made

    def _reach(self) -> int:
        steps = zip(self.shape, self.stride(), strict=True)
        return int(self.storage_offset()) + sum(size * stride for size, stride in steps)

    # What would otherwise pass the handler by

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, learns: bool) -> None:
        self.requires_grad_(learns)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """A weight that is to learn moves into memory, unless it is quantised."""
        if requires_grad and not _is_loading.get():
            if self.place.is_quantised:
                raise Error(
                    f"{self.place} is quantised, so it cannot be trained; leave it frozen, and "
                    "train an adapter such as LoRA"
                )
            self.data = self._ordinary()
            self.requires_grad = True
        return self

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if isinstance(new, StoredWeight):
            internals.take_layout(self, new)
            self.place, self.links = new.place, new.links
            return
        cls = torch.nn.Parameter if isinstance(self, torch.nn.Parameter) else torch.Tensor
        del self.place, self.links
        internals.become(self, new.detach(), cls)

    def _ordinary(self) -> torch.Tensor:
        with suspended():
            return self.decoded()

    def untyped_storage(self) -> torch.UntypedStorage:
        if self.may_be_saved and not isinstance(self, torch.nn.Parameter):
            self.data = self._ordinary().contiguous()  # this is a state dict's own tensor
            return self.untyped_storage()
        raise Error(
            f"{self.place} stays where it is stored, and has no memory to share or save. Save only "
            "what has been trained, as a PEFT model does"
        )

    def numpy(self, *, force: bool = False) -> Any:
        return self._ordinary().numpy()

    def tolist(self) -> Any:
        return self._ordinary().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{self.dtype} weight of shape {tuple(self.shape)}, stored as {self.place}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(self, requires_grad=False) if is_parameter else self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = self._ordinary()
        if isinstance(self, torch.nn.Parameter):
            values = torch.nn.Parameter(values, requires_grad=False)
        return values.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


_SWAPS = aten.t.default, aten.transpose.int, aten.permute.default


def _outline(x: torch.Tensor) -> tuple[Any, Any, Any, torch.dtype]:
    return x.shape, x.stride(), x.storage_offset(), x.dtype


def _can_wait(op: Any, kwargs: Any) -> bool:
    """Whether the operator's result is a stored weight too."""
    if op is internals.CAST:
        is_float = (kwargs.get("dtype") or torch.float32).is_floating_point
        return is_float and (kwargs.get("device") or CPU).type in ("cpu", "cuda")
    return bool(op.is_view) or (_is_loading.get() and op in internals.COPIES)


def _new(
    place: Storage, links: tuple[_Link, ...], like: torch.Tensor, device: torch.device
) -> StoredWeight:
    weight: StoredWeight = internals.without_memory(StoredWeight, *_outline(like), device)
    weight.place, weight.links = place, links
    return weight


def _stored(place: Storage) -> StoredWeight:
    return _new(place, (), torch.empty(place.shape, dtype=torch.float32, device=META), CPU)


def weight_at(place: Storage) -> torch.Tensor:
    """Returns a stored weight, or the values themselves if they are not worth leaving in a file."""
    first = place.parts[0]
    if place.is_quantised:
        return _stored(place) if len(place.shape) > 1 else place.values(CPU)
    return _stored(place) if is_worth_storing(first.type) else first.read()


def is_worth_storing(type: TensorType) -> bool:
    """Whether a weight that is not quantised should stay where it is."""
    is_narrow = type.dtype.kind == "f" and type.dtype.itemsize <= 4
    return is_narrow and type.rank > 1 and type.nbytes >= FEWEST_PAGED_BYTES


def _combined(op: Any, tensors: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    """Stacks or concatenates weights, as loading does with experts."""
    weights = [x for x in tensors if isinstance(x, StoredWeight)]
    casts = {(x.dtype, len(x.links)) for x in weights}
    only_cast = all(link.op is internals.CAST for x in weights for link in x.links)
    if len(weights) == len(tensors) and only_cast and len(casts) == 1:
        place = combined([x.place for x in weights], dim, stacks=op is aten.stack.default)
        if place is not None:
            return _stored(place).to(weights[0].device, weights[0].dtype)
    if any(x.place.is_quantised for x in weights):
        listed = " and ".join(str(x.place) for x in (weights[0], weights[-1]))
        raise Error(f"the model joins {listed} into one weight, but they are not stored alike")
    values: torch.Tensor = op(replaced(tensors, StoredWeight, StoredWeight.decoded), dim)
    return values
