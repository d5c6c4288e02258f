"""What a call of a prepared model and of a training step have in common."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import torch

from refold import settings
from refold.errors import Error
from refold.torch.capture.refusal import Uncapturable
from refold.torch.lengths import Padded
from refold.torch.plans import stops_at_the_plan

_T = TypeVar("_T")


class Setting(NamedTuple):
    options: settings.Options
    is_pinned: bool  # by an argument, which outranks refold.options

    @classmethod
    def of(cls, memory: str | int | None) -> Self:
        with settings.options(memory=memory):
            options = settings.current_options(usual_threads=torch.get_num_threads())
        return cls(options, memory is not None)

    def now(self) -> settings.Options:
        memory = None if self.is_pinned else settings.chosen_memory()
        return replace(self.options, memory=memory or self.options.memory)


def require_module(model: object, function: str) -> None:
    if not isinstance(model, torch.nn.Module):
        raise Error(f"{function} takes a torch.nn.Module, not a {type(model).__name__}")


def positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = list(inspect.signature(function).parameters.values())
    if any(p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in parameters):
        return []
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def by_name(names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if len(names) < len(args) or not kwargs.keys().isdisjoint(names[: len(args)]):
        return args, kwargs
    return (), dict(zip(names, args, strict=False)) | kwargs


def padded_if_possible(
    attempt: Callable[[Any, Any], _T], padded: Padded | None, args: Any, kwargs: Any
) -> tuple[_T, Callable[[Any], Any]]:
    """What `attempt` makes of the arguments, and what takes any padding off the output."""
    if padded:  # the longer rows may pass a table of positions, or the budget
        with suppress(Uncapturable, RuntimeError, IndexError, ValueError):
            return attempt((), padded.arguments), padded.crop
    return attempt(args, kwargs), lambda output: output


def accept_no_graph(cause: str, options: settings.Options) -> None:
    """Warns, or raises if a plan is needed."""
    if isinstance(options.memory, int) or stops_at_the_plan():
        raise Error(
            f"{cause}. A plan needs one graph for the whole call: change that, or give "
            'memory="sublinear" in place of a size'
        )
    warnings.warn(f"{cause}. So the model runs on PyTorch's kernels", stacklevel=3)
