"""`prepare`: a model's `forward` becomes a compiled step, and all else stays as it is."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import torch

from refold import settings
from refold.errors import Error
from refold.torch import internals
from refold.torch.capture.calls import is_capturing
from refold.torch.capture.refusal import Uncapturable
from refold.torch.lengths import Padder
from refold.torch.outputs import CACHES, trimmed
from refold.torch.plans import stops_at_the_plan, unwrapping
from refold.torch.rescheduling.backend import backend
from refold.torch.variants import Variants

_Model = TypeVar("_Model", bound=torch.nn.Module)


def prepare(
    model: _Model,
    memory: str | int | None = None,
    *,
    keep: str | Collection[str] = (),
    kernels: str | None = None,
) -> _Model:
    """Has the model's calls, and their backward passes, run as compiled steps. Returns it.

    `memory` is as in `refold.options`. When the output has a `loss`, a training call returns that
    alone, and the fields named in `keep`. `kernels` is "refold" for the whole compiler, or "torch"
    for PyTorch's kernels in the planner's order, which is the default on a GPU.
    """
    if not isinstance(model, torch.nn.Module):
        raise Error(f"prepare takes a torch.nn.Module, not a {type(model).__name__}")
    if kernels not in (None, "refold", "torch"):
        raise Error(f"kernels is 'refold' or 'torch', not {kernels!r}")
    with settings.options(memory=memory):
        options = settings.current_options(usual_threads=torch.get_num_threads())
    own = vars(model).get("forward")
    own = own.replaced if isinstance(own, PreparedForward) else own
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    model.forward = PreparedForward(model, own, options, memory is not None, names, kernels)
    return model


class PreparedForward:
    """Decides how each call runs. A copy, or one that was pickled, starts without any steps."""

    def __init__(
        self,
        model: torch.nn.Module,
        replaced: Callable[..., Any] | None,
        options: settings.Options,
        pinned: bool,
        keep: tuple[str, ...],
        kernels: str | None,
    ) -> None:
        self.replaced = replaced  # a `forward` of the object's own, in front of its class's
        self._model, self._options, self._keep, self._kernels = model, options, keep, kernels
        self._pinned = pinned  # by prepare's argument, which outranks refold.options

    def __reduce__(self) -> tuple[Any, ...]:
        chosen = self._options, self._pinned, self._keep, self._kernels
        return type(self), (self._model, self.replaced, *chosen)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Trainers read its signature, to choose a data set's columns."""
        return self.replaced or type(self._model).forward.__get__(self._model)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            return self.__wrapped__(*args, **kwargs)
        args, kwargs = self._by_name(args, kwargs)
        if kwargs.get("use_cache") or any(kwargs.get(name) is not None for name in CACHES):
            if stops_at_the_plan():
                raise Error("a call with a key-value cache runs in PyTorch, and has no plan")
            return self.__wrapped__(*args, **kwargs)
        memory = self._options.memory if self._pinned else settings.chosen_memory()
        options = replace(self._options, memory=memory or self._options.memory)
        trim = partial(self._trim, trains=self._trains)
        padded = None if args else self._padder.padded(kwargs, self.__wrapped__, trim)
        if self._kernels == "torch" or (not self._kernels and self._is_on_a_gpu):
            output = self._rescheduled(options.memory, args, padded.arguments if padded else kwargs)
            return padded.crop(output) if padded else output
        if padded:
            run = None
            # The longer rows may pass a table of positions, or the budget.
            with suppress(Uncapturable, RuntimeError, IndexError, ValueError):
                run = self._variants.call(options, (), padded.arguments)
            if run:
                return padded.crop(run())
        try:
            run = self._variants.call(options, args, kwargs)
        except Uncapturable as refusal:
            cause = str(refusal)
        else:
            return run()
        return self._without_a_graph(cause, options.memory, args, kwargs)

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        names = self._positional_names[: len(args)]
        if len(names) < len(args) or not kwargs.keys().isdisjoint(names):
            return args, kwargs
        return (), dict(zip(names, args, strict=True)) | kwargs

    @cached_property
    def _positional_names(self) -> list[str]:
        parameters = list(inspect.signature(self.__wrapped__).parameters.values())
        if any(p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in parameters):
            return []
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    @property
    def _is_on_a_gpu(self) -> bool:
        return any(weight.is_cuda for weight in itertools.islice(self._model.parameters(), 1))

    @cached_property
    def _padder(self) -> Padder:
        return Padder(self._model)

    @cached_property
    def _variants(self) -> Variants:
        return Variants(self._model, self._trimmed_call)

    def _trim(self, output: Any, trains: bool) -> Any:
        return trimmed(output, self._keep) if trains else output

    def _trimmed_call(self, *args: Any, **kwargs: Any) -> Any:
        return self._trim(self.__wrapped__(*args, **kwargs), self._trains)

    @property
    def _trains(self) -> bool:
        return self._model.training and torch.is_grad_enabled()

    def _without_a_graph(self, cause: str, memory: str | int, args: Any, kwargs: Any) -> Any:
        if isinstance(memory, int) or stops_at_the_plan():
            raise Error(
                f"{cause}. A plan needs one graph for the whole call: change that, or give "
                'memory="sublinear" in place of a size'
            )
        warnings.warn(f"{cause}. So the model runs on PyTorch's kernels", stacklevel=2)
        if memory == "sublinear":
            return self._rescheduled(memory, args, kwargs)
        return self._trimmed_call(*args, **kwargs)

    def _rescheduled(self, memory: str | int, args: Any, kwargs: Any) -> Any:
        is_whole = isinstance(memory, int) or stops_at_the_plan()
        own, trim = self.replaced, partial(self._trim, trains=self._trains)

        def call(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            """A plan names modules by their paths from `self`. Dynamo would take a bound method
            called `forward` for the object's own, which is this one."""
            return trim(own(*args, **kwargs) if own else type(self).forward(self, *args, **kwargs))

        compiled = torch.compile(
            call,
            backend=_backend_for(memory),
            fullgraph=is_whole,
            dynamic=False if is_whole else None,
        )
        try:
            with internals.patient_dynamo(), unwrapping():
                return compiled(self._model, *args, **kwargs)
        except internals.TorchDynamoException as error:
            raise Error(f"PyTorch cannot make one graph of this call: {error}") from error


@cache
def _backend_for(memory: str | int) -> Callable[..., Any]:
    """Dynamo compiles again for a backend that is another object."""
    return partial(backend, options={"memory": memory})
