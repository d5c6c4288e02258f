"""What all optimizers share: step counts, schedules and the multipliers of each parameter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from refold.mx.compat.exceptions import InvalidValue, Misuse
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.registry import Registry
from refold.runtime.frame import interrupts_deferred

if TYPE_CHECKING:
    from refold.mx.lr_scheduler import LRScheduler
    from refold.mx.symbol.symbol import Symbol
    from refold.runtime.collectives import Workers

Index = int | str  # which parameter


class Optimizer:
    """A subclass writes `create_state` and `update`, which may call `_update_count`, `_get_lr`
    and `_get_wd`. Or, as in MXNet 2, it writes `step`. `aggregate_num` and `use_fused_step` have no
    effect."""

    opt_registry: ClassVar[dict[str, Any]]

    _progress: tuple[str, ...] = ()  # what its steps change, beyond the counts and the states
    _decaying: tuple[str, ...] = ("_weight", "_gamma")
    _master_first = True  # or, as in MXNet's SGD, after the other state

    def __init__(
        self,
        rescale_grad: float = 1.0,
        param_idx2name: Mapping[Index, str] | None = None,
        wd: float = 0.0,
        clip_gradient: float | None = None,
        learning_rate: float | None = None,
        lr_scheduler: LRScheduler | None = None,
        sym: Symbol | None = None,
        begin_num_update: int = 0,
        multi_precision: bool = False,
        param_dict: Mapping[Index, Any] | None = None,
        aggregate_num: int | None = None,
        use_fused_step: bool | None = None,
    ) -> None:
        self.rescale_grad, self.wd, self.clip_gradient = rescale_grad, wd, clip_gradient
        self.lr = 0.01 if learning_rate is None else learning_rate
        self.lr_scheduler = lr_scheduler
        if lr_scheduler is not None and learning_rate is not None:
            lr_scheduler.base_lr = learning_rate
        self.begin_num_update = self.num_update = begin_num_update
        self.multi_precision = multi_precision
        self.idx2name = dict(param_idx2name or {})
        self.param_dict = dict(param_dict or {})
        self.sym_info = () if sym is None else (sym.attr_dict(), sym.list_arguments())
        self._index_update_count: dict[Index, int] = {}
        self.set_lr_mult({})
        self.set_wd_mult({})

    @staticmethod
    def register(klass: type[Optimizer]) -> type[Optimizer]:
        """A class decorator that makes an optimizer available by its name."""
        return OPTIMIZERS.register(klass)

    @staticmethod
    def create_optimizer(name: str, **kwargs: Any) -> Optimizer:
        return OPTIMIZERS.create(name, **kwargs)

    def create_state(self, index: Index, weight: NDArray) -> Any:
        """Returns what `update` remembers about one weight."""

    def update(self, index: Index, weight: NDArray, grad: NDArray, state: Any) -> None:
        """Changes `weight` and `state` in place."""
        self.step([index], [weight], [grad], [state])

    def step(self, indices: Any, weights: Any, grads: Any, states: Any) -> None:
        """Like `update`, with a list for each argument."""
        raise NotImplementedError(f"{type(self).__name__} has neither update nor step")

    def _has_master_copy(self, dtype: Any) -> bool:
        return self.multi_precision and np.dtype(dtype) == np.float16

    def create_state_multi_precision(self, index: Index, weight: NDArray) -> Any:
        if not self._has_master_copy(weight.dtype):
            return self.create_state(index, weight)
        master = weight.astype(np.float32)
        return self._ordered((master, self.create_state(index, master)))

    def _ordered(self, pair: Sequence[Any]) -> tuple[Any, ...]:
        """Turns (master copy, state) into the order that this optimizer keeps them in, and back."""
        return tuple(pair if self._master_first else reversed(pair))

    @interrupts_deferred()
    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """Updates a weight, through its float32 master copy if it has one. Each argument may be a
        list."""
        if isinstance(index, list | tuple):
            for each in zip(index, weight, grad, state, strict=True):
                self.update_multi_precision(*each)
        elif self._has_master_copy(weight.dtype):
            master, inner = self._ordered(state)
            self.update(index, master, grad.astype(np.float32), inner)
            weight[...] = master
        else:
            self.update(index, weight, grad, state)

    def _join(self, workers: Workers) -> None:
        """Agrees with the other workers on any random state, since each updates its own copy of the
        weights."""

    @property
    def learning_rate(self) -> float:
        return self.lr if self.lr_scheduler is None else self.lr_scheduler(self.num_update)

    def set_learning_rate(self, lr: float) -> None:
        if self.lr_scheduler is not None:
            raise Misuse("this optimizer takes its learning rate from its lr_scheduler")
        self.lr = lr

    def set_lr_mult(self, args_lr_mult: Mapping[Any, float]) -> None:
        """Sets multipliers of the learning rate, by name or index. They override those that the
        symbol declares."""
        self.lr_mult = {**self._declared("__lr_mult__"), **args_lr_mult}

    def set_wd_mult(self, args_wd_mult: Mapping[Any, float]) -> None:
        """Like `set_lr_mult`. By default, only names that end in _weight or _gamma decay."""
        names = self.idx2name.values()
        spared = {name: 0.0 for name in names if not name.endswith(self._decaying)}
        self.wd_mult: dict[Any, float] = {**spared, **self._declared("__wd_mult__"), **args_wd_mult}

    def _declared(self, key: str) -> dict[Any, float]:
        attrs, names = self.sym_info or ({}, [])
        return {name: float(attrs[name][key]) for name in names if key in attrs.get(name, ())}

    def _update_count(self, index: Any) -> None:
        for each in index if isinstance(index, list | tuple) else [index]:
            count = self._index_update_count.get(each, self.begin_num_update) + 1
            self._index_update_count[each] = count
            self.num_update = max(count, self.num_update)

    def _get_lr(self, index: Index) -> float:
        return self.learning_rate * self._multiplier("lr_mult", index)

    def _get_wd(self, index: Index) -> float:
        return self.wd * self._multiplier("wd_mult", index)

    def _get_lrs(self, indices: Sequence[Index]) -> list[float]:
        return list(map(self._get_lr, indices))

    def _get_wds(self, indices: Sequence[Index]) -> list[float]:
        return list(map(self._get_wd, indices))

    def _multiplier(self, kind: str, index: Index) -> float:
        if index in self.param_dict:
            return float(getattr(self.param_dict[index], kind))
        table = getattr(self, kind)
        return float(table.get(index, table.get(self.idx2name.get(index), 1.0)))


OPTIMIZERS = Registry(Optimizer, "optimizer", unknown=InvalidValue)
Optimizer.opt_registry = OPTIMIZERS.classes
