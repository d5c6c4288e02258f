"""Learning rates that depend on the number of updates so far."""

import math
from collections.abc import Sequence
from itertools import pairwise

from refold.mx.compat.exceptions import InvalidValue

__all__ = [
    "CosineScheduler",
    "FactorScheduler",
    "LRScheduler",
    "MultiFactorScheduler",
    "PolyScheduler",
]


class LRScheduler:
    """Gives the learning rate when called with the number of updates. An optimizer sets `base_lr`
    to its learning rate."""

    def __init__(
        self,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        if warmup_mode not in ("linear", "constant"):
            raise InvalidValue(f"warmup_mode must be 'linear' or 'constant', not {warmup_mode!r}")
        if warmup_steps < 0 or warmup_begin_lr > base_lr:
            raise InvalidValue(
                "warmup_steps must be 0 or more, and warmup_begin_lr at most base_lr"
            )
        self.base_lr = self.warmup_final_lr = base_lr
        self.warmup_steps, self.warmup_begin_lr = warmup_steps, warmup_begin_lr
        self.warmup_mode = warmup_mode

    def get_warmup_lr(self, num_update: int) -> float:
        done = num_update / self.warmup_steps if self.warmup_mode == "linear" else 0
        return self.warmup_begin_lr + done * (self.warmup_final_lr - self.warmup_begin_lr)

    def __call__(self, num_update: int) -> float:
        if num_update < self.warmup_steps:
            return self.get_warmup_lr(num_update)
        self._advance(num_update)
        return self.base_lr

    def _advance(self, num_update: int) -> None:
        """Brings `base_lr` up to date. Scripts read it, and some change it during training."""
        raise NotImplementedError


def _checked_factor(factor: float) -> float:
    if factor > 1:
        raise InvalidValue(f"factor must be at most 1, not {factor}")
    return factor


class FactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after every `step` updates, down to `stop_factor_lr`."""

    def __init__(
        self,
        step: int,
        factor: float = 1,
        stop_factor_lr: float = 1e-8,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        if step < 1:
            raise InvalidValue(f"step must be 1 or more, not {step}")
        self.step, self.factor, self.stop_factor_lr = step, _checked_factor(factor), stop_factor_lr
        self.count = 0

    def _advance(self, num_update: int) -> None:
        while self.count + self.step < num_update:
            self.count += self.step
            self.base_lr = max(self.base_lr * self.factor, self.stop_factor_lr)


class MultiFactorScheduler(LRScheduler):
    """Multiplies the rate by `factor` after each of the updates that `step` lists."""

    def __init__(
        self,
        step: Sequence[int],
        factor: float = 1,
        base_lr: float = 0.01,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        if any(a >= b for a, b in pairwise([0, *step])):
            raise InvalidValue(f"step must be a rising list of positive numbers, not {step}")
        self.step, self.factor, self.cur_step_ind = step, _checked_factor(factor), 0

    def _advance(self, num_update: int) -> None:
        while self.cur_step_ind < len(self.step) and self.step[self.cur_step_ind] < num_update:
            self.cur_step_ind += 1
            self.base_lr *= self.factor


class _Annealing(LRScheduler):
    """Falls from the `base_lr` that it was made with to `final_lr`, at update `max_update`."""

    def __init__(
        self,
        max_update: int,
        base_lr: float = 0.01,
        final_lr: float = 0,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(base_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        if max_update <= warmup_steps:
            raise InvalidValue(f"max_update must be more than {warmup_steps}, not {max_update}")
        self.max_update, self.base_lr_orig, self.final_lr = max_update, base_lr, final_lr
        self._has_ended = False

    def _advance(self, num_update: int) -> None:
        done = min((num_update - self.warmup_steps) / (self.max_update - self.warmup_steps), 1)
        if num_update <= self.max_update or not self._has_ended:  # a resumed run may start late
            self.base_lr = self.final_lr + (self.base_lr_orig - self.final_lr) * self._left(done)
        self._has_ended = done == 1

    def _left(self, done: float) -> float:
        raise NotImplementedError


class PolyScheduler(_Annealing):
    """Falls as the power `pwr` of the share of updates still to come."""

    def __init__(
        self,
        max_update: int,
        base_lr: float = 0.01,
        pwr: float = 2,
        final_lr: float = 0,
        warmup_steps: int = 0,
        warmup_begin_lr: float = 0,
        warmup_mode: str = "linear",
    ) -> None:
        super().__init__(max_update, base_lr, final_lr, warmup_steps, warmup_begin_lr, warmup_mode)
        self.power = pwr

    def _left(self, done: float) -> float:
        return math.pow(1 - done, self.power)


class CosineScheduler(_Annealing):
    """Falls along half a period of the cosine."""

    def _left(self, done: float) -> float:
        return (1 + math.cos(math.pi * done)) / 2
