"""A symbol as a function of arrays."""

import threading
from collections.abc import Iterable
from typing import Any

from refold.compiler import compile_step
from refold.errors import Error
from refold.ir.types import TensorType
from refold.mx.context import Context, device_of, usable
from refold.mx.inference import infer_from
from refold.mx.lowering import lower
from refold.mx.messages import listing
from refold.mx.ndarray.ndarray import NDArray, deliver
from refold.mx.nodes import Net, names_of
from refold.mx.random import next_key
from refold.recent import Recent
from refold.runtime.arena import Arena
from refold.runtime.device import Device
from refold.runtime.executable import Executable
from refold.runtime.frame import Frame
from refold.settings import current_options


class CachedOp:
    """Runs a symbol for inference, compiled once for each set of input shapes. `flags` tune
    MXNet's memory use and have no effect. Threads may always share one."""

    def __init__(self, sym: Any, flags: Iterable[Any] = (), thread_safe: bool = False) -> None:
        self._net: Net = sym._net
        self._options = current_options()
        self._compiled: Recent[Executable] = Recent()
        self._idle: dict[Device, list[Arena]] = {}  # each call takes one for itself
        self._lock = threading.Lock()

    def __call__(
        self,
        *args: NDArray | None,
        out: Any = None,
        default_ctx: Context | None = None,
        default_device: Context | None = None,
    ) -> Any:
        """Takes the inputs in the order of `list_inputs`, or a lone None if there are none."""
        net, inputs = self._net, [array for array in args if array is not None]
        if len(inputs) != len(net.variables) or not all(isinstance(a, NDArray) for a in inputs):
            raise Error(f"this CachedOp takes an NDArray for {listing(names_of(net.variables))}")
        context = inputs[0].context if inputs else usable(default_ctx or default_device)
        types = tuple(array._type for array in inputs)
        with self._lock:
            executable = self._compiled.get((types, context), lambda: self._compile(types, context))
            idle = self._idle.setdefault(executable.device, [])
            arena = idle.pop() if idle else Arena(executable.device)
        given = dict(zip(net.variables, inputs, strict=True))
        ordered = [given[node] for node in (*net.arguments, *net.states)]
        arrays = [a if a._suits(context) else a.copyto(context) for a in ordered]
        for _, type in executable.signature.arguments[len(arrays) :]:
            arrays.append(key := NDArray._zeros(type, context))
            key[:] = next_key()
        try:
            frame = Frame(executable, [array._tensor for array in arrays], arena=arena)
            frame.run()
        finally:
            idle.append(arena)
        for home in executable.signature.forward_writes:
            if home < len(ordered) and ordered[home] is not arrays[home]:
                ordered[home][...] = arrays[home]
        if out is not None:
            return deliver([memory for memory, _ in frame.results], context, out)
        outputs = [NDArray(memory, context, storage) for memory, storage in frame.results]
        return outputs[0] if len(outputs) == 1 else outputs

    def _compile(self, types: tuple[TensorType, ...], context: Context) -> Executable:
        given = dict(zip(self._net.variables, types, strict=True))
        step = lower(infer_from(self._net, given), training=False, context=context)
        return compile_step(step, self._options, device_of(context))
