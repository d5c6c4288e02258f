"""`mx.np.ndarray`: an NDArray that follows NumPy's conventions, and how operators are called on it.

It adds no state, so either class can stand for the other's memory and place on the tape. The
methods that are also functions of `mx.np` are added by `methods.py`.
"""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import numpy as onp

from refold.ir.dtypes import FLOAT32, FLOAT64, DType
from refold.ir.types import Shape
from refold.mx.calls.operands import Operand
from refold.mx.compat.dtypes import as_dtype, as_shape
from refold.mx.compat.exceptions import InvalidType, InvalidValue
from refold.mx.context import Context, usable
from refold.mx.imperative.tracing import Placeholder
from refold.mx.ndarray import creation
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.numpy.indexing import select
from refold.mx.ops.numpy import promoted
from refold.mx.util import is_np_default_dtype

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The commonest come first, since an abstract class is slow to test.
NUMBER: Any = (float, int, numbers.Real, onp.bool_)


class Binary(NamedTuple):
    """The operators behind a function of two operands."""

    arrays: str
    number_right: str
    number_left: str
    promotes: bool = True


def _binary(name: str, mirrored: str | None = None) -> Binary:
    return Binary(f"_npi_{name}", f"_npi_{name}_scalar", f"_npi_{mirrored or name}_scalar")


_COMMUTATIVE = """
    add multiply equal not_equal hypot fmax fmin logaddexp bitwise_and bitwise_or bitwise_xor
    logical_and logical_or logical_xor
"""
_REFLECTED = "subtract true_divide floor_divide mod fmod power arctan2 copysign ldexp"
BINARY = {name: _binary(name) for name in _COMMUTATIVE.split()}
BINARY |= {name: _binary(name, f"r{name}") for name in _REFLECTED.split()}
BINARY |= {
    "less": _binary("less", "greater"),
    "less_equal": _binary("less_equal", "greater_equal"),
    "greater": _binary("greater", "less"),
    "greater_equal": _binary("greater_equal", "less_equal"),
    "left_shift": _binary("bitwise_left_shift", "rbitwise_left_shift"),
    "right_shift": _binary("bitwise_right_shift", "rbitwise_right_shift"),
    "maximum": Binary("broadcast_maximum", "_maximum_scalar", "_maximum_scalar", False),
    "minimum": Binary("broadcast_minimum", "_minimum_scalar", "_minimum_scalar", False),
}


def apply(name: str, /, *inputs: Any, **attrs: Any) -> Any:
    """Calls an operator on arrays or, for `F.np` in a `hybrid_forward`, on symbols."""
    if inputs and not isinstance(inputs[0], NDArray) and isinstance(inputs[0], Operand):
        return inputs[0]._call(name, *inputs, **{k: v for k, v in attrs.items() if v is not None})
    return ndarray._call(name, *inputs, **attrs)


def binary(function: str, a: Any, b: Any, out: Any = None) -> Any:
    """Applies a function of two operands. Two numbers give a number."""
    forms = BINARY[function]
    if type(a) is type(b) is ndarray and forms.promotes:
        return ndarray._call(forms.arrays, a, b, out=out)
    if type(b) is not ndarray and isinstance(b, NUMBER):
        if type(a) is not ndarray and isinstance(a, NUMBER):
            return getattr(onp, function)(a, b)
        name, x, number = forms.number_right, operand(a), b
    elif type(a) is not ndarray and isinstance(a, NUMBER):
        name, x, number = forms.number_left, operand(b), a
    else:
        a, b = operand(a, b), operand(b, a)
        if not forms.promotes:
            a, b = alike(a, b)
        return apply(forms.arrays, a, b, out=out)
    if isinstance(x, NDArray) and (held := x._held_for(function, number)) is not None:
        return apply(forms.arrays, *((held, x) if number is a else (x, held)), out=out)
    is_int = isinstance(number, int | onp.integer | onp.bool_)
    return apply(name, x, scalar=int(number) if is_int else float(number), is_int=is_int, out=out)


def operand(given: Any, beside: Any = None) -> Any:
    """Returns an argument as an array, on the device of the array `beside` it. Unlike `np.array`,
    it keeps the type of a NumPy array."""
    if type(given) is ndarray:
        return given
    if isinstance(given, Operand):
        return given.as_np_ndarray() if isinstance(given, NDArray) else given
    device = beside.context if isinstance(beside, NDArray) else None
    if given is None or isinstance(given, str):
        raise InvalidType(f"mx.np takes arrays and numbers, not {given!r}")
    return copied(given, getattr(given, "dtype", default_float()), device)


def copied(values: Any, dtype: Any, device: Context | None) -> ndarray:
    """Returns a new array with the values of anything that NumPy can read."""
    return cast(ndarray, creation.array(values, usable(device), dtype).as_np_ndarray())


def alike(*given: Any) -> list[Any]:
    """Returns the arguments as arrays of their common type."""
    arrays = list(given)
    if set(map(type, given)) != {ndarray}:
        first = next((x for x in given if isinstance(x, NDArray)), None)
        arrays = [operand(x, first) for x in given]
    if len(dtypes := {x._array.dtype for x in arrays if isinstance(x, NDArray)}) < 2:
        return arrays
    common = promoted(*map(DType.of, dtypes))
    return [x.astype(common, copy=False) for x in arrays]


def default_float() -> DType:
    return FLOAT64 if is_np_default_dtype() else FLOAT32


def dtype_or_default(dtype: Any) -> DType:
    return default_float() if dtype is None else as_dtype(dtype)


def dtype_or_none(dtype: Any) -> DType | None:
    return None if dtype is None else as_dtype(dtype)


def plain(given: Any) -> Any:
    """Returns a setting as Python's numbers, if it was given as an array."""
    return given.tolist() if isinstance(given, ndarray | onp.ndarray | onp.generic) else given


def sizes(given: Any) -> Shape:
    return as_shape(plain(given))


def placed(function: _Function) -> _Function:
    """Makes a function take `ctx`, which is MXNet 1's name for `device`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "ctx" in kwargs:
            kwargs["device"] = kwargs.pop("ctx")
        return function(*args, **kwargs)

    return cast(_Function, call)


def _signs(function: str) -> tuple[Callable[[Any, Any], Any], ...]:
    """Returns the methods for `a + b`, `b + a` and `a += b`."""

    def in_place(self: ndarray, other: Any) -> Any:
        if self._array.dtype.kind != "f":
            result = binary(function, self.detach(), other)
            if not onp.can_cast(result.dtype, self.dtype, "same_kind"):
                raise InvalidType(f"cannot write {result.dtype} in place to {self.dtype}")
        return binary(function, self, other, out=self)

    return lambda a, b: binary(function, a, b), lambda a, b: binary(function, b, a), in_place


def _comparison(function: str) -> Callable[[Any, Any], Any]:
    def method(self: ndarray, other: Any) -> Any:
        is_comparable = isinstance(other, (*NUMBER, NDArray, onp.ndarray, list, tuple))
        return binary(function, self, other) if is_comparable else NotImplemented

    return method


class ndarray(NDArray):
    """An array of fixed shape and type. Make one with `mx.np.array` or `mx.np.zeros`."""

    __slots__ = ()

    @property
    def dtype(self) -> onp.dtype[Any]:
        return onp.dtype(self._array.dtype)

    @property
    def T(self) -> Any:
        return apply("_npi_transpose", self)

    @property
    def mT(self) -> Any:
        return apply("SwapAxis", self, dim1=-2, dim2=-1)

    def as_np_ndarray(self) -> ndarray:
        return self

    def as_nd_ndarray(self) -> NDArray:
        return NDArray(*self._tracked)

    def astype(  # type: ignore[override]
        self,
        dtype: Any,
        order: str = "K",
        casting: str = "unsafe",
        subok: Any = True,
        copy: Any = True,
    ) -> Any:
        if casting != "unsafe" and not onp.can_cast(self.dtype, dtype, cast(Any, casting)):
            raise InvalidType(f"cannot cast {self.dtype} to {dtype} by the rule {casting!r}")
        return super().astype(dtype, copy)

    def copy(self, order: str = "C") -> Any:
        return super().copy()

    def reshape(self, *shape: Any, **options: Any) -> Any:
        """Returns a reshaped copy. As in MXNet, it takes the codes of `npx.reshape`."""
        if not shape:
            raise InvalidType("reshape needs a shape")
        newshape = sizes(shape[0] if len(shape) == 1 else shape)
        return apply("_npx_reshape", self, newshape=newshape, **options)

    def _reshaped(self, shape: Shape) -> Any:
        return self._part(self._array.reshape(shape))._noting(
            "_np_reshape", self, newshape=str(shape)
        )

    def reshape_view(self, *shape: Any, **options: Any) -> Any:
        return NDArray.reshape(self, *shape, **options)

    def drop_grad(self) -> None:
        self._source = None

    def item(self, *index: Any) -> Any:
        if not index and self.size != 1:
            raise InvalidValue(f"an array of shape {self.shape} is not a single number")
        return self._values.item(*index)

    def tolist(self) -> Any:
        return self._values.tolist()

    def __getitem__(self, key: Any) -> Any:
        return select(self, key)

    def __len__(self) -> int:
        if not self.ndim:
            raise InvalidType("an array of no dimensions has no length")
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(apply("_npi_any", self == value))

    def __bool__(self) -> bool:
        if self.size > 1:
            raise InvalidValue(f"the truth of an array of shape {self.shape} is ambiguous")
        return self.size == 1 and bool(self.item())

    def _number(self) -> Any:
        if self.size != 1:
            raise InvalidType(f"an array of shape {self.shape} is not a single number")
        return self.item()

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise InvalidType(f"only an integer of no dimensions is an index, not {self._type}")
        return operator.index(self.item())

    def __repr__(self) -> str:
        if isinstance(self._array, Placeholder):
            return str(self)
        values, opening = self._values, "array("
        notes = [onp.array2string(values, separator=", ", prefix=opening)]
        if not values.size and values.shape != (0,):
            notes.append(f"shape={self.shape}")
        if self.dtype not in (default_float(), bool):
            notes.append(f"dtype={self.dtype}")
        if self._context.device_type != "cpu":
            notes.append(f"device={self._context}")
        return f"{opening}{', '.join(notes)})"

    def __str__(self) -> str:
        if isinstance(self._array, Placeholder):
            return f"<traced array of shape {self.shape} and type {self.dtype}>"
        place = f" @{self._context}" if self._context._gpu is not None and self.ndim else ""
        return f"{self._values}{place}"

    def __format__(self, specification: str) -> str:
        if self.ndim and specification:
            raise InvalidType(f"an array of shape {self.shape} takes no format {specification!r}")
        return str(self) if self.ndim else format(self.item(), specification)

    __add__, __radd__, __iadd__ = _signs("add")
    __sub__, __rsub__, __isub__ = _signs("subtract")
    __mul__, __rmul__, __imul__ = _signs("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _signs("true_divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _signs("floor_divide")
    __mod__, __rmod__, __imod__ = _signs("mod")
    __pow__, __rpow__, __ipow__ = _signs("power")
    __and__, __rand__, __iand__ = _signs("bitwise_and")
    __or__, __ror__, __ior__ = _signs("bitwise_or")
    __xor__, __rxor__, __ixor__ = _signs("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _signs("left_shift")
    __rshift__, __rrshift__, __irshift__ = _signs("right_shift")
    __eq__, __ne__ = _comparison("equal"), _comparison("not_equal")
    __lt__, __le__ = _comparison("less"), _comparison("less_equal")
    __gt__, __ge__ = _comparison("greater"), _comparison("greater_equal")
    __hash__ = object.__hash__
