"""Checks on values. They are nodes of the graph, so they raise however the graph is run."""

from collections.abc import Sequence
from dataclasses import dataclass

from refold.errors import Error
from refold.ir.dtypes import BOOL, Array
from refold.ir.graph import AxisMap, Gradients, Node, Value, alike
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType, require
from refold.ir.views import broadcast


@dataclass(frozen=True)
class Check(HostPrimitive):
    """Passes its first input on, or raises `error` if its second is false for any element.

    The first such element takes the place of `{}` in the message.
    """

    message: str
    error: type[Error] = Error

    def infer(self, x: TensorType, valid: TensorType) -> TensorType:
        require(valid == TensorType(x.shape, BOOL), "needs a bool for each element")
        return x

    def reference(self, x: Array, valid: Array) -> Array:
        if not valid.all():
            raise self.error(self.message.format(x.flat[valid.argmin()]))
        return x

    def gradient(self, dy: Value, y: Value, x: Value, valid: Value) -> Gradients:
        return [dy, None]

    def axis_maps(self, node: Node) -> Sequence[AxisMap]:
        return alike(node, range(node.outputs[0].rank))

    def operations(self, node: Node) -> float:
        return node.outputs[0].size

    def working_bytes(self, node: Node) -> int:
        return 0


def checked(x: Value, valid: Value, message: str, error: type[Error] = Error) -> Value:
    """Returns `x`, guarded by a `Check`. The check runs only if the returned value is read."""
    return Check(message, error)(x, broadcast(valid, x.shape))
