"""Applies an optimizer to parameters, with their gradients summed over contexts and workers."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from refold.errors import Error
from refold.mx import kvstore as kv
from refold.mx.compat.exceptions import FailedCheck, InvalidType, InvalidValue, Misuse
from refold.mx.compat.messages import listing
from refold.mx.compat.private import TrainerInternals
from refold.mx.compat.refusals import refuse
from refold.mx.formats.files import FileName
from refold.mx.gluon.parameter import Parameter, ParameterDict
from refold.mx.imperative.modes import ModeScope
from refold.mx.imperative.sparse_rows import looked_up, note_lookups
from refold.mx.module.replicas import add_into
from refold.mx.ndarray.conversion import as_chosen
from refold.mx.optimizer import Optimizer, Updater, create
from refold.mx.optimizer.compiled import UpdateStep, Weight
from refold.mx.optimizer.summing import sum_over_workers
from refold.mx.optimizer.traced import is_compilable, updates_lazily
from refold.runtime.frame import interrupts_deferred

__all__ = ["Trainer"]


class Trainer(TrainerInternals):
    """Updates parameters with an optimizer. The first context's weights are updated, with one set
    of states, and copied to the others. Every worker does the same, so none is a server. With
    `kvstore=None`, each context learns from its own gradients alone."""

    def __init__(
        self,
        params: Any,
        optimizer: Optimizer | str,
        optimizer_params: Mapping[str, Any] | None = None,
        kvstore: Any = "device",
        compression_params: Any = None,
        update_on_kvstore: bool | None = None,
    ) -> None:
        if isinstance(params, Mapping | ParameterDict):
            params = [params[name] for name in sorted(params)]
        if not isinstance(params, list | tuple):
            raise InvalidValue(f"a Trainer takes a list or a dict, not {type(params).__name__}")
        if strays := {type(x).__name__ for x in params if not isinstance(x, Parameter)}:
            raise InvalidValue(f"a Trainer takes Parameters, not {listing(strays)}")
        if compression_params:
            refuse("compression_params", "gradient compression")
        if not isinstance(kvstore, str | kv.KVStore | None):
            raise InvalidType(f"kvstore is a KVStore, its name or None, not {kvstore!r}")
        self._params: list[Parameter] = list(dict.fromkeys(params))
        self._param2idx = {parameter.name: index for index, parameter in enumerate(self._params)}
        self._contexts = _common_contexts(self._params)
        if isinstance(optimizer, Optimizer) and optimizer_params:
            raise FailedCheck("optimizer_params are for an optimizer that is given by its name")
        if not isinstance(optimizer, Optimizer):
            optimizer = create(optimizer, **(optimizer_params or {}))
        self._scale = optimizer.rescale_grad
        self._kvstore = kv.create(kvstore) if isinstance(kvstore, str) else kvstore
        self._workers = self._kvstore._workers if self._kvstore else None
        self._distributed, self._update_on_kvstore = self._workers is not None, False
        alone = self._contexts[1:] if kvstore is None else []
        self._updaters = [Updater(optimizer) for _ in range(1 + len(alone))]
        self._counts: list[dict[Any, int]] = [{} for _ in alone]  # of the steps of each of those
        self._shared: dict[int, int] = {}  # which value of each parameter all have had
        self._adopt(optimizer)
        if self._workers:
            optimizer._join(self._workers)
        if self._kvstore and self._kvstore is not kvstore:
            self._kvstore._set_updater(self._updaters[0])

    def _adopt(self, optimizer: Optimizer) -> None:
        self._optimizer, optimizer.param_dict = optimizer, dict(enumerate(self._params))
        for updater in self._updaters:
            updater.optimizer = optimizer
        self._steps: dict[int, tuple[list[int], UpdateStep | None]] = {}  # of each updater

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_steps": {}}

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @property
    def learning_rate(self) -> float:
        return self._optimizer.learning_rate

    def set_learning_rate(self, lr: float) -> None:
        self._optimizer.set_learning_rate(lr)

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Runs `allreduce_grads` and then `update`."""
        self._rescale(batch_size)
        self._require_fresh(ignore_stale_grad)
        with self._uninterrupted():
            self._allreduce_grads()
            self._update(ignore_stale_grad)

    def allreduce_grads(self) -> None:
        """Replaces each gradient with the sum over all contexts and workers."""
        with self._uninterrupted():
            self._allreduce_grads()

    def _uninterrupted(self) -> AbstractContextManager[None]:
        """Defers Ctrl-C, since a repeated sum would count gradients twice. With workers it does
        not, so that Ctrl-C can end a wait for them."""
        return nullcontext() if self._workers else interrupts_deferred()

    def update(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Takes one step, on the gradients divided by `batch_size`. A gradient that no backward
        pass has reached since the last step is an error or, with `ignore_stale_grad`, passed
        over."""
        self._rescale(batch_size)
        self._require_fresh(ignore_stale_grad)
        self._update(ignore_stale_grad)

    def _rescale(self, batch_size: float) -> None:
        if not batch_size:
            raise InvalidValue("batch_size cannot be 0")
        self._optimizer.rescale_grad = self._scale / batch_size

    @property
    def _learning(self) -> list[tuple[int, Parameter]]:
        return [(index, x) for index, x in enumerate(self._params) if x.grad_req != "null"]

    def _require_fresh(self, ignore_stale_grad: bool) -> None:
        if ignore_stale_grad:
            return
        enough = all if self._kvstore is None else any
        stale = [
            parameter.name
            for _, parameter in self._learning
            if not enough(x._fresh_grad for x in parameter._arrays)
        ]
        if stale:
            raise Misuse(
                f"no backward pass has reached {listing(stale)} since the last step; if the "
                "network is meant to use only some parameters, pass ignore_stale_grad=True"
            )

    def _allreduce_grads(self) -> None:
        """Sums the gradients. A context or a worker that has no new gradient adds nothing to those
        that have."""
        ready = {index: x for index, x in self._learning if x._data is not None}
        has_copies = any(len(x._arrays) > 1 for x in ready.values())
        if self._kvstore is None or not (has_copies or self._workers):
            return
        fresh = {i for i, x in ready.items() if any(data._fresh_grad for data in x._arrays)}
        anywhere = self._agree(len(ready), fresh)
        for index, parameter in ready.items():
            (total, *others), values = parameter._gradients, parameter._arrays
            counts = [x._fresh_grad or index not in anywhere for x in values]
            if not counts[0]:
                total._write(..., 0)
            for gradient, is_counted in zip(others, counts[1:], strict=True):
                if is_counted:
                    add_into(total, gradient)
        if self._workers:
            sum_over_workers(self._workers, [x._gradients[0] for x in ready.values()])
        for index, parameter in ready.items():
            _spread(parameter._gradients)
            for data in parameter._arrays:
                data._fresh_grad = index in anywhere

    def _agree(self, learning: int, fresh: set[int]) -> set[int]:
        """Gives all contexts and workers the first one's value of each parameter that any has set
        since the last step. Returns the parameters for which any has a new gradient."""
        held = {index: x for index, x in enumerate(self._params) if x._data is not None}
        due = [index for index, x in held.items() if self._shared.get(index) != x._writes]
        if workers := self._workers:
            counts = f"{learning} of {len(held)} parameters"
            doing = f"updating {counts} with {self._updaters[0]._summary()}"
            agreed = workers.agree(doing, with_gradient=fresh, changed=due)
            due, fresh = sorted(agreed.changed), agreed.with_gradient
            if tensors := {f"parameter {i}": self._params[i]._arrays[0]._tensor for i in due}:
                workers.broadcast_all("broadcasting a model", tensors)
        for index in due:
            _spread(held[index]._arrays)
            self._shared[index] = held[index]._writes
        return fresh

    @interrupts_deferred()
    def _update(self, ignore_stale_grad: bool = False) -> None:
        with ModeScope(recording=False):
            self._update_context(0)
            own = self._optimizer._index_update_count
            try:
                for number, counts in enumerate(self._counts, start=1):
                    self._optimizer._index_update_count = counts
                    self._update_context(number)
            finally:
                self._optimizer._index_update_count = own

    def _update_context(self, number: int) -> None:
        part = slice(None) if self._kvstore else slice(number, number + 1)
        used = {index: x._data[part] for index, x in self._learning if x._data is not None}
        due = {
            index: copies for index, copies in used.items() if any(x._fresh_grad for x in copies)
        }
        gradients = {index: self._params[index]._gradients[number] for index in due}
        together = [index for index in due if not updates_lazily(self._optimizer, gradients[index])]
        weights = [Weight(index, self._params[index].name, due[index][0]) for index in together]
        # A network that uses other parameters at each step would compile for each choice.
        if together and len(due) == len(used) and (step := self._step_for(number, weights)):
            step([gradients.pop(index) for index in together])
        for index, gradient in gradients.items():
            arrays = gradient, due[index][0]
            is_own = type(self._optimizer).__module__.startswith("refold.")
            self._updaters[number](index, *(arrays if is_own else as_chosen(arrays)))
        for copies in due.values():
            _spread(copies)
            for x in copies:
                x._fresh_grad = False

    def _step_for(self, number: int, weights: Sequence[Weight]) -> UpdateStep | None:
        """Returns one compiled update for all the weights, or None if the optimizer does more than
        its rule or has unusual states."""
        if not is_compilable(optimizer := (updater := self._updaters[number]).optimizer):
            return None
        key = [id(weight.array) for weight in weights]
        if number not in self._steps or self._steps[number][0] != key:
            self._steps[number] = key, None
            with suppress(Error):  # the updater says what is wrong, if anything is
                self._steps[number] = key, UpdateStep(optimizer, updater, weights)
        return self._steps[number][1]

    def save_states(self, fname: FileName) -> None:
        """Saves the optimizer with its states, in Refold's own format."""
        self._updaters[0]._save(fname, dump_optimizer=True)

    def load_states(self, fname: FileName) -> None:
        for updater in self._updaters:
            updater._load(fname)
        self._adopt(self._updaters[0].optimizer)
        self._counts = [dict(self._optimizer._index_update_count) for _ in self._counts]


def _common_contexts(parameters: Sequence[Parameter]) -> list[Any]:
    contexts = parameters[0].list_ctx() if parameters else []
    for parameter in parameters:
        if parameter.list_ctx() != contexts:
            raise FailedCheck(
                f"a Trainer's parameters must share their contexts, but {parameters[0].name!r} is "
                f"on {contexts} and {parameter.name!r} on {parameter.list_ctx()}"
            )
    return contexts


def _spread(arrays: Sequence[Any]) -> None:
    for other in arrays[1:]:
        other._write(..., arrays[0]._array)
        note_lookups(other._storage, looked_up(arrays[0]._storage))
