"""`nd.contrib.foreach`, `while_loop` and `cond`. They run in Python, and the tape records that."""

from collections.abc import Callable
from typing import Any

from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.compat.looping import listed, most_steps, one_step
from refold.mx.compat.nested import form_of, leaves, regroup
from refold.mx.ndarray.creation import zeros
from refold.mx.ndarray.ndarray import NDArray


def foreach(body: Callable[[Any, Any], Any], data: Any, init_states: Any, name: str = "") -> Any:
    """Calls `body(step, states)` along the first axis of `data`. It gives its outputs and the next
    states. The results are the outputs stacked, and the last states. Each may be a list."""
    sequences, states, rows = list(leaves(data)), init_states, []
    if not all(isinstance(x, NDArray) for x in leaves([data, states])):
        raise FailedCheck("the data and the states of foreach must be NDArrays, or lists of them")
    if len(lengths := set(map(len, sequences))) != 1 or 0 in lengths:
        raise FailedCheck(f"foreach needs sequences of one length above 0, not {sorted(lengths)}")
    for step in zip(*sequences, strict=True):
        outputs, states = body(regroup(step, form_of(data)), states)
        rows.append(list(leaves(outputs)))
    stacked = [NDArray._call("stack", *column) for column in zip(*rows, strict=True)]
    return regroup(stacked, form_of(outputs)), states


def while_loop(
    cond: Callable[..., Any], func: Callable[..., Any], loop_vars: Any, max_iterations: Any = None
) -> Any:
    """Calls `func(*loop_vars)` while `cond(*loop_vars)` is not zero. It gives its outputs and the
    next variables. The results are the outputs stacked, with zeros up to `max_iterations` rows, and
    the last variables. If no step runs, the outputs are an empty list."""
    most, states, rows = most_steps(max_iterations, loop_vars), listed(loop_vars), list[Any]()
    outputs: Any = []
    while len(rows) < most and cond(*states):
        outputs, states = one_step(func, *states)
        rows.append(list(leaves(outputs)))
        if [y.shape for y in rows[-1]] != [y.shape for y in rows[0]]:
            raise InvalidValue("each step of while_loop must give outputs of the same shapes")

    def stacked(column: tuple[NDArray, ...]) -> Any:
        made = NDArray._call("stack", *column)
        if len(column) == most:
            return made
        rest = zeros((most - len(column), *made.shape[1:]), made.context, made.dtype)
        return NDArray._call("concat", made, rest, dim=0)

    stacks = regroup(map(stacked, zip(*rows, strict=True)), form_of(outputs))
    return stacks, states[0] if isinstance(loop_vars, NDArray) else states


def cond(pred: Any, then_func: Callable[[], Any], else_func: Callable[[], Any]) -> Any:
    """Calls `then_func()` if `pred`, which holds one number, is not zero, and else the other."""
    return then_func() if pred else else_func()
