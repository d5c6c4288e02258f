"""Tensors that stand for values. A graph cannot change a value, so a write in place makes a new
one for the tensor that owns the memory, and its views are worked out again from that."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from refold.errors import Error
from refold.ir.composites import StopGradient, stop_gradient
from refold.ir.dtypes import UINT8
from refold.ir.elementwise import select
from refold.ir.graph import Graph, Kind, Value, parameter
from refold.ir.losses import Surrogate
from refold.ir.types import require
from refold.ir.views import full


class TensorState:
    """What a tensor is now. If it has a `base`, it is the view that `replay` makes of that."""

    def __init__(self, meta: torch.Tensor, value: Value, base: TensorState | None = None) -> None:
        self.meta, self.base = meta, base
        self.replay: Callable[[Value], Value] = lambda x: x
        self.detaches = False
        self.owner: TensorState = base.owner if base else self
        self.tensor: Callable[[], torch.Tensor | None] = lambda: None
        self.writes: int = base.owner.writes if base else 0  # that `_value` reflects
        self._value = value

    def read(self) -> Value:
        if self.base and self.writes != self.owner.writes:
            self._value, self.writes = self.replay(self.base.read()), self.owner.writes
        is_cut_off = self.detaches and self._value.dtype.kind == "f"
        return stop_gradient(self._value) if is_cut_off else self._value

    def write(self, new: Value, recorded: bool) -> None:
        """Unless autograd would have `recorded` the write, gradients go on as if it never was."""
        if not new.size:
            return
        if self.base is None:
            old = self._value
            self._value = new if recorded or new.dtype.kind != "f" else Surrogate()(new, old)
            self.writes += 1
            return
        placed = written_through(self.base.read(), self.replay, new)
        self.base.write(placed, recorded and not self.detaches)

    def replace(self, new: Value) -> None:
        """With an equal value that has another gradient."""
        self._value, self.detaches = new, False


def written_through(base: Value, view_of: Callable[[Value], Value], new: Value) -> Value:
    """Returns `base` with `new` in the places that the view reads. Raises TypeMismatch."""
    whole = parameter("base", base.type)
    view = Graph((whole,), (view_of(whole),))
    require(all(node.op.kind is not Kind.HOST for node in view.nodes), "is PyTorch's own view")
    placed = _put_back(view, new)
    if new.size == whole.size:
        return placed
    return select(_put_back(view, full(new.shape, 1, UINT8)) > 0, placed, base)


def _put_back(view: Graph, part: Value) -> Value:
    """Each element at the place that the view took it from: which is what its gradient does."""
    placed = {view.results[0]: part}
    for node in reversed(view.nodes):
        if any(arriving := [placed.get(value) for value in node.outputs]):
            if len(arriving) > 1:  # the other pieces of a split
                arriving = [
                    x or full(y.shape, 0, part.dtype)
                    for x, y in zip(arriving, node.outputs, strict=True)
                ]
            is_detach = isinstance(node.op, StopGradient)
            gradient = arriving[0] if is_detach else node.op.pullback(node, arriving)[0]
            assert gradient
            placed[node.inputs[0]] = gradient
    return placed[view.parameters[0]]


class Traced(torch.Tensor):
    state: TensorState

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return f"<traced {self.dtype} tensor of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise Error("this tensor was kept while Refold traced an operator, and has no values")

    def attach(self, state: TensorState) -> Traced:
        self.state, state.tensor = state, weakref.ref(self)
        return self
