"""Autograd's backward pass, on records.

The compiler differentiates what was recorded, so this pass only finds where the gradient goes. It
pauses at each hook and `autograd.Function`, whose Python runs on deferred gradients and is recorded
too. One step then computes the gradients of the sources. A `Bridge` hands those to PyTorch's own
engine, which calls the weights' hooks, accumulates, and goes on through any unprepared layers.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from refold.errors import Error
from refold.torch import internals
from refold.torch.plans import Planned, stops_at_the_plan
from refold.torch.preparation import Scope
from refold.torch.recording import pending
from refold.torch.recording.accumulation import accumulators_of
from refold.torch.recording.deferred import deferred
from refold.torch.recording.handover import hand_over
from refold.torch.recording.operations import Operation, backward_operation, ones
from refold.torch.recording.running import Run
from refold.torch.recording.snapshots import PythonCall, Record, Snapshot
from refold.torch.recording.state import recording, state, suspended


def sources_behind(roots: Sequence[Snapshot]) -> list[Snapshot]:
    """Returns the tensors of autograd's own graph that a gradient may reach from the roots."""
    seen, sources = set(roots), []
    waiting = list(seen)
    while waiting:
        snapshot = waiting.pop()
        if snapshot.original is not None:
            sources.append(snapshot)
            continue
        for earlier in snapshot.predecessors():
            if earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)
    return sorted(sources, key=lambda snapshot: snapshot.serial)


class Sweep:
    """Records one backward pass. It goes through the snapshots from the latest to the earliest."""

    def __init__(self, scope: Scope, retains: bool, fills_leaves: bool = True) -> None:
        self._scope, self._retains, self._fills_leaves = scope, retains, fills_leaves
        self._waiting: list[tuple[int, Snapshot | PythonCall]] = []  # a heap, by falling serial
        self._reached: set[Snapshot | PythonCall] = set()
        self._arrived: dict[PythonCall, dict[int, torch.Tensor]] = {}
        (self._link,) = self._record(backward_operation("start"), [])

    def gradients(
        self,
        roots: Sequence[Snapshot],
        seeds: Sequence[torch.Tensor | None],
        sources: Sequence[Snapshot],
    ) -> list[Snapshot | None]:
        """Returns the gradient of each source that gets one. A seed of None stands for ones."""
        with self._going_back():
            for root, seed in zip(roots, seeds, strict=True):
                if seed is None:
                    self._seed(root, self._record(ones(root.layout), [])[0])
                else:
                    self._seed_with(root, seed)
            while self._waiting:
                _, item = heapq.heappop(self._waiting)
                if isinstance(item, PythonCall):
                    self._through_call(item)
                else:
                    self._through_snapshot(item)
        reached = [source for source in sources if source in self._reached]
        finish = backward_operation("finish", tuple(source.layout for source in reached))
        found = dict(zip(reached, self._record(finish, [self._link, *reached])[1:], strict=True))
        return [found.get(source) for source in sources]

    def free(self) -> None:
        """Lets go of the history of every value that is known."""
        for item in self._reached:
            if isinstance(item, Snapshot) and item.original is None and item.leaf is None:
                if item.data is not None:
                    item.record, item.is_freed = None, True
                if item.call is not None:
                    item.call, item.is_freed = None, True

    @contextmanager
    def _going_back(self) -> Iterator[None]:
        before, state.is_going_back = state.is_going_back, True
        try:
            with torch.no_grad(), recording(self._scope, is_model=True):
                yield
        finally:
            state.is_going_back = before

    def _record(self, operation: Operation, inputs: Sequence[Snapshot]) -> list[Snapshot]:
        record = Record(operation, inputs, (), self._scope, None, is_backward=True)
        results = enumerate(operation.results)
        return [Snapshot(result.layout, False, record, number) for number, result in results]

    def _reach(self, item: Snapshot | PythonCall) -> None:
        if item not in self._reached:
            self._reached.add(item)
            heapq.heappush(self._waiting, (-item.serial, item))

    def _seed(self, target: Snapshot, gradient: Snapshot) -> None:
        (self._link,) = self._record(backward_operation("seed"), [self._link, target, gradient])
        self._reach(target)

    def _seed_with(self, target: Snapshot, gradient: torch.Tensor) -> None:
        layout = target.layout
        if gradient.shape != layout.shape:
            shapes = f"{list(layout.shape)} cannot have a gradient of shape {list(gradient.shape)}"
            raise Error(f"a tensor of shape {shapes}")
        if (gradient.device, gradient.dtype) != (layout.device, layout.dtype):
            gradient = gradient.to(layout.device, layout.dtype)
        self._seed(target, pending.current(gradient))

    def _through_snapshot(self, snapshot: Snapshot) -> None:
        if snapshot.is_freed:
            raise Error(
                "backward is going through the graph a second time, but the first has freed it; "
                "give that one retain_graph=True"
            )
        leaf = snapshot.leaf() if snapshot.leaf and self._fills_leaves else None
        if snapshot.hooks or snapshot.call or leaf:
            take = backward_operation("take", (snapshot.layout,))
            self._link, taken = self._record(take, [self._link, snapshot])
            gradient: torch.Tensor = deferred(taken, self._scope)
            for hook in list((snapshot.hooks or {}).values()):
                replacement = hook(gradient)
                gradient = gradient if replacement is None else replacement
            if snapshot.call:
                position = snapshot.call.positions[snapshot.serial]
                self._arrived.setdefault(snapshot.call, {})[position] = gradient
                self._reach(snapshot.call)
                return
            if leaf:
                leaf.grad = gradient if leaf.grad is None else leaf.grad + gradient
            elif snapshot.leaf is None:
                self._seed_with(snapshot, gradient)
        if snapshot.original is None:
            for earlier in snapshot.predecessors():
                self._reach(earlier)

    def _through_call(self, call: PythonCall) -> None:
        gradients = call.pull_back(self._arrived.pop(call), self._retains)
        for snapshot, gradient in zip(call.inputs, gradients, strict=True):
            if gradient is not None:
                self._seed_with(snapshot, gradient)


class Route:
    """The way back from some recorded values to the sources that they were computed from."""

    def __init__(self, roots: Sequence[Snapshot], scope: Scope) -> None:
        self.roots, self.scope, self.sources = roots, scope, sources_behind(roots)
        self.seeds: Sequence[torch.Tensor | None] | None = None  # if not those that arrive
        self.fills_leaves = True
        self.accumulates = False  # it is known that the gradients are for `grad`

    def bridged(self, outputs: Callable[[], Sequence[torch.Tensor]]) -> Sequence[torch.Tensor]:
        """Returns what `outputs` makes, with a node in autograd's graph that leads back here."""
        with suspended(), torch.enable_grad():
            made: Sequence[torch.Tensor] = Bridge.apply(  # type: ignore[no-untyped-call]
                self, outputs, *[source.original for source in self.sources]
            )
        return made

    def go_back(
        self, arriving: Sequence[torch.Tensor | None], retains: bool
    ) -> list[torch.Tensor | None]:
        """Returns the gradients of the sources."""
        if not self.roots:
            raise Error("this backward pass has run already; to repeat it, give retain_graph=True")
        if self.seeds is None:
            roots = [
                root for root, seed in zip(self.roots, arriving, strict=True) if seed is not None
            ]
            seeds: Sequence[torch.Tensor | None] = [seed for seed in arriving if seed is not None]
        else:
            roots, seeds = list(self.roots), self.seeds
        if torch.is_grad_enabled():  # the gradients are to be differentiated in turn
            outputs = hand_over(roots, self.scope)
            inputs: list[Any] = [x.original for x in self.sources]
            with suspended():
                found = torch.autograd.grad(outputs, inputs, seeds, True, True, allow_unused=True)
            return list(found)
        for root in roots:
            root.has_failed = False  # this step keeps it, whatever was refused before
        # Behind a source that is no leaf may lie another route, through some of the same records.
        goes_on = any(x.original is not None and not x.original.is_leaf for x in self.sources)
        sweep = Sweep(self.scope, retains or goes_on, self.fills_leaves)
        gradients = sweep.gradients(roots, seeds, self.sources)
        wanted = [gradient for gradient in gradients if gradient is not None]
        with suspended():
            if stops_at_the_plan():
                raise Planned(pending.choose(wanted, self.scope).call.plan)
            accumulators = accumulators_of(self.sources, gradients) if self.accumulates else {}
        pending.compute(wanted, self.scope, partial(Run.choose, accumulators=accumulators))
        if goes_on and not retains:
            internals.after_the_backward_pass(sweep.free)
        elif not retains:
            sweep.free()
        pending.settle_all()
        if not retains:
            self.roots, self.sources, self.seeds = (), [], None
        # Nothing else refers to these, so autograd keeps them as they are. One that has been added
        # to its accumulator has no data.
        return [None if gradient is None else gradient.data for gradient in gradients]


class Bridge(torch.autograd.Function):
    """The node that stands for recorded work in autograd's own graph."""

    @staticmethod
    def forward(
        ctx: Any, route: Route, outputs: Callable[[], Sequence[torch.Tensor]], *_: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.route = route
        ctx.set_materialize_grads(False)
        return tuple(outputs())

    @staticmethod
    def backward(ctx: Any, *arriving: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.route.go_back(arriving, internals.retains_graph())


def with_history(snapshot: Snapshot, scope: Scope) -> torch.Tensor:
    """Computes a value, and returns an ordinary tensor through which its gradient finds the way."""
    if snapshot.original is not None:
        return snapshot.original
    (value,) = pending.values_of([snapshot], scope)
    if not snapshot.requires_grad:
        return value
    return Route([snapshot], scope).bridged(lambda: [value])[0]
