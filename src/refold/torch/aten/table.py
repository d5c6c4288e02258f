"""How an ATen operator is declared.

A lowering takes the `Call`, the operator's positional arguments with values for its tensors, and
whichever of its keyword arguments it names. It may return NotImplemented for a case that it leaves
to a decomposition. Its results are then given the types and shapes that PyTorch's would have.

As in ATen, an operator with a 16-bit result works in float32 and rounds once. So its lowering sees
float32 values and results, unless it `takes_16_bits`.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import torch

from refold.ir.dtypes import DType
from refold.ir.elementwise import cast
from refold.ir.graph import Value
from refold.ir.types import Shape, TensorType
from refold.ir.views import full
from refold.ops.random import RandomSource
from refold.torch.faults import Fault

Scalar: TypeAlias = Value | float
_Lowering = TypeVar("_Lowering", bound=Callable[..., Any])


class Capturing(Protocol):
    """What lowerings need of the capture that they are part of."""

    random: RandomSource

    @property
    def device(self) -> torch.device: ...

    def dtype_for(self, dtype: torch.dtype) -> DType: ...

    def rounded(self, value: Value, dtype: torch.dtype) -> Value: ...

    def fail_if(self, condition: Value, fault: Fault) -> None: ...

    def require_inside(
        self, indices: Value, low: int, high: int, what: str, where: Value | None = None
    ) -> None: ...


@dataclass
class Call:
    capture: Capturing
    operands: Sequence[Any]  # the positional arguments, with tensors on the meta device
    results: Sequence[TensorType]
    result_type: torch.dtype | None  # PyTorch's, of the first result, which ours may be wider than
    assignments: list[tuple[int, Value]]  # (an argument's position, what it becomes)

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    def typed(self, x: Scalar, dtype: DType | None = None) -> Value:
        """In the type of the result, unless another is given."""
        dtype = dtype or self.dtype
        return cast(x, dtype) if isinstance(x, Value) else full((), x, dtype)

    def require_fractions(self, x: Value, what: str) -> None:
        """Has the call raise unless each element is from 0 to 1, which NaN is not."""
        is_fraction = (x >= 0) & (x <= 1)
        self.capture.fail_if(is_fraction ^ True, Fault(f"{what} must be between 0 and 1"))

    def promoted(self, a: Scalar, b: Scalar) -> tuple[Value, Value]:
        """The first two arguments, in the type in which they are compared."""
        dtype = self.capture.dtype_for(torch.result_type(*self.operands[:2]))
        return self.typed(a, dtype), self.typed(b, dtype)


class Lowering(NamedTuple):
    function: Callable[..., Any]
    keywords: frozenset[str]
    only_forwards: bool
    takes_16_bits: bool


TABLE: dict[str, Lowering] = {}


def lowers(
    *names: str, only_forwards: bool = False, takes_16_bits: bool = False
) -> Callable[[_Lowering], _Lowering]:
    """A name such as "add" stands for every overload that has no entry such as "add.Scalar".

    The gradient comes from differentiating the lowering. If that is right `only_forwards`, as it
    may be at a tie or a pole, PyTorch's own formula for the gradient is traced instead.

    One that `takes_16_bits` sees to its own precision, as a product or a composite does.
    """

    def declare(function: _Lowering) -> _Lowering:
        parameters = inspect.signature(function).parameters.values()
        keywords = frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
        TABLE.update(
            dict.fromkeys(names, Lowering(function, keywords, only_forwards, takes_16_bits))
        )
        return function

    return declare


def axes_of(dims: Sequence[int] | int | None, x: Value) -> list[int]:
    """None, or none, stands for all. A scalar accepts axis 0 and -1, and has neither."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.rank)
    return sorted(dim % x.rank for dim in listed) if x.rank else []


def for_each_axis(setting: Sequence[int], count: int) -> Shape:
    return tuple(setting) * (count if len(setting) == 1 else 1)
