"""A module's optimizer, which the buckets of a model share."""

import warnings
from typing import Any
from weakref import WeakKeyDictionary

from refold.mx import kvstore as kv
from refold.mx.module.executor_group import ExecutorGroup
from refold.mx.optimizer import Optimizer, Updater, create
from refold.mx.optimizer.compiled import CompiledUpdate, Weight
from refold.mx.optimizer.traced import Traced
from refold.mx.symbol.symbol import Symbol


class Learner:
    def __init__(
        self,
        symbol: Symbol,
        group: ExecutorGroup,
        kvstore: Any,
        optimizer: Optimizer | str,
        settings: Any,
    ) -> None:
        if isinstance(kvstore, str):
            kv.create(kvstore)  # refuses any that is not local; one device has nothing to share
        names: dict[Any, str] = dict(enumerate(group.param_names))
        rescale = 1 / group.batch_size
        if not isinstance(optimizer, Optimizer):
            settings = {"rescale_grad": rescale, **dict(settings or ())}
            optimizer = create(optimizer, sym=symbol, param_idx2name=names, **settings)
        elif optimizer.rescale_grad != rescale:
            warnings.warn(
                f"the optimizer has rescale_grad={optimizer.rescale_grad}, so it does not average "
                f"over the batch, which takes {rescale}",
                stacklevel=3,
            )
        optimizer.idx2name = optimizer.idx2name or names
        self.updater = Updater(optimizer)
        self._indices = {name: index for index, name in names.items()}
        self._compiled: WeakKeyDictionary[ExecutorGroup, CompiledUpdate] = WeakKeyDictionary()

    def _weights(self, group: ExecutorGroup) -> list[Weight]:
        arrays = group.executor.arg_dict
        return [Weight(self._indices.get(n, n), n, arrays[n]) for n in group.learning]

    def update(self, group: ExecutorGroup) -> None:
        """From the gradients of the last backward pass."""
        for index, name, array in self._weights(group):
            gradient = group.executor.grad_dict[name]
            assert gradient is not None
            self.updater(index, gradient, array)

    def train(self, group: ExecutorGroup, optimizer: Traced) -> None:
        """Forward, backward and update in one compiled step."""
        if (compiled := self._compiled.get(group)) is None or compiled.optimizer is not optimizer:
            compiled = CompiledUpdate(optimizer, self.updater, self._weights(group))
            self._compiled[group] = compiled
        compiled.run(group.executor)
