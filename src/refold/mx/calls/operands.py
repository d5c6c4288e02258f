"""What Symbol and NDArray share: calling an operator by name, as a method, or by Python's signs."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat, zip_longest
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

import refold.mx.ops  # noqa: F401 (fills OPERATORS)
from refold.errors import Error
from refold.mx.compat.exceptions import FailedCheck, InvalidType, InvalidValue
from refold.mx.compat.messages import require_known
from refold.mx.compat.refusals import Counterpart
from refold.mx.graph.nodes import stored_key
from refold.mx.ops.attributes import spell
from refold.mx.ops.registry import OPERATORS, Operator

_Operand = TypeVar("_Operand", bound="Operand")


class Forms(NamedTuple):
    """The operators behind one binary function. Their spellings decide automatic names."""

    same_shape: str
    broadcast: str
    scalar_right: str
    scalar_left: str
    numbers: Callable[[Any, Any], Any]


def _arithmetic(name: str, broadcast: str, numbers: Any, commutes: bool = False) -> Forms:
    left = f"_{name}Scalar" if commutes else f"_R{name}Scalar"
    return Forms(f"_{name}", f"broadcast_{broadcast}", f"_{name}Scalar", left, numbers)


def _comparison(name: str, mirrored: str, numbers: Any) -> Forms:
    return Forms(f"_{name}", f"broadcast_{name}", f"_{name}_scalar", f"_{mirrored}_scalar", numbers)


BINARY = {
    "add": _arithmetic("Plus", "add", operator.add, commutes=True),
    "subtract": _arithmetic("Minus", "sub", operator.sub),
    "multiply": _arithmetic("Mul", "mul", operator.mul, commutes=True),
    "divide": _arithmetic("Div", "div", operator.truediv),
    "modulo": _arithmetic("Mod", "mod", operator.mod),
    "power": Forms("_Power", "broadcast_power", "_PowerScalar", "_rpower_scalar", operator.pow),
    "maximum": _arithmetic("Maximum", "maximum", max, commutes=True),
    "minimum": _arithmetic("Minimum", "minimum", min, commutes=True),
    "equal": _comparison("equal", "equal", operator.eq),
    "not_equal": _comparison("not_equal", "not_equal", operator.ne),
    "greater": _comparison("greater", "lesser", operator.gt),
    "greater_equal": _comparison("greater_equal", "lesser_equal", operator.ge),
    "lesser": _comparison("lesser", "greater", operator.lt),
    "lesser_equal": _comparison("lesser_equal", "greater_equal", operator.le),
}

# The operators that are also methods, with the operand as their first input.
_METHODS = """
    abs arccos arccosh arcsin arcsinh arctan arctanh argmax argmax_channel argmin argsort
    broadcast_axes broadcast_like broadcast_to cbrt ceil clip cos cosh degrees depth_to_space diag
    exp expand_dims expm1 fix flatten flip floor log log10 log1p log2 log_softmax max mean min
    nanprod nansum norm one_hot ones_like pad pick prod radians rcbrt reciprocal relu repeat reshape
    reshape_like rint round rsqrt shape_array sigmoid sign sin sinh size_array slice slice_axis
    slice_like softmax softmin sort space_to_depth split sqrt square squeeze sum swapaxes take tan
    tanh tile topk transpose trunc zeros_like
"""


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real | np.bool_)


def _in_order(
    op: Operator, attrs: Mapping[str, str], placed: list[Any], named: Mapping[str, Any]
) -> list[Any]:
    """Joins the inputs given by position and those given by name."""
    names: Sequence[str] = op.inputs
    if op.named_inputs:  # its settings decide which inputs it has, so a None holds no place
        placed = [value for value in placed if value is not None]
        try:
            names = op.named_inputs(op.parse({stored_key(key): attrs[key] for key in attrs}))
        except Error as error:
            raise Error(f"{op.name}: {error}") from None
    if op.variadic and not names:
        return [*placed, *named.values()]
    require_known(named, names, f"{op.name} input")
    for name, value in zip(names, placed, strict=False):
        if name in named and value is not None:
            raise Error(f"{op.name} got {name!r} twice")
    return [named.get(name, value) for name, value in zip_longest(names, placed)]


def _spelled(op: Operator, attrs: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: spell(value) for key, value in attrs.items() if value is not None or key in op.nullable
    }


def _sign(function: str, reflected: bool = False) -> Callable[[_Operand, Any], _Operand]:
    def method(self: _Operand, other: Any) -> _Operand:
        result: _Operand = self._binary(function, *((other, self) if reflected else (self, other)))
        return result

    return method


class Operand(Counterpart):
    __slots__ = ()
    __array_priority__ = 1000.0  # so that `numpy_scalar * operand` comes to us
    _broadcasts: ClassVar[bool]

    @classmethod
    def _call(cls, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Applies the operator of that name."""
        raise NotImplementedError

    @classmethod
    def _sort_arguments(
        cls, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Self | None], dict[str, str]]:
        """Returns the inputs of a call, in order and with None for those left out, and its
        attributes."""
        count = len(args) if op.variadic else len(op.inputs)
        if len(args) <= count and not op.named_inputs:  # most calls need no sorting
            is_plain = kwargs.keys() <= op.attributes.keys()
            if is_plain and all(map(isinstance, args, repeat(cls))):
                return list(args), _spelled(op, kwargs)
        if len(args) > count + len(op.attributes):
            raise Error(f"{op.name} got too many arguments")
        attrs = dict(zip(op.attributes, args[count:], strict=False))
        named = {}
        for key, value in kwargs.items():
            if key in attrs:
                raise Error(f"{op.name} got {key!r} twice")
            if key not in op.inputs and not isinstance(value, Operand):
                attrs[key] = value
            elif value is not None:
                named[key] = value
        placed = zip(range(count) if op.variadic else op.inputs, args, strict=False)
        for which, value in (*placed, *named.items()):
            if value is not None and not isinstance(value, cls):
                kind = type(value).__name__
                raise FailedCheck(
                    f"input {which!r} of {op.name} must be of type {cls.__name__}, not {kind}"
                )
        texts = _spelled(op, attrs)
        return _in_order(op, texts, list(args[:count]), named), texts

    @classmethod
    def _binary(cls, function: str, lhs: Any, rhs: Any, **kwargs: Any) -> Any:
        forms = BINARY[function]
        # The text of a narrow float is not its exact value.
        lhs, rhs = (float(x) if isinstance(x, np.floating) else x for x in (lhs, rhs))
        if isinstance(lhs, cls) and isinstance(rhs, cls):
            name = forms.broadcast if cls._broadcasts else forms.same_shape
            return cls._call(name, lhs, rhs, **kwargs)
        if isinstance(lhs, cls) and _is_number(rhs):
            return cls._call(forms.scalar_right, lhs, scalar=rhs, **kwargs)
        if _is_number(lhs) and isinstance(rhs, cls):
            return cls._call(forms.scalar_left, rhs, scalar=lhs, **kwargs)
        if _is_number(lhs) and _is_number(rhs):
            return forms.numbers(lhs, rhs)
        kinds = f"{type(lhs).__name__} and {type(rhs).__name__}"
        raise InvalidType(f"{function} takes {cls.__name__}s and numbers, not {kinds}")

    __add__, __radd__ = _sign("add"), _sign("add", True)
    __sub__, __rsub__ = _sign("subtract"), _sign("subtract", True)
    __mul__, __rmul__ = _sign("multiply"), _sign("multiply", True)
    __truediv__, __rtruediv__ = _sign("divide"), _sign("divide", True)
    __mod__, __rmod__ = _sign("modulo"), _sign("modulo", True)
    __pow__, __rpow__ = _sign("power"), _sign("power", True)
    __gt__, __ge__ = _sign("greater"), _sign("greater_equal")
    __lt__, __le__ = _sign("lesser"), _sign("lesser_equal")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        comparable = isinstance(other, Operand | np.ndarray) or _is_number(other)
        return self._binary("equal", self, other) if comparable else NotImplemented

    def __ne__(self, other: object) -> Any:
        comparable = isinstance(other, Operand | np.ndarray) or _is_number(other)
        return self._binary("not_equal", self, other) if comparable else NotImplemented

    def __neg__(self) -> Self:
        return self * -1.0

    def __abs__(self) -> Any:
        return self._call("abs", self)

    def split_v2(self, indices_or_sections: Any, axis: int = 0, squeeze_axis: bool = False) -> Any:
        """Splits into the given number of equal parts, or at the given indices."""
        if isinstance(indices_or_sections, tuple | list):
            return self._call("_split_v2", self, (0, *indices_or_sections), axis, squeeze_axis)
        if not isinstance(indices_or_sections, numbers.Integral):
            raise InvalidValue(f"split_v2 takes a count or indices, not {indices_or_sections!r}")
        return self._call("_split_v2", self, (), axis, squeeze_axis, sections=indices_or_sections)


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self._call(name, self, *args, **kwargs)


for _name in _METHODS.split():
    setattr(Operand, _name, _method(_name))


def operator_functions(kind: type[Operand], internal: bool) -> dict[str, Callable[..., Any]]:
    """Returns a function for each name of each operator. The internal names begin with `_`."""

    def function(name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return kind._call(name, *args, **kwargs)

        call.__name__ = call.__qualname__ = name
        return call

    return {name: function(name) for name in OPERATORS if name.startswith("_") == internal}


def binary_function(kind: type[Operand], function: str) -> Callable[[Any, Any], Any]:
    """Returns `function` as a callable of two operands, either of which may be a number."""
    return lambda lhs, rhs: kind._binary(function, lhs, rhs)
