"""`npx.foreach`, `while_loop` and `cond`."""

from collections.abc import Callable
from typing import Any

from refold.mx.compat.looping import listed
from refold.mx.ndarray import control_flow

foreach, while_loop = control_flow.foreach, control_flow.while_loop


def cond(
    pred: Callable[..., Any],
    then_func: Callable[..., Any],
    else_func: Callable[..., Any],
    inputs: Any,
    name: str = "cond",
) -> Any:
    """Calls `then_func(*inputs)` if `pred(*inputs)` is not zero, and otherwise `else_func`."""
    given = listed(inputs)
    return then_func(*given) if pred(*given) else else_func(*given)
