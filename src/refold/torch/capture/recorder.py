"""From the tensors of a traced call to values, and back."""

import gc
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction

from refold.errors import OutOfRange
from refold.ir.composites import stop_gradient
from refold.ir.constants import constant
from refold.ir.dtypes import FLOAT32, INT32, INT64, DType
from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Kind, Value, parameter
from refold.ir.reductions import reduce_max
from refold.ir.types import TensorType, inverse
from refold.ir.views import Widen, full, reshape, transpose
from refold.ops.random import RandomSource
from refold.runtime.reference import evaluate
from refold.torch import internals, memories
from refold.torch.capture.derivatives import attach_function_backward
from refold.torch.capture.refusal import refuse
from refold.torch.capture.tensors import TensorState, Traced
from refold.torch.faults import Fault
from refold.torch.memories import axis_order, dtype_from

MOST_KNOWN = 2**20  # elements of a value that is worked out while tracing
META, CPU = torch.device("meta"), torch.device("cpu")


class Input(NamedTuple):
    """A tensor with data that the model has read."""

    tensor: torch.Tensor
    parameter: Value  # with its axes in the order of its memory
    state: TensorState


class Recorder(internals.TorchDispatchMode):
    def __init__(
        self, device: torch.device, names: dict[int, str], weight_types: Collection[torch.dtype]
    ) -> None:
        """`names` are those of the model's tensors, by their ids."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.random, self.fractions = RandomSource(), set[Value]()
        self.inputs: dict[int, Input] = {}
        self.faults: dict[Fault, Value] = {}  # for each, whether to raise it
        self.traced: weakref.WeakValueDictionary[int, Traced] = weakref.WeakValueDictionary()
        self._device, self.names, self._trains = device, names, torch.is_grad_enabled()
        self._with_backward: dict[Any, list[Traced]] = {}  # each autograd.Function's outputs
        self._answer: tuple[Any, Any] | None = None  # an operator, and the results to give for it
        self.weight_types = frozenset(weight_types)
        self._unrounded = set(weight_types)
        if torch.is_autocast_enabled(device.type):
            self._unrounded.add(torch.get_autocast_dtype(device.type))

    def dtype_for(self, dtype: torch.dtype) -> DType:
        """The type of the values that stand for such tensors. A CPU holds 16-bit floats in 32."""
        try:
            own = dtype_from(dtype.to_real() if dtype.is_complex else dtype)
        except TypeError:
            refuse(f"Refold does not compute with {dtype}")
        is_widened = own.kind == "f" and own.itemsize == 2 and not memories.is_gpu(self._device)
        return FLOAT32 if is_widened else own

    def rounded(self, value: Value, dtype: torch.dtype) -> Value:
        """A result of that type, with no more digits than PyTorch's would have.

        The types of the weights and of autocast are left alone. A model that has 16-bit weights
        computes as if they had been loaded in float32, and autocast only permits rounding.
        """
        if dtype in self._unrounded or dtype not in (torch.float16, torch.bfloat16):
            return value
        return cast(cast(value, dtype_from(dtype)), value.dtype)

    @contextmanager
    def rounding_all_but(self, dtypes: Collection[torch.dtype]) -> Iterator[None]:
        """A block in which results of any other 16-bit type are rounded."""
        usual, self._unrounded = self._unrounded, set(dtypes)
        try:
            yield
        finally:
            self._unrounded = usual

    def _type_for(self, meta: torch.Tensor) -> TensorType:
        return TensorType((*meta.shape, *[2] * meta.is_complex()), self.dtype_for(meta.dtype))

    def state_of(self, tensor: torch.Tensor) -> TensorState:
        if isinstance(tensor, Traced):
            maker = tensor.grad_fn
            if isinstance(maker, BackwardCFunction) and maker not in self._with_backward:
                tensors = list(self.traced.values())
                self._with_backward[maker] = [x for x in tensors if x.grad_fn is maker]
                attach_function_backward(self, maker, tensors)
            return tensor.state
        if id(tensor) not in self.inputs:
            if tensor.layout is not torch.strided or tensor.is_nested or not _is_plain(tensor):
                refuse(
                    f"Refold takes plain, dense tensors, and this is a {type(tensor).__name__} "
                    f"with layout {tensor.layout}"
                )
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            order = axis_order(real)
            stored = TensorType(tuple(real.shape[axis] for axis in order), dtype_from(real.dtype))
            given = parameter(self.names.get(id(tensor), "input"), stored)
            is_narrow = stored.dtype != self.dtype_for(tensor.dtype)
            value = transpose(Widen()(given) if is_narrow else given, inverse(order))
            meta = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META
            )
            self.inputs[id(tensor)] = Input(tensor, given, TensorState(meta, value))
        return self.inputs[id(tensor)].state

    def read(self, tensor: torch.Tensor) -> Value:
        value = self.state_of(tensor).read()
        is_cut_off = self._trains and not torch.is_grad_enabled() and value.dtype.kind == "f"
        return stop_gradient(value) if is_cut_off else value

    def wrap(
        self,
        meta: torch.Tensor,
        value: Value,
        learns: bool = False,
        base: TensorState | None = None,
    ) -> Traced:
        learns = learns and (meta.is_floating_point() or meta.is_complex())
        tensor: Traced = internals.without_memory(Traced, meta, self._device, learns)
        self.traced[id(tensor)] = tensor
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

    def known(self, tensor: torch.Tensor, use: str) -> torch.Tensor:
        """Its data, which must follow from shapes and constants alone."""
        if (array := _known(self.read(tensor))) is None:
            refuse(f"{use} needs a tensor's values, so what the model does depends on its data")
        real = torch.from_numpy(np.array(array))
        return torch.view_as_complex(real) if tensor.is_complex() else real.to(tensor.dtype)

    def _constant(self, tensor: torch.Tensor) -> Traced:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        dtype = self.dtype_for(tensor.dtype)
        array = real.detach().to(CPU, getattr(torch, dtype.name)).numpy()
        value = full(array.shape, array.item(), dtype) if array.size == 1 else constant(array)
        return self.wrap(torch.empty_like(tensor, device=META), value)

    def fail_if(self, condition: Value, fault: Fault) -> None:
        """Has the call raise if any element of the condition holds."""
        holds = reshape(reduce_max(cast(condition, INT32), range(condition.rank)), ()) > 0
        if condition.size <= MOST_KNOWN and (known := _known(holds)) is not None:
            if known:
                raise fault.kind(fault.message)
        else:
            self.faults[fault] = self.faults[fault] | holds if fault in self.faults else holds

    def require_inside(self, indices: Value, low: int, high: int, what: str) -> None:
        """Has the call raise an IndexError unless `low <= indices < high`."""
        wide = cast(indices, INT64)
        message = f"{what} is out of range: it must be from {low} to {high - 1}"
        self.fail_if((wide < low) | (wide >= high), Fault(message, OutOfRange))

    def has_escapees(self) -> bool:
        """Once the trace is over, whether anything else still holds one of its tensors."""
        self._with_backward.clear()
        if self.traced:
            gc.collect()
        return bool(self.traced)


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not tensor.is_quantized
    )


def _is_constant(value: Value) -> bool:
    return all(node.op.kind is not Kind.PARAMETER for node in Graph((), (value,)).nodes)


def _known(value: Value) -> Any:
    return evaluate(Graph((), (value,)), [])[0] if _is_constant(value) else None
