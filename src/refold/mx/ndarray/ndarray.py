"""Arrays. Their operators run at once, on the NumPy reference, wherever the arrays are."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import starmap, zip_longest
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import UINT32, Array
from refold.ir.types import Shape, TensorType, type_of
from refold.mx.context import Context, device_of, usable
from refold.mx.dtypes import as_dtype, as_shape
from refold.mx.exceptions import FailedCheck, InvalidIndex, InvalidType, InvalidValue, raising
from refold.mx.inference import checked_graph
from refold.mx.nodes import SymbolNode
from refold.mx.operands import Operand
from refold.mx.ops.registry import OPERATORS
from refold.mx.ops.shaping import reshaped
from refold.mx.random import next_key
from refold.mx.refusals import refuse
from refold.mx.util import is_np_shape
from refold.runtime.devices import wait_for_gpus
from refold.runtime.reference import evaluate
from refold.runtime.tensors import Memory, Storage, Tensor, may_share_memory

if TYPE_CHECKING:
    import torch


def _in_place(function: str) -> Callable[[NDArray, Any], NDArray]:
    def method(self: NDArray, other: Any) -> NDArray:
        self._binary(function, self, other, out=self)
        return self

    return method


def _view_if_asked(name: str) -> Callable[..., Any]:
    """The method for an operator that changes only the shape."""

    def method(self: NDArray, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
        if not inplace:
            return self._call(name, self, *args, **kwargs)
        with raising(FailedCheck):
            shape = self._call(name, self, *args, **kwargs).shape
        return self._part(self._array.reshape(shape))

    return method


class NDArray(Operand):
    """An array of fixed shape and type. Make one with `mx.nd.array` or `mx.nd.zeros`."""

    __slots__ = ("__weakref__", "_array", "_context", "_storage")
    _broadcasts = True
    writable = True

    def __init__(self, array: Memory, context: Context, storage: Storage | None = None) -> None:
        self._array = array
        self._context = context
        self._storage = storage or Storage()

    @classmethod
    def _zeros(cls, type: TensorType, context: Context) -> NDArray:
        return cls(device_of(context).zeros(type), context)

    @classmethod
    def _holding(cls, values: Memory, context: Context, dtype: Any = None) -> NDArray:
        """A new array with a copy of `values`."""
        dtype = values.dtype if dtype is None else as_dtype(dtype)
        array = cls._zeros(TensorType(values.shape, dtype), usable(context))
        array._write(..., values)
        return array

    @property
    def _tensor(self) -> Tensor:
        return Tensor(self._array, self._storage)

    @property
    def _version(self) -> int | None:
        return None if self._storage.exposed else self._storage.version

    @property
    def _type(self) -> TensorType:
        return type_of(self._array)

    @property
    def _values(self) -> Array:
        """For reading on the host: its own memory, or a copy of a GPU's."""
        return np.asarray(self._array)

    def _suits(self, context: Context) -> bool:
        """Whether a step in that context can work on it where it lies."""
        return self._context._gpu == context._gpu and bool(self._array.flags.c_contiguous)

    def _view(self, array: Memory) -> NDArray:
        return NDArray(array, self._context, self._storage)

    def _as_torch(self) -> torch.Tensor:
        """Its memory, on whichever device. Whoever writes to it counts that in `_storage`."""
        if not isinstance(self._array, np.ndarray):
            return self._array.tensor
        import torch

        return torch.from_numpy(self._array)

    def _write(self, key: Any, values: Any) -> None:
        try:
            with np.errstate(all="ignore"):
                self._array[key] = values
        except IndexError as error:
            raise InvalidIndex(str(error)) from None
        except (ValueError, TypeError, OverflowError) as error:
            kind = InvalidType if isinstance(values, str) else InvalidValue
            raise kind(f"cannot assign to an NDArray of shape {self.shape}: {error}") from None
        finally:
            self._storage.version += 1

    @classmethod
    def _call(cls, name: str, /, *args: Any, **kwargs: Any) -> Any:
        op, out = OPERATORS[name], kwargs.pop("out", None)
        label = kwargs.pop("name", None) or name
        given, attrs = cls._sort_arguments(op, args, kwargs)
        node = SymbolNode(op, label, attrs)
        inputs = [array for array in given if array is not None]
        names = op.input_names(node.settings)
        expected = max(len(given), 1) if op.variadic else len(names)
        if len(inputs) != expected or any(array is None for array in given[:expected]):
            raise node.failure(f"needs the inputs {', '.join(names) or 'to combine'}")
        try:
            graph = checked_graph(node, [array._type for array in inputs])
        except Error as error:
            raise node.failure(error) from None
        keys = [np.array(next_key(), UINT32) for _ in graph.parameters[len(inputs) :]]
        values = [array._values for array in inputs]
        if op.check_values:
            op.check_values(node.settings, values)
        results = evaluate(graph, values + keys)
        return deliver(results, inputs[0]._context if inputs else usable(kwargs.get("ctx")), out)

    @property
    def shape(self) -> Shape:
        return self._array.shape

    @property
    def size(self) -> int:
        return self._array.size

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def dtype(self) -> Any:
        """A NumPy scalar type, such as `numpy.float32`."""
        return self._array.dtype.type

    @property
    def context(self) -> Context:
        return self._context

    ctx = device = context

    @property
    def stype(self) -> str:
        return "default"

    @property
    def T(self) -> Any:
        return self if self.ndim < 2 else self._call("transpose", self)

    def asnumpy(self) -> Array:
        """A copy."""
        return np.array(self._array, order="C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Read-only unless it is a copy, since a write through it would go unseen."""
        if self._context._gpu is not None:
            return np.array(self._array, dtype, copy=copy)
        view = self._values.view()
        view.flags.writeable = False
        return np.array(view, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        """Shares its memory. Few libraries honour a read-only export, so none is trusted."""
        capsule = self._array.__dlpack__(**options)
        self._storage.exposed = True
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    to_dlpack_for_read = to_dlpack_for_write = __dlpack__

    def asscalar(self) -> Any:
        if self.size != 1:
            raise InvalidValue(f"an NDArray of shape {self.shape} is not a single number")
        return self._values.flat[0]

    def wait_to_read(self) -> None:
        """Only a GPU can still be at work when a call returns."""
        if self._context._gpu is not None:
            wait_for_gpus()

    def astype(self, dtype: Any, copy: bool = True) -> NDArray:
        if not copy and as_dtype(dtype) == self._array.dtype:
            return self
        return self._holding(self._array, self._context, as_dtype(dtype))

    def copy(self) -> NDArray:
        return self._holding(self._array, self._context)

    def copyto(self, other: NDArray | Context) -> NDArray:
        """Copies into an array of the same shape, or to a new array in a context."""
        if not isinstance(other, NDArray):
            return self._holding(self._array, usable(other))
        deliver([self._array], self._context, out=other)
        return other

    def as_in_context(self, context: Context) -> NDArray:
        return self if context == self._context else self.copyto(context)

    as_in_ctx = to_device = as_in_context

    def as_nd_ndarray(self) -> NDArray:
        return self

    def as_np_ndarray(self) -> NoReturn:
        refuse("as_np_ndarray", "the NumPy interface")

    def tostype(self, stype: str) -> NDArray:
        require_dense(stype)
        return self.copy()

    def detach(self) -> NDArray:
        return self._view(self._array)

    def attach_grad(self, grad_req: str = "write", stype: str | None = None) -> NoReturn:
        refuse("NDArray.attach_grad", "autograd")

    def backward(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("NDArray.backward", "autograd")

    @property
    def grad(self) -> None:
        """None, as for any array with no gradient attached."""

    def broadcast_to(self, shape: Any) -> Any:
        """Unlike the operator, it adds axes in front where `shape` has more."""
        missing = len(as_shape(shape)) - self.ndim
        with raising(InvalidValue):
            return self._call(
                "broadcast_to", self._view(self._array[(None,) * missing + (...,)]), shape
            )

    expand_dims, flatten = _view_if_asked("expand_dims"), _view_if_asked("flatten")
    squeeze = _view_if_asked("squeeze")

    def reshape(self, *shape: Any, **options: Any) -> NDArray:
        """A view where the layout allows one. Takes the codes of `Reshape`, and `reverse`."""
        reverse, sizes = options.pop("reverse", False), options.pop("shape", shape)
        if options:
            raise InvalidType(f"reshape takes shape and reverse, not {', '.join(options)}")
        codes = as_shape(shape[0] if len(shape) == 1 else sizes)
        with raising(InvalidValue if codes else FailedCheck):
            return self._part(self._array.reshape(reshaped(self.shape, codes, reverse)))

    def _part(self, found: Memory) -> NDArray:
        """Wraps what NumPy made of this array, be it a view or a copy."""
        if may_share_memory(found, self._array):
            return self._view(found)
        return self._holding(found, self._context)

    def __getitem__(self, key: Any) -> NDArray:
        """Integers and slices give a view, and arrays of indices a copy. A single element has
        shape (1,), or () under `np_shape`."""
        try:
            found = self._array[_index(key)]
        except (IndexError, TypeError, ValueError) as error:
            raise InvalidIndex(str(error)) from None
        return self._part(found if found.ndim or is_np_shape() else found.reshape(1))

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.ndim == 0 and isinstance(key, slice) and key == slice(None):
            key = ...
        self._write(_index(key), value._array if isinstance(value, NDArray) else value)

    def slice_assign(self, rhs: NDArray | float, begin: Any, end: Any, step: Any) -> NDArray:
        """Writes to what the operator `slice` would read, and returns itself."""
        self[tuple(starmap(slice, zip_longest(begin, end, step)))] = rhs
        return self

    def slice_assign_scalar(self, value: float, begin: Any, end: Any, step: Any) -> NDArray:
        return self.slice_assign(value, begin, end, step)

    def __len__(self) -> int:
        if self.ndim == 0:
            raise InvalidIndex("a scalar NDArray has no length")
        return len(self._array)

    def __iter__(self) -> Iterator[NDArray]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        return self.size > 0 and bool(self.asscalar())

    def __repr__(self) -> str:
        return f"\n{self._values}\n<NDArray {'x'.join(map(str, self.shape))} @{self._context}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return NDArray._holding, (self._values, self._context)

    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __imod__ = _in_place("modulo")


def _index(key: Any) -> tuple[Any, ...]:
    """NumPy's form of an index. It has an ellipsis, so that even one element comes as an array."""
    parts = [_positions(part) for part in (key if isinstance(key, tuple) else (key,))]
    return tuple(parts) if any(part is ... for part in parts) else (*parts, ...)


def _positions(part: Any) -> Any:
    if not isinstance(part, NDArray | np.ndarray):
        return part
    positions = np.asarray(part)
    return positions.astype(np.int64) if positions.dtype.kind == "f" else positions


def require_dense(stype: str | None) -> None:
    if stype not in (None, "default"):
        refuse(f"stype={stype!r}", "sparse storage")


def deliver(results: Sequence[Memory], context: Context, out: Any) -> Any:
    """Copies results to new arrays, or into `out`. Several come as a list, and one alone."""
    if out is None:
        arrays = [NDArray._holding(result, context) for result in results]
        return arrays[0] if len(arrays) == 1 else arrays
    targets = out if isinstance(out, list | tuple) else [out]
    if len(targets) != len(results) or not all(isinstance(t, NDArray) for t in targets):
        raise Error(f"out must be {len(results)} NDArray{'s' * (len(results) != 1)}")
    for target, result in zip(targets, results, strict=True):
        if target.shape != result.shape:
            raise Error(f"cannot write shape {result.shape} to an NDArray of shape {target.shape}")
    for target, result in zip(targets, results, strict=True):
        target._write(..., result)
    return out


def require_like(array: NDArray, shape: tuple[int, ...], what: str) -> None:
    if shape != array.shape:
        raise InvalidValue(f"{what} must have shape {array.shape}, not {shape}")
