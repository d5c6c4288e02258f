"""What a compiled kernel is on a GPU: launches and library calls, as data that can be cached."""

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

ProductKind: TypeAlias = Literal["MatMul", "Conv", "ConvDataGradient", "ConvWeightGradient"]


class Place(NamedTuple):
    """An array inside one of a kernel's arguments, the last of which is its scratch."""

    argument: int
    offset: int  # in bytes
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]  # in elements


class Launch(NamedTuple):
    """One launch of a Triton function, on so many programs."""

    places: Sequence[Place]  # where its pointers point
    source: str  # of a Triton function
    programs: int


class LibraryProduct(NamedTuple):
    """One call of ATen.

    The places are the two inputs and the result: stacks of matrices, or a convolution's arrays with
    their axes in PyTorch's order.
    """

    places: Sequence[Place]
    kind: ProductKind
    tf32: bool
    stride: Sequence[int] = ()
    padding: Sequence[int] = ()
    dilation: Sequence[int] = ()
    groups: int = 1
    margins: Sequence[Sequence[int]] = ()  # that ConvDataGradient adds round its result, and drops
    samples: int = 0  # to each call of the library
    working_bytes: int = 0  # that the plan leaves it, for its result and its workspace


class LibraryAttention(NamedTuple):
    """Calls of a fused kernel of ATen's, on a `PlainAttention`'s inputs and results."""

    places: Sequence[Place]
    is_gradient: bool
    scale: float
    is_causal: bool
    samples: int  # to each call of the library
    key_heads: int  # likewise
    working_bytes: int


KernelStage: TypeAlias = Launch | LibraryProduct | LibraryAttention
_KINDS = {kind.__name__: kind for kind in (Launch, LibraryProduct, LibraryAttention)}


def dump_stages(stages: Sequence[KernelStage]) -> bytes:
    return json.dumps([[type(stage).__name__, *stage] for stage in stages]).encode()


def parse_stages(stored: bytes) -> list[KernelStage]:
    return [
        _KINDS[kind]([Place(*place) for place in places], *rest)
        for kind, places, *rest in json.loads(stored)
    ]
