"""An ONNX model as simple records, which are cheap to make, to compare and to change."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from refold.ir.dtypes import Array, DType


class Operation(NamedTuple):
    """One node of the ONNX graph."""

    type: str
    inputs: tuple[str, ...]  # "" leaves one out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    dtype: DType  # of the value that it helps to compute
    origin: str  # the name of the user's node


class ValueInfo(NamedTuple):
    """An input or an output. A size may be a name, or None if it varies and has no name."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: DType


class Names:
    """Hands out each name once."""

    def __init__(self) -> None:
        self._last_suffix: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted = wanted or "value"
        while name in self._last_suffix:
            self._last_suffix[wanted] += 1
            name = f"{wanted}_{self._last_suffix[wanted]}"
        self._last_suffix[name] = 0
        return name


@dataclass
class GraphBuilder:
    """An ONNX graph in the making."""

    inputs: list[ValueInfo] = field(default_factory=list)
    outputs: list[ValueInfo] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    constants: dict[str, Array] = field(default_factory=dict)
    names: Names = field(default_factory=Names)
