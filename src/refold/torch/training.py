"""`train_step`: forward, backward, clipping and the optimizer's update as one plan."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch

from refold.compiler.function import Call
from refold.errors import BudgetError, Error
from refold.ir.graph import Value
from refold.ir.step import Step
from refold.plan import Plan
from refold.runtime.collectives import Workers
from refold.runtime.frame import interrupts_deferred
from refold.support.collector import suspending_collection
from refold.torch import internals, memories
from refold.torch.optimizers import (
    WeightUpdate,
    bytes_of,
    commit,
    groups_by_weight,
    has_formula,
    updates_of,
)
from refold.torch.plans import Planned, stops_at_the_plan
from refold.torch.preparation import Preparation, Scope, Setting, require_module
from refold.torch.prepared import calling_a_model, intercept
from refold.torch.recording import pending
from refold.torch.recording.backward import Sweep, sources_behind
from refold.torch.recording.deferred import Deferred
from refold.torch.recording.lowering import Lowering, gradient_key
from refold.torch.recording.methods import with_data
from refold.torch.recording.running import Run, Updating
from refold.torch.recording.snapshots import Snapshot
from refold.torch.recording.state import state, suspended, update_mode
from refold.torch.recording.traces import Trace
from refold.torch.workers import average_gradients, join_with
from refold.train.buckets import summed
from refold.train.clipping import clipping_factor, scaled
from refold.train.steps import TwoPassClipping, with_update
from refold.train.updates import Update, update_graph


def train_step(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    memory: str | int | None = None,
    *,
    loss: Callable[..., torch.Tensor] | None = None,
    max_grad_norm: float | None = None,
) -> "TrainStep":
    """A function that trains the model on a batch, and returns the loss.

    `memory` is as in `refold.options`, and a size covers the optimizer too. `loss(model, *args,
    **kwargs)` gives a scalar; without it, the model must return one or have it in a field `loss`.
    """
    require_module(model, "train_step")
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise Error(f"train_step takes a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise Error(f"max_grad_norm must be above 0, not {max_grad_norm!r}")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module  # the step averages the gradients itself
    return TrainStep(model, optimizer, Setting.of(memory), loss or _own_loss, max_grad_norm)


def _own_loss(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    output = model(*args, **kwargs)
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)


def _is_leaf(source: Snapshot) -> bool:
    return source.original is not None and source.original.is_leaf


@dataclass(frozen=True)
class _WithUpdate:
    """Ends a step with the optimizer's update. The step's first results are the gradients."""

    updates: tuple[tuple[int, Update], ...]  # with the position of each weight among the inputs
    most_norm: float | None
    workers: Workers | None
    goes_back_twice: bool = False

    def overwrites(self, trace: Trace) -> list[int]:
        return [-1 - position for position, _ in self.updates]

    def __call__(self, lowering: Lowering) -> Step:
        step, count = lowering.step, len(self.updates)
        wanted = [position for position, _ in self.updates]
        used = {gradient_key(at) for at in range(count)}
        others = {key: x for key, x in step.results.gradients.items() if key not in used}
        gradients = dict(zip(wanted, lowering.results, strict=False)) | others
        step = step.with_groups(step.arguments, replace(step.results, gradients=gradients))
        named = [(lowering.trace.inputs[at].name, update) for at, update in self.updates]
        if not self.goes_back_twice:
            graph = update_graph(named, combine=self._clipped)
            return with_update(step, wanted, graph, unless=lowering.fault)
        clipping = TwoPassClipping(
            lambda found: self._factor(self._averaged(found)),
            lambda factor: lowering.go_back(factor)[:count],
        )
        graph = update_graph(named, combine=self._averaged)
        return with_update(step, wanted, graph, clipping=clipping, unless=lowering.fault)

    def _averaged(self, gradients: Sequence[Value]) -> list[Value]:
        if self.workers is None:
            return list(gradients)
        return [total / self.workers.count for total in summed(self.workers, gradients)]

    def _factor(self, gradients: Sequence[Value]) -> Value:
        assert self.most_norm is not None
        return clipping_factor(gradients, self.most_norm)

    def _clipped(self, gradients: Sequence[Value]) -> list[Value]:
        averaged = self._averaged(gradients)
        return averaged if self.most_norm is None else scaled(averaged, self._factor(averaged))


class TrainStep:
    """What `train_step` returns. `plan` is that of its last call."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        setting: Setting,
        loss: Callable[..., Any],
        most_norm: float | None,
    ) -> None:
        self.plan: Plan | None = None
        self._model, self._optimizer = model, optimizer
        self._loss, self._most_norm = loss, most_norm
        self._preparation = Preparation(model, setting)
        self._ruin: str | None = None
        self._optimizer_bytes: dict[tuple[int, ...], int] = {}
        intercept()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.enable_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._require_usable()
        workers = None if stops_at_the_plan() else self._workers
        scope = Scope(self._preparation)
        try:
            with suspending_collection(), workers.in_step() if workers else nullcontext():
                with pending.transaction():
                    loss = self._recorded_loss(scope, args, kwargs)
                    is_updated = self._go_back(loss, scope, workers)
                if not is_updated:
                    self._finish()
            return with_data(loss.detach())
        finally:
            update_mode()

    def _recorded_loss(self, scope: Scope, args: Any, kwargs: Any) -> torch.Tensor:
        with calling_a_model(scope):
            loss = self._loss(self._model, *args, **kwargs)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(type(loss))
            )
            raise Error(
                f"the loss must be a tensor of one element, but has {got}; give the model its "
                "labels, or give train_step a `loss`"
            )
        if scope.has_used_float16 and memories.is_gpu(loss.device):
            warnings.warn(
                "train_step does not scale the loss, so small gradients vanish in float16. Use "
                "bfloat16, or `prepare` with a GradScaler",
                stacklevel=2,
            )
        return loss

    def _go_back(self, loss: torch.Tensor, scope: Scope, workers: Workers | None) -> bool:
        """Runs the backward pass. Returns whether the update was part of the same step."""
        groups = groups_by_weight(self._optimizer)
        sources = sources_behind([pending.current(loss)]) if loss.requires_grad else []
        if not any(id(x.original) in groups or not _is_leaf(x) for x in sources):
            raise Error("the loss depends on none of the optimizer's weights that need a gradient")
        can_join = isinstance(loss, Deferred) and self._can_join_the_update(sources)
        if workers:
            numbers = {id(weight): number for number, weight in enumerate(self._weights)}
            used = [numbers.get(id(x.original)) for x in sources] if can_join else None
            can_join = (
                all(x == used for x in workers.meet("taking a training step", used)) and can_join
            )
        if can_join:
            self._update_in_the_step(loss, sources, scope, workers)
            return True
        scope.reserved = self._bytes_of_the_optimizer()
        loss.backward()  # type: ignore[no-untyped-call]
        self.plan = self._preparation.last_plan
        return False

    def _can_join_the_update(self, sources: Sequence[Snapshot]) -> bool:
        """Whether nothing but this optimizer's own formula has to do with the gradients."""
        groups = groups_by_weight(self._optimizer)
        weights = [source.original for source in sources if source.original is not None]
        if any(source.data is not source.original for source in sources):  # the call changed one
            return False
        if not all(map(_is_leaf, sources)) or any(map(internals.has_gradient_hooks, weights)):
            return False
        with suspended():
            spans = sorted((x.data_ptr(), x.nbytes) for x in weights if not x.is_meta)
            if any(start + size > following for (start, size), (following, _) in pairwise(spans)):
                return False
        has_gradients = any(weight.grad is not None for weight in self._weights)
        return not has_gradients and has_formula(
            self._optimizer, [x for x in weights if id(x) in groups]
        )

    def _bytes_of_the_optimizer(self) -> int:
        key = tuple(id(x) for x in self._weights if x.requires_grad)
        if key not in self._optimizer_bytes:
            with suspended():
                self._optimizer_bytes[key] = bytes_of(self._optimizer)
        return self._optimizer_bytes[key]

    @property
    def _weights(self) -> list[torch.Tensor]:
        return [weight for group in self._optimizer.param_groups for weight in group["params"]]

    def _update_in_the_step(
        self, loss: torch.Tensor, sources: Sequence[Snapshot], scope: Scope, workers: Workers | None
    ) -> None:
        sweep = Sweep(scope, retains=False)
        found = zip(sources, sweep.gradients([pending.current(loss)], [None], sources), strict=True)
        reached = {source: gradient for source, gradient in found if gradient is not None}
        groups = groups_by_weight(self._optimizer)
        gradients = {x: dx for x, dx in reached.items() if id(x.original) in groups}
        others = {x: dx for x, dx in reached.items() if x not in gradients}
        weights = [source.original for source in gradients if source.original is not None]
        with suspended():
            updates = updates_of(self._optimizer, weights)

            def ending_for(run: Run, goes_back_twice: bool) -> _WithUpdate:
                positions = {snapshot: at for at, snapshot in enumerate(run.inputs)}
                pairs = [(positions[x], y.update) for x, y in zip(gradients, updates, strict=True)]
                return _WithUpdate(
                    tuple(pairs), self._most_norm, self._workers_in_plan, goes_back_twice
                )

            wanted = [*gradients.values(), *others.values()]
            chosen = pending.choose(wanted, scope, partial(self._call_for, ending_for))
            if workers:  # whose batches may differ, but who must all sum alike
                goes_twice = chosen.call.variant.definition.ending.goes_back_twice
                if any(workers.meet("choosing a plan", goes_twice)) and not goes_twice:
                    chosen = chosen._replace(call=chosen.run.choose(ending_for(chosen.run, True)))
            if stops_at_the_plan():
                raise Planned(chosen.call.plan)
            self.plan = chosen.call.plan
            with interrupts_deferred():  # the count of steps must keep up with the weights
                results = self._execute(chosen, updates)
                state.undo = None
                commit(self._optimizer, updates)
                pending.accept(chosen, results)
            if others:
                leaves: list[Any] = [source.original for source in others]
                torch.autograd.backward(leaves, [dx.tensor() for dx in others.values()])
        sweep.free()
        pending.after_an_update(weights)

    def _call_for(self, ending_for: Callable[[Run, bool], _WithUpdate], run: Run) -> Call:
        """Clipping needs all the gradients. If they do not fit together, it goes back twice."""
        try:
            return run.choose(ending_for(run, False))
        except BudgetError as error:
            if self._most_norm is None:
                raise
            once = error
        try:
            return run.choose(ending_for(run, True))
        except BudgetError as twice:
            raise min(once, twice, key=lambda error: error.smallest_bytes) from None

    def _execute(
        self, chosen: pending.Chosen, updates: Sequence[WeightUpdate]
    ) -> dict[int, torch.Tensor]:
        chosen.call.compile()  # before the optimizer's states are made
        states = [state for update in updates for state in update.states()]
        given = [(x.update.numbers.dtype, tuple(map(float, x.numbers.values()))) for x in updates]
        distinct = {
            (dtype, numbers): torch.tensor(numbers, dtype=getattr(torch, dtype.name))
            for dtype, numbers in dict.fromkeys(given)
        }
        try:
            return chosen.run.execute(
                chosen.call, Updating(len(updates), states, [distinct[x] for x in given])
            )
        except Exception as error:
            if chosen.run.is_half_done:
                self._mark_ruined(error)
            raise

    def _finish(self) -> None:
        """Does the rest of a step in PyTorch, once the weights have their gradients."""
        weights = [weight for weight in self._weights if weight.requires_grad]
        if self._workers:
            average_gradients(self._workers, weights)
        if self._most_norm is not None:
            torch.nn.utils.clip_grad_norm_(weights, self._most_norm)
        with interrupts_deferred():
            try:
                self._optimizer.step()
            except Exception as error:
                self._mark_ruined(error)
            self._optimizer.zero_grad()

    # A step that fails half way

    def _mark_ruined(self, error: Exception) -> None:
        self._ruin = (
            "a step failed while it was changing the weights, so they and the optimizer's state "
            f"are unusable until both are loaded from a checkpoint. The failure: {error}"
        )
        hooks = [
            self._optimizer.register_step_pre_hook(self._require_usable),
            self._optimizer.register_state_dict_pre_hook(self._require_usable),
        ]

        def restore(_: object) -> None:
            self._ruin = None
            for hook in hooks:
                hook.remove()

        self._optimizer.register_load_state_dict_post_hook(restore)
        raise Error(self._ruin) from error

    def _require_usable(self, *_: object) -> None:
        if self._ruin:
            raise Error(self._ruin)

    # Several workers

    @cached_property
    def _workers(self) -> Workers | None:
        return join_with(self._model)

    @property
    def _workers_in_plan(self) -> Workers | None:
        return vars(self).get("_workers")
