"""`prepare`: a model's `forward` becomes a compiled step, and all else stays as it is."""

import itertools
from collections.abc import Callable, Collection
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import torch

from refold.compiler.function import Call
from refold.errors import Error
from refold.torch import internals
from refold.torch.calling import (
    Setting,
    accept_no_graph,
    by_name,
    padded_if_possible,
    positional_names,
    require_module,
)
from refold.torch.capture.calls import is_capturing
from refold.torch.capture.refusal import Uncapturable
from refold.torch.lengths import Padder
from refold.torch.outputs import CACHES, trimmed
from refold.torch.plans import stops_at_the_plan, unwrapping
from refold.torch.rescheduling.backend import backend
from refold.torch.variants import Match, Variants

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
    require_module(model, "prepare")
    if kernels not in (None, "refold", "torch"):
        raise Error(f"kernels is 'refold' or 'torch', not {kernels!r}")
    setting = Setting.of(memory)
    own = vars(model).get("forward")
    own = own.replaced if isinstance(own, PreparedForward) else own
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    model.forward = PreparedForward(model, own, setting, names, kernels)
    return model


class PreparedForward:
    """Decides how each call runs. A copy, or one that was pickled, starts without any steps."""

    def __init__(
        self,
        model: torch.nn.Module,
        replaced: Callable[..., Any] | None,
        setting: Setting,
        keep: tuple[str, ...],
        kernels: str | None,
    ) -> None:
        self.replaced = replaced  # a `forward` of the object's own, in front of its class's
        self._model, self._setting, self._keep, self._kernels = model, setting, keep, kernels

    def __reduce__(self) -> tuple[Any, ...]:
        chosen = self._setting, self._keep, self._kernels
        return type(self), (self._model, self.replaced, *chosen)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Trainers read its signature, to choose a data set's columns."""
        return self.replaced or type(self._model).forward.__get__(self._model)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():
            return self.__wrapped__(*args, **kwargs)
        args, kwargs = by_name(self._names, args, kwargs)
        if kwargs.get("use_cache") or any(kwargs.get(name) is not None for name in CACHES):
            if stops_at_the_plan():
                raise Error("a call with a key-value cache runs in PyTorch, and has no plan")
            return self.__wrapped__(*args, **kwargs)
        options = self._setting.now()
        trim = partial(self._trim, trains=self._trains)
        padded = None if args else self._padder.padded(kwargs, self.__wrapped__, trim)
        if self._kernels == "torch" or (not self._kernels and self._is_on_a_gpu):
            output = self._rescheduled(options.memory, args, padded.arguments if padded else kwargs)
            return padded.crop(output) if padded else output

        def attempt(args: Any, kwargs: Any) -> tuple[Match, Call]:
            return (match := self._variants.match(args, kwargs)), match.choose(options)

        try:
            (match, choice), crop = padded_if_possible(attempt, padded, args, kwargs)
        except Uncapturable as refusal:
            cause = str(refusal)
        else:
            return crop(match.returned(match.invocation(choice).run()))
        accept_no_graph(cause, options)
        if options.memory == "sublinear":
            return self._rescheduled(options.memory, args, kwargs)
        return self._trimmed_call(*args, **kwargs)

    @cached_property
    def _names(self) -> list[str]:
        return positional_names(self.__wrapped__)

    @property
    def _is_on_a_gpu(self) -> bool:
        return any(weight.is_cuda for weight in itertools.islice(self._model.parameters(), 1))

    @cached_property
    def _padder(self) -> Padder:
        return Padder(self._model)

    @cached_property
    def _variants(self) -> Variants:
        return Variants(self._model, self._trimmed_call, self._setting.is_pinned)

    def _trim(self, output: Any, trains: bool) -> Any:
        return trimmed(output, self._keep) if trains else output

    def _trimmed_call(self, *args: Any, **kwargs: Any) -> Any:
        return self._trim(self.__wrapped__(*args, **kwargs), self._trains)

    @property
    def _trains(self) -> bool:
        return self._model.training and torch.is_grad_enabled()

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
