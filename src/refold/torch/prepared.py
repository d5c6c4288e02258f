"""`prepare`: a call of the model, or of any module inside it, is recorded."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim.optimizer import register_optimizer_step_post_hook

from refold.errors import Error
from refold.support.collector import suspending_collection
from refold.torch import internals
from refold.torch.loading.weights import StoredWeight
from refold.torch.plans import stops_at_the_plan
from refold.torch.preparation import Preparation, Scope, Setting, require_module
from refold.torch.recording import dispatch, functions, methods, pending
from refold.torch.recording.backward import Route
from refold.torch.recording.deferred import Deferred, handles, scope_among
from refold.torch.recording.state import Hooks, recording, state, update_mode
from refold.torch.rescheduling.forward import RescheduledForward

_Model = TypeVar("_Model", bound=torch.nn.Module)
_MARK = "_refold"  # the attribute of each module that leads to its `PreparedModel`
_CACHES = "past_key_values", "cache_params"


def prepare(
    model: _Model,
    memory: str | int | None = None,
    *,
    keep: str | Collection[str] = (),
    kernels: str | None = None,
) -> _Model:
    """Has the model's calls, and all that is computed from them, run as compiled steps. Returns it.

    `memory` is as in `refold.options`. `keep` names outputs that are always computed and held.
    `kernels` is "refold" for the whole compiler, or "torch" for PyTorch's kernels in the planner's
    order, which is the default on a GPU unless the model has stored weights.
    """
    require_module(model, "prepare")
    if kernels not in (None, "refold", "torch"):
        raise Error(f"kernels is 'refold' or 'torch', not {kernels!r}")
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    preparation = PreparedModel(model, Setting.of(memory), names, kernels)
    if isinstance(earlier := vars(model).get("forward"), RescheduledForward):
        del model.forward
        if earlier.replaced is not None:
            model.forward = earlier.replaced
    for module in model.modules():
        vars(module)[_MARK] = preparation
    preparation.choose_kernels()
    for weight in model.parameters():
        internals.remove_gradient_hooks(weight, BypassGuard)
        is_ready = weight.requires_grad and not torch.nn.parameter.is_lazy(weight)
        if is_ready and isinstance(preparation.setting.options.memory, int):
            weight.register_hook(BypassGuard(weight, preparation))  # type: ignore[no-untyped-call]
    return model


def preparation_of(model: torch.nn.Module) -> PreparedModel | None:
    """Returns that of the model, or else of the first prepared module inside it."""
    return next((vars(x)[_MARK] for x in model.modules() if _MARK in vars(x)), None)


class PreparedModel(Preparation):
    """A copy, or one that was pickled, starts without any steps."""

    leaves_room = True

    def __init__(
        self, model: torch.nn.Module, setting: Setting, keep: tuple[str, ...], kernels: str | None
    ) -> None:
        super().__init__(model, setting)
        self.keep, self.kernels = keep, kernels
        self.uses_backend = False
        self.call_count = 0
        intercept()

    def __reduce__(self) -> tuple[Any, ...]:
        # The model comes as state, since it refers back to this object.
        state = {"model": self.model, "uses_backend": self.uses_backend}
        return type(self), (None, self.setting, self.keep, self.kernels), state

    @property
    def is_on_a_gpu(self) -> bool:
        return next((weight.is_cuda for weight in self.model.parameters()), False)

    def _usual_kernels(self) -> str:
        """Only Refold's own kernels can page a weight."""
        pages = (isinstance(weight, StoredWeight) for weight in self.model.parameters())
        return "torch" if self.is_on_a_gpu and not any(pages) else "refold"

    def choose_kernels(self) -> None:
        """A trainer may move the model to a GPU after it has been prepared."""
        if not self.uses_backend and (self.kernels or self._usual_kernels()) == "torch":
            self.model.forward = RescheduledForward(self.model, self.setting, generates)
            self.uses_backend = True


class BypassGuard:
    """A hook that raises if its weight gets a gradient from work that no size has covered."""

    __torch_unserializable__ = True

    def __init__(self, weight: torch.Tensor, preparation: PreparedModel) -> None:
        self._counter, self._preparation = internals.version_counter_of(weight), preparation
        self._version, self._call_count = -1, 0  # at its last gradient

    def __call__(self, _: torch.Tensor) -> None:
        preparation, version = self._preparation, internals.version_of(self._counter)
        is_unused = preparation.call_count == self._call_count and version != self._version
        if is_unused and not preparation.uses_backend:
            raise Error(
                f"a backward pass has reached the weights of a prepared "
                f"{type(preparation.model).__name__}, but none of its modules has been called "
                "since they last changed, so the size would not hold. Call a module as `module(x)`,"
                " and not through its `forward` or with its weights alone"
            )
        self._version, self._call_count = version, preparation.call_count


def generates(kwargs: Mapping[str, Any]) -> bool:
    """Whether a call continues a key-value cache, as each of `generate`'s does."""
    has_cache = kwargs.get("use_cache") or any(kwargs.get(name) is not None for name in _CACHES)
    return bool(has_cache) and not torch.is_grad_enabled()


# What Refold puts in the place of three parts of PyTorch. Each does as PyTorch's own does, unless a
# prepared module or a deferred tensor is involved.


@cache
def intercept() -> None:
    data = property(internals.get_data, methods.set_data)
    internals.intercept(_call_module, data)
    internals.intercept_functions(_may_meet_deferred_tensors, _apply_function)
    Hooks.mode = dispatch.Mode()  # type: ignore[no-untyped-call]
    register_optimizer_step_post_hook(_after_update)


def _call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    preparation: PreparedModel | None = module.__dict__.get(_MARK)
    if torch.compiler.is_dynamo_compiling():
        if preparation is None or preparation.uses_backend:
            return internals.call_module(module, *args, **kwargs)
        return _call_prepared(preparation, module, args, kwargs)
    if preparation is not None:
        preparation.call_count += 1
    if state.is_in_model:
        return _call_inner(module, args, kwargs)
    if preparation is not None and not state.is_passing_by:
        return _call_prepared(preparation, module, args, kwargs)
    return internals.call_module(module, *args, **kwargs)


def _call_inner(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    outer, state.module = state.module, module
    if state.undo is not None and id(module) not in state.undo:
        for part in module.modules():  # which it may change, or give hooks, before it calls them
            if not isinstance(part, LazyModuleMixin) and id(part) not in state.undo:
                state.undo[id(part)] = internals.restorer_of(part)
    if state.scope is not None and internals.is_in_a_checkpoint():
        state.scope.wants_checkpoints = True
    try:
        return internals.call_module(module, *args, **kwargs)
    finally:
        state.module = outer


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_prepared(
    preparation: PreparedModel, module: torch.nn.Module, args: Any, kwargs: Any
) -> Any:
    is_root = module is preparation.model
    if internals.is_replica(module) and (preparation.uses_backend or preparation.is_on_a_gpu):
        raise Error(
            "nn.DataParallel cannot copy a prepared model to other GPUs. Start a process for each "
            "with torchrun, or choose one GPU with CUDA_VISIBLE_DEVICES"
        )
    if is_root:
        preparation.choose_kernels()
    if preparation.uses_backend:
        return internals.call_module(module, *args, **kwargs)
    scope = Scope(preparation)
    if internals.is_transforming() and isinstance(scope.options.memory, int):
        raise Error(
            "torch.jit.trace, torch.func and forward-mode differentiation run in PyTorch, where no "
            "size holds; prepare the model without one"
        )
    if generates(kwargs) or internals.is_transforming():
        if stops_at_the_plan():
            raise Error("a call with a key-value cache runs in PyTorch, and has no plan")
        return _pass_by(module, args, kwargs)
    pending.before_a_call()
    with calling_a_model(scope):
        output = _call_inner(module, args, kwargs)
    if is_root and preparation.keep:
        _mark_kept(output, preparation.keep)
    if internals.searches_for_unused_weights():
        _show_the_way_back(output, scope)
    if not stops_at_the_plan():
        pending.after_a_call(scope)
    return output


@contextmanager
def calling_a_model(scope: Scope) -> Iterator[None]:
    with suspending_collection(), recording(scope, is_model=True), internals.without_compiling():
        try:
            yield
        finally:
            torch.clear_autocast_cache()  # its deferred casts are of no use outside


def _pass_by(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    update_mode()
    state.is_passing_by = True
    try:
        return internals.call_module(module, *args, **kwargs)
    finally:
        state.is_passing_by = False


def _mark_kept(output: Any, names: Collection[str]) -> None:
    fields = dict(output) if isinstance(output, Mapping) else {}
    fields |= output._asdict() if hasattr(output, "_asdict") else getattr(output, "__dict__", {})
    for name in names:
        if name not in fields:
            raise Error(
                f"keep names {name!r}, but the output has only {', '.join(fields) or 'no field'}"
            )
        for tensor in internals.tree_leaves(fields[name]):
            if isinstance(tensor, Deferred):
                handles[id(tensor)].base.must_keep = True


def _show_the_way_back(output: Any, scope: Scope) -> None:
    """Gives each output a node that leads to its weights, for the engine to follow."""
    for tensor in internals.tree_leaves(output):
        if isinstance(tensor, Deferred) and tensor.requires_grad:
            route = Route([pending.current(tensor)], scope)
            layout = (
                tensor.shape,
                tensor.stride(),
                tensor.storage_offset(),
                tensor.dtype,
                tensor.device,
            )
            (twin,) = route.bridged(lambda: [internals.without_memory(Deferred, *layout)])  # noqa: B023
            internals.become(tensor, twin, type(tensor))


def _may_meet_deferred_tensors() -> bool:
    return bool(state.scope or handles) and not torch.compiler.is_compiling()


def _apply_function(cls: Any, args: Any, kwargs: Any) -> Any:
    if (scope := state.scope or scope_among([*args, *kwargs.values()])) is None:
        return NotImplemented
    with recording(scope, is_model=True):
        returned = functions.apply_function(cls, args, kwargs)

        def distinct(output: Any) -> Any:
            """`apply` would take the history from an input that came back as it is."""
            is_input = isinstance(output, torch.Tensor) and any(output is x for x in args)
            return output.view_as(output) if is_input else output

        return tuple(map(distinct, returned)) if isinstance(returned, tuple) else distinct(returned)


def _after_update(*_: object) -> None:
    """An optimizer's step is where what was pending usually ends, and the dispatch mode with it."""
    if state.scope is None and not state.is_passing_by and not torch.compiler.is_dynamo_compiling():
        pending.compute_effects()
        update_mode()
