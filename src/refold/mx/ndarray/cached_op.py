"""A symbol as a function of arrays."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from refold.compiler.driver import Arena, Frame, compile_step
from refold.errors import Error
from refold.ir.step import Step
from refold.ir.types import TensorType
from refold.mx.context import Context, device_of, usable
from refold.mx.inference import infer_from
from refold.mx.lowering import lower
from refold.mx.messages import listing
from refold.mx.ndarray.ndarray import NDArray, deliver
from refold.mx.nodes import names_of
from refold.mx.random import next_key
from refold.mx.recent import Recent
from refold.settings import current_options

if TYPE_CHECKING:
    from refold.mx.symbol.symbol import Symbol


class CachedOp:
    """Runs a symbol for inference, compiled once for each set of input shapes. `flags` tune
    MXNet's memory use and have no effect. Threads may always share one."""

    def __init__(self, sym: Symbol, flags: Iterable[Any] = (), thread_safe: bool = False) -> None:
        self._net = sym._net
        self._options = current_options()
        self._arenas: dict[int | None, Arena] = {}  # by GPU
        self._programs: Recent[tuple[Step, Frame]] = Recent()
        self._lock = threading.Lock()

    def __call__(
        self,
        *args: NDArray | None,
        out: Any = None,
        default_ctx: Context | None = None,
        default_device: Context | None = None,
    ) -> Any:
        """Takes the inputs in the order of `list_inputs`, or a lone None if there are none."""
        with self._lock:
            return self._run(args, out, default_ctx or default_device)

    def _run(self, args: Iterable[NDArray | None], out: Any, default: Context | None) -> Any:
        net, inputs = self._net, [array for array in args if array is not None]
        if len(inputs) != len(net.variables) or not all(isinstance(a, NDArray) for a in inputs):
            raise Error(f"this CachedOp takes an NDArray for {listing(names_of(net.variables))}")
        context = inputs[0].context if inputs else usable(default)
        types = tuple(array._type for array in inputs)
        step, program = self._programs.get((types, context), lambda: self._compile(types, context))
        given = dict(zip(net.variables, inputs, strict=True))
        ordered = [given[node] for node in (*net.arguments, *net.states)]
        arrays = [a if a._suits(context) else a.copyto(context) for a in ordered]
        keys = [NDArray._zeros(key.type, context) for key in step.graph.parameters[len(arrays) :]]
        for key in keys:
            key[:] = next_key()
        outputs = [NDArray._zeros(value.type, context) for value in step.outputs]
        program.bind([*arrays, *keys, *outputs])
        program.forward()
        for position in step.states:
            ordered[position][...] = arrays[position]  # which may be a copy
        if out is not None:
            return deliver([output._array for output in outputs], context, out)
        return outputs[0] if len(outputs) == 1 else outputs

    def _compile(self, types: tuple[TensorType, ...], context: Context) -> tuple[Step, Frame]:
        given = dict(zip(self._net.variables, types, strict=True))
        step = lower(infer_from(self._net, given), training=False, context=context)
        arena = self._arenas.setdefault(context._gpu, Arena(device_of(context)))
        return step, compile_step(step, self._options, arena)
