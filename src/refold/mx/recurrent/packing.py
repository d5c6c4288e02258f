"""Where each gate's weights lie in the one vector of a fused RNN's parameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from refold.errors import Error
from refold.ir.types import Shape
from refold.mx.compat.messages import require_known
from refold.mx.ndarray.ndarray import NDArray

GATES = {
    "rnn_relu": ("",),
    "rnn_tanh": ("",),
    "lstm": ("_i", "_f", "_c", "_o"),
    "gru": ("_r", "_z", "_o"),
}


@dataclass(frozen=True)
class Packing:
    prefix: str
    mode: str
    hidden: int
    layers: int
    bidirectional: bool

    def __post_init__(self) -> None:
        require_known([self.mode], GATES, "RNN mode")

    @property
    def directions(self) -> str:
        return "lr" if self.bidirectional else "l"

    def parts(self, inputs: int) -> Iterator[tuple[str, Shape]]:
        """Lists the parameters' names and shapes, in order, when the first layer has `inputs`
        features."""
        for kind in ("weight", "bias"):
            for layer in range(self.layers):
                below = self.hidden * len(self.directions) if layer else inputs
                for direction in self.directions:
                    for source, width in (("i2h", below), ("h2h", self.hidden)):
                        shape = (self.hidden, width) if kind == "weight" else (self.hidden,)
                        for gate in GATES[self.mode]:
                            yield f"{self.prefix}{direction}{layer}_{source}{gate}_{kind}", shape

    def size(self, inputs: int) -> int:
        return sum(math.prod(shape) for _, shape in self.parts(inputs))

    def views(self, packed: NDArray) -> dict[str, NDArray]:
        inputs, rest = divmod(packed.size - self.size(0), self.size(1) - self.size(0))
        if rest or inputs < 1:
            raise Error(f"{packed.size} numbers cannot be the parameters of this {self.mode} RNN")
        views, start = {}, 0
        for name, shape in self.parts(inputs):
            stop = start + math.prod(shape)
            views[name], start = packed[start:stop].reshape(shape), stop
        return views
