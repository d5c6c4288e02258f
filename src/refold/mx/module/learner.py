"""A module's optimizer, which the buckets of a model share, and its ties to other workers."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from refold.mx import kvstore as kv
from refold.mx.module.executor_group import ExecutorGroup
from refold.mx.module.replicas import Replicas
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.optimizer import Optimizer, Updater, create
from refold.mx.optimizer.compiled import CompiledUpdate, Weight
from refold.mx.optimizer.summing import sum_over_workers
from refold.mx.optimizer.traced import TracedOptimizer
from refold.mx.symbol.symbol import Symbol
from refold.runtime.collectives import Workers
from refold.runtime.frame import interrupts_deferred
from refold.train import buckets


class Learner:
    """Applies a module's optimizer. Every worker applies the same summed gradients to the same
    weights, so none is a server."""

    def __init__(
        self,
        symbol: Symbol,
        group: ExecutorGroup,
        kvstore: Any,
        optimizer: Optimizer | str,
        settings: Any,
    ) -> None:
        store = kv.create(kvstore) if isinstance(kvstore, str) else kvstore
        self.workers: Workers | None = getattr(store, "_workers", None)
        names: dict[Any, str] = dict(enumerate(group.param_names))
        self._indices = {name: index for index, name in names.items()}
        self._model = {*group.param_names, *group.executor.aux_dict}
        self._sparse: set[str] = set()  # the weights for which any worker has a sparse gradient
        samples = group.batch_size
        if self.workers:
            samples = sum(self.workers.meet("making an optimizer", samples))
            self._broadcast(self.workers, group)
        rescale = 1 / samples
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
        if self.workers:
            optimizer._join(self.workers)
        self.updater = Updater(optimizer)
        self._compiled: WeakKeyDictionary[ExecutorGroup, CompiledUpdate] = WeakKeyDictionary()

    def _weights(self, group: ExecutorGroup, names: Sequence[str]) -> list[Weight]:
        arrays = group.replicas.first.arguments
        return [Weight(self._indices.get(name, name), name, arrays[name]) for name in names]

    def update(self, group: ExecutorGroup) -> None:
        """Updates the weights from the gradients of the last backward pass."""
        self._apply(group, self._agree(group))

    def _apply(self, group: ExecutorGroup, names: Sequence[str]) -> None:
        """Sums the gradients of the named weights, and applies them. No weight changes until every
        sum is complete."""
        with interrupts_deferred():  # or a repeat would add a context's gradient twice
            weights, found = self._weights(group, names), group.summed_gradients()
        gradients = [
            found[name] if name in found else NDArray._zeros(array._type, array.context)
            for _, name, array in weights
        ]
        if self.workers:
            for name, gradient in zip(names, gradients, strict=True):
                if name in self._sparse:
                    gradient._make_row_sparse()
            sum_over_workers(self.workers, gradients)
        with interrupts_deferred():
            for (index, _, array), gradient in zip(weights, gradients, strict=True):
                self.updater(index, gradient, array)
            group.replicas.spread_weights()

    def train(self, group: ExecutorGroup, optimizer: TracedOptimizer) -> None:
        """Runs forward, backward, the sums and the update in one compiled step."""
        if (compiled := self._compiled.get(group)) is None or compiled.optimizer is not optimizer:
            weights = self._weights(group, self._names(group))
            combine = partial(buckets.summed, self.workers) if self.workers else None
            compiled = CompiledUpdate(
                optimizer, self.updater, weights, len(group.execs) > 1, combine
            )
            self._compiled[group] = compiled
        group.ready_to_train(compiled)  # a step that cannot fit makes no state, nor counts
        if self.workers is None:
            _take_step(group, compiled)
        elif len(names := self._agree(group)) > len(group.learning):
            group.forward_backward()  # its step has no place for the other workers' weights
            self._apply(group, names)
        else:
            with _changing(group.replicas, self.workers):
                _take_step(group, compiled)

    def _names(self, group: ExecutorGroup) -> Sequence[str]:
        return self._in_order(set(group.learning)) if self.workers else group.learning

    def _in_order(self, names: set[str]) -> list[str]:
        """Sorts names in the order of the default bucket, on which workers in different buckets
        agree."""
        return sorted(names, key=lambda name: (self._indices.get(name, len(self._indices)), name))

    def _agree(self, group: ExecutorGroup) -> Sequence[str]:
        """Returns the weights to update: those for which any worker has a gradient."""
        if self.workers is None:
            return group.learning
        doing = f"updating a model with {self.updater._summary()}"
        changed = () if group.replicas.broadcast else {*self._model, *group.param_names}
        agreed = self.workers.agree(doing, group.learning, changed, group.sparse_names)
        self._sparse = agreed.sparse
        if agreed.changed:
            self._broadcast(self.workers, group)
        return self._in_order(agreed.with_gradient)

    def _broadcast(self, workers: Workers, group: ExecutorGroup) -> None:
        replicas, names = group.replicas, {*self._model, *group.param_names}
        replicas.unify_states()
        held = replicas.first.arguments | replicas.first.states
        ordered = self._in_order(names & held.keys())
        workers.broadcast_all(
            "broadcasting a model",
            {f"parameter {name!r}": held[name]._tensor for name in ordered},
            while_writing=_changing(replicas, workers, at_once=True),
        )
        replicas.spread()
        replicas.broadcast = True


@interrupts_deferred()
def _take_step(group: ExecutorGroup, compiled: CompiledUpdate) -> None:
    """Counts a step and runs it. Ctrl-C waits for both, so that the count stays right."""
    group.train(compiled, compiled.advance())


@contextmanager
def _changing(replicas: Replicas, workers: Workers, at_once: bool = False) -> Iterator[None]:
    """Marks the replicas as half updated if the block fails after it has begun to change weights,
    which is `at_once` or after the first collective. Ctrl-C never comes between a step's updates,
    but a failure can."""
    with workers.in_step():
        before = workers.completed
        try:
            yield
        except Exception:
            replicas.half_updated |= at_once or workers.completed > before
            raise
