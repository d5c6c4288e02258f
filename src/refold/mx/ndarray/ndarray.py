"""Arrays. Their operators run at once and, inside `autograd.record()`, go on the tape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from itertools import starmap, zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from refold.errors import Error
from refold.ir.dtypes import INT64, Array, DType
from refold.ir.types import Shape, TensorType, type_of
from refold.mx.calls.operands import BINARY, Operand
from refold.mx.compat.dtypes import as_dtype, as_shape
from refold.mx.compat.exceptions import (
    FailedCheck,
    InvalidIndex,
    InvalidType,
    InvalidValue,
    raising,
)
from refold.mx.compat.messages import require_known
from refold.mx.compat.refusals import refuse
from refold.mx.context import Context, device_of, usable
from refold.mx.imperative.backward import Head, fill_gradients
from refold.mx.imperative.links import linked
from refold.mx.imperative.modes import modes
from refold.mx.imperative.operators import routine_for
from refold.mx.imperative.sparse_rows import RowSparse, looked_up, note_lookups
from refold.mx.imperative.tape import Leaf, Source, Tracked, as_tracked, preserve_saved
from refold.mx.imperative.tracing import Placeholder, placeholder
from refold.mx.ops.attributes import spell
from refold.mx.ops.registry import OPERATORS
from refold.mx.ops.shaping import reshaped
from refold.mx.util import is_np_array, is_np_shape
from refold.runtime.devices import wait_for_gpus
from refold.runtime.tensors import Memory, Storage, Tensor, may_share_memory

if TYPE_CHECKING:
    import torch

# Private in MXNet, but its tests and libraries import it.
_STORAGE_TYPE_STR_TO_ID = {"undefined": -1, "default": 0, "row_sparse": 1, "csr": 2}

# The operators whose result is row-sparse in MXNet if all their inputs are.
_ROW_PRESERVING_NAMES = """
    _MulScalar _DivScalar abs add_n broadcast_add broadcast_mul broadcast_sub clip elemwise_add
    elemwise_mul elemwise_sub negative sign sqrt square
"""
_ROW_PRESERVING = {OPERATORS[name] for name in _ROW_PRESERVING_NAMES.split()}

_ARITHMETIC = {"add", "subtract", "multiply", "divide", "true_divide"}
_LARGE_FLOAT32 = 1e38

_IN_PLACE = (
    "an array on the tape cannot take part in a write in place (+=, x[i] = ..., out=) inside "
    "autograd.record(); compute a new array instead, or write inside autograd.pause()"
)


def _in_place(function: str) -> Callable[[NDArray, Any], NDArray]:
    def method(self: NDArray, other: Any) -> NDArray:
        self._binary(function, self, other, out=self)
        return self

    return method


def _view_if_asked(name: str) -> Callable[..., Any]:
    """Returns the method for an operator that changes only the shape."""

    def method(self: NDArray, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
        if not inplace:
            return self._call(name, self, *args, **kwargs)
        with raising(FailedCheck):
            shape = self._call(name, self, *args, **kwargs).shape
        return self._reshaped(shape)

    return method


class NDArray(Operand):
    """An array of fixed shape and type. Make one with `mx.nd.array` or `mx.nd.zeros`."""

    __slots__ = ("__weakref__", "_array", "_context", "_source", "_storage")
    _broadcasts = True
    writable = True

    def __init__(
        self,
        array: Memory,
        context: Context,
        storage: Storage | None = None,
        source: Source | None = None,
    ) -> None:
        self._array = array
        self._context = context
        self._storage = storage or Storage()
        self._source = source

    @classmethod
    def _zeros(cls, type: TensorType, context: Context) -> NDArray:
        return cls(device_of(context).zeros(type), context)

    @classmethod
    def _holding(cls, values: Memory, context: Context, dtype: Any = None) -> NDArray:
        """Returns a new array with a copy of `values`."""
        dtype = values.dtype if dtype is None else as_dtype(dtype)
        if isinstance(values, Placeholder):
            return cls(placeholder(TensorType(values.shape, DType.of(dtype))), usable(context))
        array = cls._zeros(TensorType(values.shape, dtype), usable(context))
        array._write(..., values)
        return array

    @property
    def _tensor(self) -> Tensor:
        return Tensor(self._array, self._storage)

    @property
    def _tracked(self) -> Tracked:
        return as_tracked((self._array, self._context, self._storage, self._source))

    @property
    def _is_recorded(self) -> bool:
        """Whether an operator on this array would now go on the tape."""
        return self._source is not None and modes.recording and self._source.is_live

    @property
    def _is_row_sparse(self) -> bool:
        """Whether the array covers all rows of a gradient that MXNet would store as
        `row_sparse`."""
        storage = self._storage
        return isinstance(storage, RowSparse) and self.shape[:1] == (storage.row_count,)

    def _make_row_sparse(self) -> NDArray:
        """Marks a new array, which nothing else shares yet, and returns it."""
        if self.ndim and not self._is_row_sparse:
            self._storage = RowSparse(len(self))
        return self

    def _with_rows_of(self, *sources: NDArray) -> NDArray:
        """Returns this new array, which is row-sparse if all those that it was made of are."""
        if all(x._is_row_sparse for x in sources):
            self._make_row_sparse()
            note_lookups(self._storage, *[looked_up(x._storage) for x in sources])
        return self

    def _noting(self, name: str, *inputs: NDArray, **attrs: str) -> NDArray:
        """Returns this array, recorded as the result of the operator `name`, although it was
        computed more cheaply."""
        if inputs[0]._is_recorded:
            routine = routine_for(OPERATORS[name], name, attrs, [x._array for x in inputs])
            result = self._tracked._replace(context=inputs[0]._context, source=None)
            self._source = routine.recorded([x._tracked for x in inputs], [result])[0].source
        return self

    @property
    def _version(self) -> int | None:
        return None if self._storage.exposed else self._storage.version

    @property
    def _type(self) -> TensorType:
        return type_of(self._array)

    @property
    def _values(self) -> Array:
        """The values for reading on the host: the array's own memory, or a copy of a GPU's."""
        return np.asarray(self._array)

    def _suits(self, context: Context) -> bool:
        """Returns whether a step in `context` can work on the array in place."""
        return self._tracked.suits(context)

    def _view(self, array: Memory) -> NDArray:
        return type(self)(array, self._context, self._storage)

    def _as_torch(self) -> torch.Tensor:
        """Returns a PyTorch tensor on the array's memory. A caller that writes to it must raise the
        version of `_storage`."""
        if not isinstance(self._array, np.ndarray):
            return self._array.tensor
        import torch

        return torch.from_numpy(self._array)

    @np.errstate(all="ignore")
    def _write(self, key: Any, values: Any) -> None:
        preserve_saved(self._storage)
        try:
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
        given, attrs = NDArray._sort_arguments(op, args, kwargs)
        routine = routine_for(op, label, attrs, [None if x is None else x._array for x in given])
        inputs = [array for array in given if array is not None]
        context = inputs[0]._context if inputs else usable(kwargs.get("ctx"))
        results = routine([array._tracked for array in inputs], context)
        if op in _ROW_PRESERVING and inputs[0]._is_row_sparse:
            results = [NDArray(*results[0])._with_rows_of(*inputs)._tracked]
        # A classic function on `mx.np` arrays gives such arrays.
        return hand_over(
            results, out, inputs, type(inputs[0]) if inputs and cls is NDArray else cls
        )

    @classmethod
    def _binary(cls, function: str, lhs: Any, rhs: Any, **kwargs: Any) -> Any:
        if isinstance(lhs, NDArray) and isinstance(rhs, NDArray):
            return cls._call(BINARY[function].broadcast, lhs, rhs, **kwargs)
        x, number = (lhs, rhs) if isinstance(lhs, NDArray) else (rhs, lhs)
        if isinstance(x, NDArray) and (held := x._held_for(function, number)) is not None:
            return cls._binary(function, *((x, held) if x is lhs else (held, x)), **kwargs)
        return super()._binary(function, lhs, rhs, **kwargs)

    def _held_for(self, function: str, number: Any) -> NDArray | None:
        """Returns a number as an array, if a function of it and this array gives the same that way.

        As an attribute, each new number would need a new routine, and rates keep changing.
        """
        if modes.recording or function not in _ARITHMETIC or not isinstance(number, float | int):
            return None
        values = self._array
        is_plain = isinstance(values, np.ndarray) and not isinstance(self._storage, RowSparse)
        if not (is_plain and values.dtype.char in "fd" and abs(number) < _LARGE_FLOAT32):
            return None
        return type(self)(np.array(float(number), values.dtype, ndmin=values.ndim), self._context)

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
        """Returns a copy as a NumPy array."""
        return np.array(self._array, order="C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """Returns the values for NumPy. Unless they are a copy they are read-only, since a write
        would go unseen."""
        if self._context._gpu is not None:
            return np.array(self._array, dtype, copy=copy)
        view = self._values.view()
        view.flags.writeable = False
        return np.array(view, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        """Shares the array's memory. Few libraries honour a read-only export, so none is
        trusted."""
        capsule = self._array.__dlpack__(**options)
        preserve_saved(self._storage)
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
        """Waits for the array's GPU. Work on the CPU has always finished when its call returns."""
        if self._context._gpu is not None:
            wait_for_gpus()

    def astype(self, dtype: Any, copy: bool = True) -> NDArray:
        if not copy and as_dtype(dtype) == self._array.dtype:
            return self
        converted = self._holding(self._array, self._context, as_dtype(dtype))._with_rows_of(self)
        return converted._noting("Cast", self, dtype=converted._array.dtype.name)

    def copy(self) -> NDArray:
        return self.copyto(self._context)

    def copyto(self, other: NDArray | Context) -> NDArray:
        """Copies into an array of the same shape, or to a new array in a context."""
        if not isinstance(other, NDArray):
            copy = self._holding(self._array, usable(other))._with_rows_of(self)
            return copy._noting("_copy", self)
        hand_over([(self.copy() if self._is_recorded else self.detach())._tracked], other)
        return other

    def as_in_context(self, context: Context) -> NDArray:
        return self if context == self._context else self.copyto(context)

    as_in_ctx = to_device = as_in_context

    def as_nd_ndarray(self) -> NDArray:
        return self

    def as_np_ndarray(self) -> NDArray:
        """Returns an `mx.np` array with the same memory and the same place on the tape."""
        return numpy_class()(*self._tracked)

    def tostype(self, stype: str) -> NDArray:
        require_dense(stype)
        return self.copy()

    def detach(self) -> NDArray:
        if isinstance(self._array, Placeholder):
            stopped: NDArray = self._call("BlockGrad", self)
            return stopped
        return self._view(self._array)

    def attach_grad(self, grad_req: str = "write", stype: str | None = None) -> None:
        """Makes the array a leaf of the tape, whose `grad` a backward pass fills."""
        require_dense(stype)
        self._mark(self._zeros(self._type, self._context), grad_req)

    def _mark(self, gradient: NDArray, request: str) -> None:
        require_known([request], ("write", "add", "null"), "grad_req")
        if gradient._type != self._type:
            raise InvalidValue(f"the gradient of {self._type} cannot be {gradient._type}")
        self._source = Leaf(gradient.detach()._tracked, request)

    @property
    def grad(self) -> NDArray | None:
        return type(self)(*self._source.gradient) if isinstance(self._source, Leaf) else None

    @property
    def _fresh_grad(self) -> bool:
        return isinstance(self._source, Leaf) and self._source.is_fresh

    @_fresh_grad.setter
    def _fresh_grad(self, is_fresh: bool) -> None:
        if isinstance(self._source, Leaf):
            self._source.is_fresh = bool(is_fresh)

    def backward(
        self, out_grad: NDArray | None = None, retain_graph: bool = False, train_mode: bool = True
    ) -> None:
        """Fills the gradient of each leaf that the array depends on. `out_grad` defaults to
        ones."""
        fill_gradients([self._head(out_grad)], retain_graph, train_mode)

    def _head(self, gradient: NDArray | None) -> Head:
        if gradient is None:
            return Head(self._tracked, None)
        if not isinstance(gradient, NDArray):
            raise InvalidType(f"a head gradient is an NDArray, not {type(gradient).__name__}")
        if gradient.size != self.size:
            require_like(self, gradient.shape, "the head gradient")
        shaped = gradient if gradient.shape == self.shape else gradient._reshaped(self.shape)
        return Head(self._tracked, shaped.astype(self.dtype, copy=False)._tracked)

    def broadcast_to(self, shape: Any) -> Any:
        """Broadcasts to `shape`. Unlike the operator, it adds axes in front where `shape` has
        more."""
        missing = len(as_shape(shape)) - self.ndim
        with raising(InvalidValue):
            return self._call("broadcast_to", self._reshaped((1,) * missing + self.shape), shape)

    expand_dims, flatten = _view_if_asked("expand_dims"), _view_if_asked("flatten")
    squeeze = _view_if_asked("squeeze")

    def reshape(self, *shape: Any, **options: Any) -> NDArray:
        """Returns a reshaped view, or a copy if the layout allows no view. It takes the codes of
        `Reshape`, and `reverse`."""
        reverse, sizes = options.pop("reverse", False), options.pop("shape", shape)
        if options:
            raise InvalidType(f"reshape takes shape and reverse, not {', '.join(options)}")
        codes = as_shape(shape[0] if len(shape) == 1 else sizes)
        if isinstance(self._array, Placeholder):  # the codes suit other shapes too
            traced: NDArray = self._call("Reshape", self, shape=codes, reverse=reverse)
            return traced
        with raising(InvalidValue if codes else FailedCheck):
            return self._reshaped(reshaped(self.shape, codes, reverse))

    def _reshaped(self, shape: Shape) -> NDArray:
        found = self._part(self._array.reshape(shape))
        if isinstance(self._array, Placeholder):
            return found._noting("_np_reshape", self, newshape=spell(shape))
        return found._noting("reshape_like", self, found)

    def _part(self, found: Memory) -> NDArray:
        """Wraps what NumPy made of this array. As in MXNet, a view with gaps is copied."""
        if found.flags.c_contiguous and may_share_memory(found, self._array):
            return self._view(found)
        return self._holding(found, self._context)

    def __getitem__(self, key: Any) -> NDArray:
        """Integers and slices give a view if its elements are adjacent and in order. Any other
        result is a copy. A single element has shape (1,), or () under `np_shape`."""
        try:
            found = self._array[index := as_index(key)]
        except (IndexError, TypeError, ValueError) as error:
            raise InvalidIndex(str(error)) from None
        found = found if found.ndim or is_np_shape() else found.reshape(1)
        if not modes.recording:
            return self._part(found)
        indices = [x for x in (key if isinstance(key, tuple) else [key]) if isinstance(x, NDArray)]
        if self._is_recorded and found.size:
            return self._selected(index)._reshaped(found.shape)._depending_on(*indices)
        return self._part(found)._depending_on(self, *indices)

    def _depending_on(self, *others: NDArray) -> NDArray:
        """Returns this array, recorded as depending on arrays that get no gradient from it."""
        if any(x._is_recorded for x in others):
            self._source = linked([self._tracked], [x._tracked for x in others])[0].source
        return self

    def _selected(self, index: tuple[Any, ...]) -> NDArray:
        """Selects the elements of `self[index]` in order, by an operator that has a gradient."""
        if cuts := _as_slices(index, self.shape):
            begin, end, step = zip(*((x.start, x.stop, x.step) for x in cuts), strict=True)
            part = self._part(self._array[tuple(cuts)])
            return part._noting("slice", self, begin=spell(begin), end=spell(end), step=spell(step))
        places = np.arange(self.size, dtype=INT64).reshape(self.shape)[index].reshape(-1)
        flat = self._reshaped((self.size,))
        taken: NDArray = self._call("take", flat, self._holding(places, self._context))
        return taken

    def __setitem__(self, key: Any, value: Any) -> None:
        selects_all = key is ... or (isinstance(key, slice) and key == slice(None))
        if isinstance(value, NDArray) and value._is_recorded:
            if not selects_all:
                raise Error(_IN_PLACE)
            (value if value.shape == self.shape else value.broadcast_to(self.shape)).copyto(self)
            return
        if self._is_recorded:
            raise Error(_IN_PLACE)
        key = ... if selects_all else key
        self._write(as_index(key), value._array if isinstance(value, NDArray) else value)

    def slice_assign(self, rhs: NDArray | float, begin: Any, end: Any, step: Any) -> NDArray:
        """Writes to what the operator `slice` would read, and returns this array."""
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
        return type(self)._holding, (self._values, self._context)

    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __imod__ = _in_place("modulo")


@cache
def numpy_class() -> type[NDArray]:
    """Returns `mx.np.ndarray`, a subclass whose module imports this one."""
    kind: type[NDArray] = import_module("refold.mx.numpy").ndarray
    return kind


def current_class() -> type[NDArray]:
    """Returns the class for arrays that are made from no other, as `set_np` has chosen it."""
    return numpy_class() if is_np_array() else NDArray


def as_index(key: Any) -> tuple[Any, ...]:
    """Returns numPy's form of an index. It has an ellipsis, so that even one element comes as an
    array."""
    parts = [_positions(part) for part in (key if isinstance(key, tuple) else (key,))]
    return tuple(parts) if any(part is ... for part in parts) else (*parts, ...)


def _as_slices(index: tuple[Any, ...], shape: Shape) -> list[slice] | None:
    """Returns a slice for each axis, if the index has only integers and slices."""
    parts = [part for part in index if part is not None]
    if not all(part is ... or type(part) in (int, slice) for part in parts):
        return None
    at = parts.index(...)
    parts[at : at + 1] = [slice(None)] * (len(shape) - len(parts) + 1)
    cuts = [part if isinstance(part, slice) else slice(part, part + 1 or None) for part in parts]
    spans = [range(size)[cut] for size, cut in zip(shape, cuts, strict=True)]
    return [slice(x.start, None if x.stop < 0 else x.stop, x.step) for x in spans]


def _positions(part: Any) -> Any:
    if not isinstance(part, NDArray | np.ndarray):
        return int(part) if isinstance(part, np.integer) else part
    positions = np.asarray(part)
    return positions.astype(np.int64) if positions.dtype.kind == "f" else positions


def require_dense(stype: str | None) -> None:
    if stype not in (None, "default"):
        refuse(f"stype={stype!r}", "sparse storage")


def hand_over(
    results: Sequence[Tracked],
    out: Any,
    inputs: Sequence[NDArray] = (),
    kind: type[NDArray] = NDArray,
) -> Any:
    """Like `deliver`, for a call's own results, which need no copy and may be on the tape."""
    if out is None:
        return kind(*results[0]) if len(results) == 1 else [kind(*y) for y in results]
    targets = out if isinstance(out, list | tuple) else [out]
    if modes.recording:
        read = {x._storage for x in inputs} if results[0].source else set()
        if any(isinstance(t, NDArray) and (t._is_recorded or t._storage in read) for t in targets):
            raise Error(_IN_PLACE)
    deliver([result.memory for result in results], results[0].context, out)
    for target, result in zip(targets, results, strict=True):
        if target._is_row_sparse:
            note_lookups(target._storage, looked_up(result.storage))
        if result.source:
            target._source = NDArray(*result).astype(target.dtype, copy=False)._source
    return out


def deliver(results: Sequence[Memory], context: Context, out: Any) -> Any:
    """Copies results to new arrays, or into `out`. Several come as a list, and one alone."""
    if out is None:
        arrays = [NDArray._holding(result, context) for result in results]
        return arrays[0] if len(arrays) == 1 else arrays
    targets = out if isinstance(out, list | tuple) else [out]
    if len(targets) != len(results) or not all(isinstance(t, NDArray) for t in targets):
        noun = "NDArray" if len(results) == 1 else "NDArrays"
        raise Error(f"out must be {len(results)} {noun}")
    for target, result in zip(targets, results, strict=True):
        if target.shape != result.shape:
            raise Error(f"cannot write shape {result.shape} to an NDArray of shape {target.shape}")
    for target, result in zip(targets, results, strict=True):
        target._write(..., result)
    return out


def require_like(array: NDArray | TensorType, shape: tuple[int, ...], what: str) -> None:
    if shape != array.shape:
        raise InvalidValue(f"{what} must have shape {array.shape}, not {shape}")
