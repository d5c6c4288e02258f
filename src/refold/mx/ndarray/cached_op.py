"""A symbol as a function of arrays."""

from collections.abc import Iterable
from typing import Any

from refold.errors import Error
from refold.mx.compat.messages import listing
from refold.mx.context import Context, usable
from refold.mx.graph.nodes import names_of
from refold.mx.imperative.planned import PlannedNet, inputs_of
from refold.mx.ndarray.ndarray import NDArray, hand_over
from refold.settings import current_options


class CachedOp:
    """Runs a symbol, compiled once for each set of input shapes, in the modes of `mx.autograd`.
    `flags` tune MXNet's memory use and have no effect. Threads may always share one."""

    def __init__(self, sym: Any, flags: Iterable[Any] = (), thread_safe: bool = False) -> None:
        self._planned, self._options = PlannedNet(sym._net), current_options()

    def __call__(
        self,
        *args: NDArray | None,
        out: Any = None,
        default_ctx: Context | None = None,
        default_device: Context | None = None,
    ) -> Any:
        """Runs the symbol. It takes the inputs in the order of `list_inputs`, or a lone None if
        there are none."""
        net, inputs = self._planned.net, [array for array in args if array is not None]
        if len(inputs) != len(net.variables) or not all(isinstance(a, NDArray) for a in inputs):
            raise Error(f"this CachedOp takes an NDArray for {listing(names_of(net.variables))}")
        context = inputs[0].context if inputs else usable(default_ctx or default_device)
        given = dict(zip(net.variables, inputs, strict=True))
        ordered = [given[node]._tracked for node in inputs_of(net)]
        return hand_over(self._planned(ordered, context, self._options), out, inputs)
