"""`train_step`: forward, backward, clipping and the optimizer's update as one plan."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch

from refold import settings
from refold.compiler.function import Call
from refold.errors import BudgetError, Error
from refold.ir.graph import Value
from refold.ir.step import Step
from refold.plan import Plan
from refold.runtime.collectives import Workers
from refold.runtime.frame import interrupts_deferred
from refold.torch import internals
from refold.torch.calling import Setting, accept_no_graph, padded_if_possible, require_module
from refold.torch.capture.calls import Captured, is_capturing, require_no_hooks, without_steps
from refold.torch.capture.refusal import Uncapturable
from refold.torch.lengths import Padder
from refold.torch.optimizers import WeightUpdate, bytes_of, groups_by_weight, updates_of
from refold.torch.plans import stops_at_the_plan
from refold.torch.running import Invocation
from refold.torch.variants import Match, Variants
from refold.torch.workers import average_gradients, join_with
from refold.train.buckets import summed
from refold.train.clipping import clipping_factor, scaled
from refold.train.steps import with_update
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


@dataclass(frozen=True)
class _WithUpdate:
    """Builds the whole step."""

    updates: tuple[tuple[int, Update], ...]  # with the position of each weight
    most_norm: float | None
    workers: Workers | None
    goes_back_twice: bool = False

    def __call__(self, captured: Captured, forward: Step) -> Step:
        wanted = [position for position, _ in self.updates]
        named = [(forward.arguments.inputs[at].node.origin.name, x) for at, x in self.updates]
        return with_update(
            forward,
            wanted,
            update_graph(named, combine=self._averaged if self.goes_back_twice else self._clipped),
            survey=(lambda dx: self._factor(self._averaged(dx))) if self.goes_back_twice else None,
            unless=len(forward.outputs) - 1 if captured.faults else None,
        )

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


class _Way(NamedTuple):
    """How a call will run. Without `updates`, the optimizer does its own work afterwards."""

    match: Match
    choice: Call
    updates: list[WeightUpdate] | None = None
    build: _WithUpdate | None = None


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
        self._model, self._optimizer, self._setting = model, optimizer, setting
        self._loss, self._most_norm = loss, most_norm
        self._variants, self._padder = (
            Variants(model, self._checked_loss, setting.is_pinned),
            Padder(model),
        )
        self._ruin: str | None = None
        self._reserved: dict[tuple[int, ...], int] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.enable_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._require_usable()
        options, workers = self._setting.now(), None if stops_at_the_plan() else self._workers
        padded = None if args else self._padder.padded(kwargs, self._probe, lambda loss: loss)
        with workers.in_step() if workers else nullcontext():
            try:
                way, _ = padded_if_possible(partial(self._way, options), padded, args, kwargs)
            except Uncapturable as refusal:
                accept_no_graph(str(refusal), options)
                way = None
            way = self._agreed(workers, way, options) if workers else way
            if way is None:
                return self._finish(self._checked_loss(*args, **kwargs))
            invocation = way.match.invocation(way.choice)
            self.plan = way.choice.plan
            if way.updates is None:
                return self._finish(way.match.returned(invocation.run()))
            return self._run(way.match, invocation, way.updates)

    def _probe(self, **kwargs: Any) -> Any:
        with without_steps():
            return self._loss(self._model, **kwargs)

    def _checked_loss(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if is_capturing():
            require_no_hooks([self._model])
        loss = self._loss(self._model, *args, **kwargs)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(type(loss))
            )
            raise Error(
                f"the loss must be a tensor of one element, but has {got}; give the model its "
                "labels, or give train_step a `loss`"
            )
        return loss

    def _way(self, options: settings.Options, args: Any, kwargs: Any) -> _Way:
        match, groups = self._variants.match(args, kwargs), groups_by_weight(self._optimizer)
        wanted = [at for at in match.captured.learnt if id(match.tensors[at]) in groups]
        if not wanted:
            raise Error("the loss depends on none of the optimizer's weights that need a gradient")
        updates = updates_of(self._optimizer, [match.tensors[at] for at in wanted])
        if updates is None or any(x.grad is not None for x in self._weights):
            return self._apart(match, options)
        pairs = tuple(zip(wanted, [x.update for x in updates], strict=True))
        build = _WithUpdate(pairs, self._most_norm, self._workers_in_plan)
        try:
            return _Way(match, match.choose(options, build), updates, build)
        except BudgetError as error:
            if self._most_norm is None:
                raise
            once = error
        try:
            build = replace(build, goes_back_twice=True)
            return _Way(match, match.choose(options, build), updates, build)
        except BudgetError as twice:
            raise min(once, twice, key=lambda error: error.smallest_bytes) from None

    def _apart(self, match: Match, options: settings.Options) -> _Way:
        key = tuple(id(x) for x in self._weights if x.requires_grad)
        if key not in self._reserved:
            self._reserved[key] = bytes_of(self._optimizer)
        return _Way(match, match.choose(options, reserved=self._reserved[key]))

    @property
    def _weights(self) -> list[torch.Tensor]:
        return [weight for group in self._optimizer.param_groups for weight in group["params"]]

    def _run(
        self, match: Match, invocation: Invocation, updates: Sequence[WeightUpdate]
    ) -> torch.Tensor:
        states = [state for update in updates for state in update.states()]
        given = [(x.update.numbers.dtype, tuple(map(float, x.numbers.values()))) for x in updates]
        distinct = {
            (dtype, numbers): torch.tensor(numbers, dtype=getattr(torch, dtype.name))
            for dtype, numbers in dict.fromkeys(given)
        }
        with interrupts_deferred():  # the count of steps must keep up with the weights
            try:
                outputs = invocation.forward(states, [distinct[x] for x in given])
            except Exception as error:
                if invocation.is_half_done:
                    self._mark_ruined(error)
                raise
            for update in updates:
                update.commit(self._optimizer)
            internals.note_step(self._optimizer)
        return cast(torch.Tensor, match.returned(outputs))

    def _finish(self, loss: torch.Tensor) -> torch.Tensor:
        """The rest of a step, in PyTorch."""
        weights = [weight for weight in self._weights if weight.requires_grad]
        loss.backward(inputs=weights)  # type: ignore[no-untyped-call]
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
        return loss.detach()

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

    def _agreed(self, workers: Workers, way: _Way | None, options: settings.Options) -> _Way | None:
        """Workers whose batches differ may have planned differently, but must sum alike."""
        used, twice = None, False
        if way and way.build:
            numbers = {id(weight): number for number, weight in enumerate(self._weights)}
            used = [numbers[id(way.match.tensors[at])] for at, _ in way.build.updates]
            twice = way.build.goes_back_twice
        said = workers.meet("taking a training step", [used, twice])
        if way is None or way.build is None:
            return way
        if any(theirs != used for theirs, _ in said):
            return self._apart(way.match, options)
        build = replace(way.build, goes_back_twice=any(twice for _, twice in said))
        return way._replace(choice=way.match.choose(options, build), build=build)
