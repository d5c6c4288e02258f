"""Calls whose backward pass is PyTorch's to run: `autograd.Function`s, and operators that no graph
can stand for. Each is made on stand-ins for its inputs, so that autograd's graph holds it alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from refold.compiler.ledger import Claim
from refold.errors import Error
from refold.torch import internals
from refold.torch.capture.calls import Given
from refold.torch.capture.operators import (
    facts_of,
    leaves_of,
    mapped,
    replaced,
    tensors_among,
    written_by,
)
from refold.torch.layouts import CPU, layout_of
from refold.torch.memories import footprint_of
from refold.torch.preparation import Scope
from refold.torch.recording import pending, writes
from refold.torch.recording.deferred import Deferred, apply, deferred, handles
from refold.torch.recording.operations import alias
from refold.torch.recording.running import budget_of
from refold.torch.recording.snapshots import PythonCall, Snapshot
from refold.torch.recording.sources import is_plain
from refold.torch.recording.state import state, suspended


class _Call(PythonCall):
    """`again` makes the same call on other tensors for its inputs. Unless it `needs_values`, its
    backward pass is recorded like any other code."""

    def __init__(
        self,
        inputs: Sequence[Snapshot],
        again: Callable[[Sequence[torch.Tensor]], Any],
        scope: Scope,
        needs_values: bool,
    ) -> None:
        super().__init__(inputs)
        self._again, self._scope, self._needs_values = again, scope, needs_values
        self.stand_ins: Sequence[torch.Tensor] = ()
        self.claim: Claim | None = None  # on a size, for what autograd has saved
        self._outputs: dict[int, torch.Tensor] = {}

    def adopt(self, position: int, output: torch.Tensor, value: Snapshot) -> Snapshot:
        """Returns a snapshot of that value, whose gradient goes to one of the call's outputs."""
        (snapshot,) = apply(alias(value.layout, True), [value], (), self._scope)
        snapshot.call, self.positions[snapshot.serial] = self, position
        self._outputs[position] = output
        return snapshot

    def pull_back(
        self, gradients: Mapping[int, torch.Tensor], retain: bool
    ) -> Sequence[torch.Tensor | None]:
        outputs, seeds = [self._outputs[at] for at in gradients], list(gradients.values())
        if not self._needs_values:
            return internals.run_engine(outputs, seeds, self.stand_ins, retain)
        values = pending.values_of([pending.current(seed) for seed in seeds], self._scope)
        with suspended():
            return internals.run_engine(outputs, values, self.stand_ins, retain)

    def eagerly(self, inputs: Sequence[torch.Tensor]) -> Sequence[Any]:
        return leaves_of([self._again(inputs)])

    def node(self) -> Any:
        return internals.engine_grad_fn(next(iter(self._outputs.values())))


class _Entrance(torch.autograd.Function):
    """Gives stand-ins a place in autograd's graph. A leaf could not be written to."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, stand_ins: Callable[[], Any]) -> Any:
        return tuple(stand_ins())


_ANCHOR = torch.zeros((), requires_grad=True)


def _entered(stand_ins: Callable[[], Sequence[torch.Tensor]]) -> Sequence[torch.Tensor]:
    made: Sequence[torch.Tensor] = internals.apply_function(_Entrance, _ANCHOR, stand_ins)
    return made


def _out_of_sight(tensor: torch.Tensor) -> torch.Tensor:
    """Only autograd refers to it, so no step need keep its value."""
    state.live.pop(id(tensor), None)
    return tensor


def apply_function(cls: Any, args: Sequence[Any], kwargs: Any) -> Any:
    """Calls an `autograd.Function`, whose `forward` is recorded like any other code."""
    scope = state.scope
    assert scope is not None
    if cls is CheckpointFunction:  # the planner decides what to compute again
        scope.wants_checkpoints = True
        return args[0](*args[2:])
    learning = [at for at, x in enumerate(args) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not learning or not torch.is_grad_enabled():
        with torch.no_grad():
            return internals.apply_function(cls, *args, **kwargs)

    template = [Given(learning.index(at)) if at in learning else x for at, x in enumerate(args)]

    def call_on(tensors: Sequence[torch.Tensor]) -> Any:
        given = [tensors[x.position] if isinstance(x, Given) else x for x in template]
        if state.scope is None:
            given = [ordinary(x) if isinstance(x, Deferred) else x for x in given]
        return internals.apply_function(cls, *given, **kwargs)

    inputs = [pending.current(args[at]) for at in learning]
    call = _Call(inputs, call_on, scope, needs_values=False)
    call.stand_ins = _entered(lambda: [_out_of_sight(deferred(x, scope)) for x in inputs])
    returned = call_on(call.stand_ins)
    given = {id(x): args[at] for x, at in zip(call.stand_ins, learning, strict=True)}

    def output_for(position: int, output: Any) -> Any:
        if not isinstance(output, torch.Tensor) or not internals.engine_requires_grad(output):
            return output
        snapshot = call.adopt(position, _out_of_sight(output), _value_of(output))
        if id(output) not in given:
            return deferred(snapshot, scope)
        with internals.without_subclass_handlers(), internals.without_dispatch():
            writes.assign(given[id(output)], snapshot, scope, is_tracked=True)  # it is dirty
        return given[id(output)]

    if isinstance(returned, tuple):
        return tuple(output_for(*pair) for pair in enumerate(returned))
    return output_for(0, returned)


def _value_of(output: torch.Tensor) -> Snapshot:
    if isinstance(output, Deferred):
        return pending.current(output)
    with suspended():
        return pending.snapshot_of(output.detach())


def ordinary(tensor: Deferred) -> torch.Tensor:
    """Computes a deferred tensor, and returns its value without any history."""
    return pending.values_of([pending.current(tensor)], handles[id(tensor)].scope)[0]


def _noting_saved_tensors(saved: list[torch.Tensor]) -> Any:
    """Returns a block that appends to the list whatever autograd saves."""

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor := tensor.detach())
        return tensor

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)


def run_in_pytorch(op: Any, args: Any, kwargs: Any, scope: Scope) -> Any:
    """Computes an operator's inputs, and runs it now. This is called by the dispatch mode."""
    tensors = tensors_among(args, kwargs)
    tensors = list({id(x): x for x in tensors}.values())
    targets, is_tracked = {id(x) for x in written_by(op, args, kwargs)}, torch.is_grad_enabled()
    is_strided = "as_strided" in facts_of(op).name and isinstance(args[0], Deferred)
    if is_strided and handles[id(args[0])].views:
        raise Error(f"{op} reaches outside a view of a tensor that Refold has yet to compute")
    if is_tracked and any(x.requires_grad and not is_plain(x) for x in tensors):
        raise Error(
            f"a prepared model cannot pass a gradient to the sparse or nested input of {op}"
        )
    if state.written:
        pending.compute_effects()
    snapshots = {id(x): pending.snapshot_of(x) for x in tensors if is_plain(x)}
    values = dict(zip(snapshots, pending.values_of(list(snapshots.values()), scope), strict=True))
    learning = [key for key, x in snapshots.items() if is_tracked and x.requires_grad]
    autocast = internals.callers_autocast(tensors[0].device) if tensors else None

    # A target is written in place only if it has data of its own, and no history is at stake.
    replacing = {
        id(x) for x in tensors if id(x) in targets and (learning or isinstance(x, Deferred))
    }
    for tensor in tensors:
        if id(tensor) in targets - replacing:
            pending.before_write(tensor, always_copies=True)
            values[id(tensor)] = tensor
    used: dict[int, torch.Tensor] = {}

    def call_on(stand_ins: Sequence[torch.Tensor]) -> Any:
        given = values | dict(zip(learning, stand_ins, strict=True))
        used.update({key: x.clone() if key in replacing else x for key, x in given.items()})
        filled = replaced(template, Given, lambda x: used[x.position])
        with internals.autocast(tensors_device, autocast):
            return [op(*filled[0], **filled[1]), *[used[key] for key in replacing]]

    template = mapped((args, kwargs), lambda x: Given(id(x)) if id(x) in values else x)
    tensors_device = tensors[0].device if tensors else CPU
    call = _Call([snapshots[key] for key in learning], call_on, scope, needs_values=True)
    saved: list[torch.Tensor] = []
    with suspended(), torch.set_grad_enabled(bool(learning)), _noting_saved_tensors(saved):
        call.stand_ins = [values[key].requires_grad_() for key in learning]
        made = call_on(call.stand_ins)
        positions = {id(y): at for at, y in enumerate(leaves_of(made))}
        outputs = [y for y in leaves_of(made) if isinstance(y, torch.Tensor) and is_plain(y)]
        data = {id(y): y.detach() for y in outputs}
        _, ledger = budget_of([scope], tensors_device if tensors_device.type == "cuda" else CPU)
        if ledger.has_size:
            arrays = footprint_of(filter(is_plain, [*values.values(), *outputs, *saved]))
            ledger.admit(arrays, 0, f"{op}, which runs in PyTorch")
            call.claim = ledger.claim(footprint_of(filter(is_plain, saved)))
    originals = {id(used[id(x)]): x for x in tensors if id(x) in targets and id(x) in used}
    used.clear()

    def snapshot_for(output: torch.Tensor) -> Snapshot:
        value = Snapshot(layout_of(output), data=data[id(output)])
        return call.adopt(positions[id(output)], output, value) if output.requires_grad else value

    def tensor_for(output: torch.Tensor) -> torch.Tensor:
        if id(output) in originals:
            return originals[id(output)]
        if id(output) not in data and output.requires_grad:
            raise Error(
                f"a prepared model cannot pass a gradient through the sparse result of {op}"
            )
        is_ours = id(output) in data and output.device.type in ("cpu", "cuda")
        return deferred(snapshot_for(output), scope) if is_ours else output

    for output in made[1:]:
        writes.replace(originals[id(output)], snapshot_for(output), scope, is_tracked)
    return mapped(made[0], tensor_for)
