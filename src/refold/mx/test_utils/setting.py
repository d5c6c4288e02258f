"""What a test runs in: its context, its environment, and further tries."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from refold.mx.context import Context, num_gpus
from refold.mx.context import current_context as default_context

__all__ = [
    "default_context",
    "default_dtype",
    "environment",
    "list_gpus",
    "retry",
    "set_default_context",
]


def set_default_context(ctx: Context) -> None:
    """Sets the default context for this thread, outside any `with` block of a context."""
    Context._stack()[0] = ctx


def default_dtype() -> Any:
    return np.float32


def list_gpus() -> range:
    return range(num_gpus())


def retry(n: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that lets a test fail all but the last of `n` tries."""

    def decorate(test: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(test)
        def tried(*args: Any, **kwargs: Any) -> Any:
            for _ in range(n - 1):
                with suppress(AssertionError):
                    return test(*args, **kwargs)
            return test(*args, **kwargs)

        return tried

    return decorate


@contextmanager
def environment(name: str | Mapping[str, str | None], value: str | None = None) -> Iterator[None]:
    """Sets an environment variable, or a dict of them, for a block or a decorated function.
    None unsets one."""
    chosen = {name: value} if isinstance(name, str) else name
    before = {key: os.environ.get(key) for key in chosen}
    try:
        _set_variables(chosen)
        yield
    finally:
        _set_variables(before)


def _set_variables(values: Mapping[str, str | None]) -> None:
    for key, value in values.items():
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value
