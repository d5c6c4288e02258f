"""`nd.contrib.foreach`: a loop in Python, whose steps the tape records like any others."""

from collections.abc import Callable
from typing import Any

from refold.mx.compat.exceptions import FailedCheck
from refold.mx.compat.nested import form_of, leaves, regroup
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
