"""PyTorch's optimizers as formulas of `train`: their settings, and the names of their states."""

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from refold.ir.types import Shape, TensorType
from refold.torch import internals
from refold.torch.memories import axis_order, dtype_from
from refold.train import optimizers
from refold.train.optimizers import Formula, unbiasing
from refold.train.updates import Update

SAMPLE_SIZE = 16  # of each axis of a weight on which an unknown optimizer is tried

Group = Mapping[str, Any]

# The version and the value of each count of steps made here. Reading a GPU's would wait for it.
_counts: Any = WeakTensorKeyDictionary()


class _Rule(NamedTuple):
    formula: Formula
    numbers: dict[str, float]
    states: dict[str, Shape]
    counts_steps: bool = True


def _sgd(group: Group, state: Group, weight: torch.Tensor, step: int) -> _Rule | None:
    numbers = {"lr": group["lr"], "wd": group["weight_decay"]}
    if not (momentum := group["momentum"]):
        return _Rule(optimizers.sgd, numbers, {}, counts_steps=False)
    numbers |= {
        "momentum": momentum,
        "undamped": 1 if state.get("momentum_buffer") is None else 1 - group["dampening"],
        "ahead": group["nesterov"],
        "behind": momentum if group["nesterov"] else 1,
    }
    states = {"momentum_buffer": tuple(weight.shape)}
    return _Rule(optimizers.heavy_ball, numbers, states, counts_steps=False)


def _adam(group: Group, state: Group, weight: torch.Tensor, step: int) -> _Rule | None:
    if group["amsgrad"]:
        return None
    (beta1, beta2), rate, decay = map(float, group["betas"]), group["lr"], group["weight_decay"]
    spread = math.sqrt(unbiasing(beta2, step))
    correction = unbiasing(beta1, step) / spread
    numbers = {"beta1": beta1, "beta2": beta2, "epsilon": group["eps"] / spread}
    states = dict.fromkeys(("exp_avg", "exp_avg_sq"), tuple(weight.shape))
    if group["decoupled_weight_decay"]:
        return _Rule(
            optimizers.adamw, numbers | {"eta": rate, "lr": correction, "wd": decay}, states
        )
    return _Rule(
        optimizers.adam, numbers | {"lr": rate, "correction": correction, "wd": decay}, states
    )


def _adafactor(group: Group, state: Group, weight: torch.Tensor, step: int) -> _Rule | None:
    if not weight.is_contiguous():
        return None
    (epsilon, least_size), rate, shape = group["eps"], float(group["lr"]), tuple(weight.shape)
    numbers = {
        "lr": min(rate, step**-0.5),
        "wd": rate * group["weight_decay"],
        "beta2": 1 - step ** group["beta2_decay"],
        "epsilon": torch.finfo(weight.dtype).eps if epsilon is None else epsilon,
        "least_size": least_size,
        "clip": group["d"],
    }
    factored = {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, *shape[-1:])}
    return _Rule(optimizers.adafactor, numbers, factored if len(shape) > 1 else {"variance": shape})


_RULES: dict[type, Callable[[Group, Group, torch.Tensor, int], _Rule | None]] = {
    torch.optim.SGD: _sgd,
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
    torch.optim.Adafactor: _adafactor,
}


class WeightUpdate:
    """The next step for one weight. The optimizer is left as it is until `commit`."""

    def __init__(
        self, rule: _Rule, group: Group, state: Group, weight: torch.Tensor, step: int
    ) -> None:
        self._rule, self._group, self._state, self._weight = rule, group, dict(state), weight
        self.step = step  # its number, from 1
        self.numbers = {"rescale": -1 if group["maximize"] else 1, "clip": math.inf} | rule.numbers
        self._order = order = axis_order(weight)
        shapes = tuple(tuple(shape[axis] for axis in order) for shape in rule.states.values())
        type = TensorType(tuple(weight.shape[axis] for axis in order), dtype_from(weight.dtype))
        self.update = Update(rule.formula, tuple(self.numbers), type, shapes)

    def states(self) -> list[torch.Tensor]:
        """With their axes in the order of the weight's memory. Makes those that are missing."""
        for name, shape in self._rule.states.items():
            if self._state.get(name) is None:
                weight = self._weight.detach()
                is_alike = shape == weight.shape
                self._state[name] = (
                    torch.zeros_like(weight) if is_alike else weight.new_zeros(shape)
                )
        return [self._state[name].permute(self._order) for name in self._rule.states]

    def store_states(self, optimizer: torch.optim.Optimizer) -> torch.Tensor | None:
        """Gives the optimizer its states. Returns its count of earlier steps, if it keeps one."""
        if self._rule.counts_steps and not isinstance(self._state.get("step"), torch.Tensor):
            is_fused = self._group.get("fused")
            # As in PyTorch. A default type of 16 bits could not count far.
            is_double = torch.get_default_dtype() == torch.float64 and not is_fused
            self._state["step"] = torch.full(
                (),
                self.step - 1,
                dtype=torch.float64 if is_double else torch.float32,
                device=self._weight.device if is_fused or self._group.get("capturable") else "cpu",
            )
        if self._state:
            optimizer.state[self._weight].update(self._state)
        return self._state["step"] if self._rule.counts_steps else None


def commit(optimizer: torch.optim.Optimizer, updates: Sequence[WeightUpdate]) -> None:
    """Leaves the optimizer as its own step would, once the weights have had these updates."""
    counts = [(update.store_states(optimizer), update.step) for update in updates]
    internals.add_one_to_each([count for count, _ in counts if count is not None])
    for count, step in counts:
        if count is not None:
            _counts[count] = internals.version_of(count), step
    internals.note_step(optimizer)


def _steps_taken(state: Group) -> int:
    step = state.get("step", 0)
    if isinstance(step, torch.Tensor) and (known := _counts.get(step)):
        version, count = known
        if version == internals.version_of(step):
            return int(count)
    return int(step)


def groups_by_weight(optimizer: torch.optim.Optimizer) -> dict[int, Group]:
    """By each weight's id."""
    return {id(weight): group for group in optimizer.param_groups for weight in group["params"]}


def updates_of(
    optimizer: torch.optim.Optimizer, weights: Sequence[torch.Tensor]
) -> list[WeightUpdate]:
    """Returns the next update of each weight, for an optimizer that `has_formula`."""
    rule_for, groups, found = _RULES[type(optimizer)], groups_by_weight(optimizer), []
    for weight in weights:
        group, state = groups[id(weight)], optimizer.state.get(weight, {})
        rule = rule_for(group, state, weight, step := _steps_taken(state) + 1)
        assert rule is not None
        found.append(WeightUpdate(rule, group, state, weight, step))
    return found


def has_formula(optimizer: torch.optim.Optimizer, weights: Sequence[torch.Tensor]) -> bool:
    """Whether a step can do the optimizer's work for these weights. If not, it does its own."""
    if (rule_for := _RULES.get(type(optimizer))) is None or internals.has_own_step(optimizer):
        return False
    groups = groups_by_weight(optimizer)
    return not any(
        weight.is_complex()
        or groups[id(weight)].get("differentiable")
        or rule_for(groups[id(weight)], {}, weight, 1) is None
        for weight in weights
    )


def bytes_of(optimizer: torch.optim.Optimizer) -> int:
    """What its own `step` keeps and allocates. That is seen from a copy of it on small weights,
    and otherwise taken to be like Adam."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    weights = [weight for weight in weights if weight.requires_grad]
    shares = [2.0] * len(weights)
    with suppress(Exception):
        shares = _state_shares(optimizer, weights)
    sizes = [weight.nbytes for weight in weights]
    together = any(group.get("foreach") for group in optimizer.param_groups) or weights[0].is_cuda
    working: int = 3 * max(sizes) + sum(sizes) * together
    return working + math.ceil(sum(a * b for a, b in zip(shares, sizes, strict=True)))


def _state_shares(optimizer: torch.optim.Optimizer, weights: Sequence[torch.Tensor]) -> list[float]:
    samples = [torch.ones([min(n, SAMPLE_SIZE) for n in x.shape], dtype=x.dtype) for x in weights]
    for sample in samples:
        sample.requires_grad_().grad = torch.ones_like(sample)
    everything = [weight for group in optimizer.param_groups for weight in group["params"]]
    stand_ins: dict[int, Any] = {id(weight): torch.ones(1) for weight in everything}
    stand_ins |= zip(map(id, weights), samples, strict=True)
    twin = object.__new__(type(optimizer))
    own = {key: x for key, x in vars(optimizer).items() if key != "state" and not callable(x)}
    vars(twin).update(copy.deepcopy(own, stand_ins), state=defaultdict(dict))
    for weight, sample in zip(weights, samples, strict=True):  # some have states from the start
        made = optimizer.state.get(weight, {}).items()
        twin.state[sample] = {
            name: x.new_ones([min(n, SAMPLE_SIZE) for n in x.shape], device="cpu")
            if isinstance(x, torch.Tensor)
            else copy.deepcopy(x)
            for name, x in made
        }
    with torch.no_grad(), torch.random.fork_rng([]):
        inspect.unwrap(type(twin).step)(twin)
    states = [internals.tree_leaves(twin.state[sample]) for sample in samples]
    return [
        sum(x.nbytes for x in state if isinstance(x, torch.Tensor) and x.ndim)
        / max(sample.nbytes, 1)
        for state, sample in zip(states, samples, strict=True)
    ]
