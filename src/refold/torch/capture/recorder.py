"""The tracer's own state: the values that its tensors stand for, its draws and its faults."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from refold.errors import OutOfRange
from refold.ir.composites import stop_gradient
from refold.ir.constants import constant
from refold.ir.dtypes import INT32, INT64, DType
from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Kind, Value
from refold.ir.reductions import reduce_max
from refold.ir.types import TensorType
from refold.ir.views import full, reshape
from refold.ops.random import RandomSource
from refold.runtime.reference import evaluate
from refold.torch import internals
from refold.torch.capture.refusal import refuse
from refold.torch.capture.tensors import TensorState, Traced
from refold.torch.faults import Fault
from refold.torch.layouts import CPU, META
from refold.torch.memories import array_from, dtype_from, working_type

MOST_FOLDED = 2**20  # elements of a constant condition that is worked out while tracing


class Precision(NamedTuple):
    """What decides the types and the rounding of an operator's results."""

    unrounded: frozenset[torch.dtype]  # 16-bit types whose results may keep more digits
    autocast: torch.dtype | None = None


class Recorder(internals.TorchDispatchMode):
    """The base of `Tracer`, which adds what happens for each operator."""

    def __init__(self, device: torch.device, precision: Precision) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.random = RandomSource()
        self.faults: dict[Fault, Value] = {}  # for each, whether to raise it
        self._device, self._unrounded, self._autocast = device, *precision
        self._answer: tuple[Any, Any] | None = None  # an operator, and the results to give for it

    def dtype_for(self, dtype: torch.dtype) -> DType:
        """Returns the type of the values that stand for such tensors."""
        try:
            return working_type(dtype, self._device)
        except TypeError:
            refuse(f"Refold does not compute with {dtype}")

    @property
    def device(self) -> torch.device:
        return self._device

    def rounded(self, value: Value, dtype: torch.dtype) -> Value:
        """Returns a result of that type, with no more digits than PyTorch's would have."""
        if dtype in self._unrounded or dtype not in (torch.float16, torch.bfloat16):
            return value
        return cast(cast(value, dtype_from(dtype)), value.dtype)

    def type_for(self, meta: torch.Tensor) -> TensorType:
        return TensorType((*meta.shape, *[2] * meta.is_complex()), self.dtype_for(meta.dtype))

    def state_of(self, tensor: torch.Tensor) -> TensorState:
        """A tensor with data is one that a decomposition has made, and so a constant."""
        return (tensor if isinstance(tensor, Traced) else self._constant(tensor)).state

    def read(self, tensor: torch.Tensor) -> Value:
        value = self.state_of(tensor).read()
        is_cut_off = tensor.requires_grad and not torch.is_grad_enabled()
        return stop_gradient(value) if is_cut_off else value

    def wrap(
        self,
        meta: torch.Tensor,
        value: Value,
        learns: bool = False,
        base: TensorState | None = None,
    ) -> Traced:
        learns = learns and (meta.is_floating_point() or meta.is_complex())
        layout = meta.shape, meta.stride(), meta.storage_offset(), meta.dtype
        tensor: Traced = internals.without_memory(Traced, *layout, self._device)
        tensor.requires_grad = learns
        return tensor.attach(TensorState(meta, value, base))

    def twin(self, tensor: torch.Tensor) -> Traced:
        """A new leaf of autograd's graph, with the value that the tensor has now."""
        state = self.state_of(tensor)
        return self.wrap(state.meta, state.read(), tensor.requires_grad)

    def unrecorded(self, function: Callable[..., Any], *args: Any) -> Any:
        """Traces a call that passes no gradient."""
        with self, torch.no_grad():
            return function(*args)

    def under_autograd(self, op: Any, args: Any, kwargs: Any, results: Any) -> Any:
        """Has autograd record a call of the operator, which only gives `results` back."""
        self._answer = op, results
        with self, internals.above_autograd():
            return op(*args, **kwargs)

    def _constant(self, tensor: torch.Tensor) -> Traced:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        dtype = self.dtype_for(tensor.dtype)
        array = array_from(real.to(CPU, getattr(torch, dtype.name)))
        value = full(array.shape, array.item(), dtype) if array.size == 1 else constant(array)
        return self.wrap(torch.empty_like(tensor, device=META), value)

    def fail_if(self, condition: Value, fault: Fault) -> None:
        """Has the call raise if any element of the condition holds."""
        holds = reshape(reduce_max(cast(condition, INT32), range(condition.rank)), ()) > 0
        graph = Graph((), (holds,))
        if condition.size > MOST_FOLDED or any(x.op.kind is Kind.PARAMETER for x in graph.nodes):
            self.faults[fault] = self.faults[fault] | holds if fault in self.faults else holds
        elif evaluate(graph, [])[0]:
            raise fault.kind(fault.message)

    def require_inside(
        self, indices: Value, low: int, high: int, what: str, where: Value | None = None
    ) -> None:
        """Has the call raise an IndexError unless `low <= indices < high` wherever it counts."""
        wide = cast(indices, INT64)
        message = f"{what} is out of range: it must be from {low} to {high - 1}"
        outside = (wide < low) | (wide >= high)
        self.fail_if(outside if where is None else outside & where, Fault(message, OutOfRange))
