"""The conventions that `while_loop` has for both arrays and symbols."""

from collections.abc import Callable
from typing import Any

from refold.mx.compat.exceptions import InvalidValue


def listed(items: Any) -> list[Any]:
    if items is None:
        return []
    return list(items) if isinstance(items, list | tuple) else [items]


def most_steps(max_iterations: Any, loop_vars: Any) -> int:
    """Checks a call's arguments, and returns its limit."""
    if not listed(loop_vars):
        raise InvalidValue("while_loop needs at least one of loop_vars")
    try:
        is_array = hasattr(max_iterations, "asscalar")
        return int(max_iterations.asscalar() if is_array else max_iterations)
    except (TypeError, ValueError):
        raise InvalidValue(f"max_iterations must be an integer, not {max_iterations!r}") from None


def one_step(func: Callable[..., Any], *loop_vars: Any) -> tuple[Any, list[Any]]:
    """Calls the body. It may give None for no outputs, and one variable without a list."""
    outputs, following = func(*loop_vars)
    if len(following := listed(following)) != len(loop_vars):
        raise InvalidValue(
            f"the body of while_loop takes {len(loop_vars)} states, but gives {len(following)}"
        )
    return [] if outputs is None else outputs, following
