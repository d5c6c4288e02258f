"""Products whose rows, or whose terms, fall into groups of sizes that are data.

A mixture of experts sorts its tokens by expert, and multiplies each run by that expert's matrix.
"""

from dataclasses import dataclass, field

from refold.ir.composites import Composite
from refold.ir.contractions import matmul, swap_last
from refold.ir.dtypes import INT32
from refold.ir.elementwise import select
from refold.ir.graph import AxisMap, Gradients, Kind, Node, Value
from refold.ir.reductions import reduce_sum
from refold.ir.types import TensorType, require
from refold.ir.views import Transpose, full, iota, reshape


@dataclass(frozen=True)
class Grouped(Composite):
    """Takes two factors, and then the start and the stop of each group on the ragged axis.

    The groups must follow one another from 0 to the end of that axis. Any may be empty. Only in
    a loop that `fills` may they cover less, since a kernel leaves the other rows as they are.

    `expand` multiplies everything by every group, so it serves only as the definition, and for a
    type that a device has no kernel for.
    """

    kind = Kind.CONTRACTION
    rounds: bool = field(default=False, kw_only=True)  # its factors, to 16 bits, if it is faster
    turns: int = field(default=1, kw_only=True)  # of a loop that `fills`, which share the rows

    def shape(self, a: TensorType, b: TensorType, groups: int) -> tuple[int, ...]:
        raise NotImplementedError

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        a, b, starts, stops = types
        require(a.dtype == b.dtype and a.dtype.kind == "f", "the factors need one type of float")
        is_listed = starts == stops == TensorType((starts.size,), INT32) and starts.size > 0
        require(is_listed, "needs an int32 start and stop for each group")
        require(a.rank == 2 <= b.rank and a.shape[1] == b.shape[-2], "the factors do not match")
        return (TensorType(self.shape(a, b, starts.size), a.dtype),)

    def simplified(self, a: Value, b: Value, starts: Value, _: Value) -> Value | None:
        shape = self.shape(a.type, b.type, starts.size)
        return None if a.size and b.size else full(shape, 0, a.dtype)

    def multiply_adds(self, node: Node) -> int:
        return node.inputs[0].size * node.inputs[1].shape[-1] // self.turns


@dataclass(frozen=True)
class GroupedMatMul(Grouped):
    """[rows, k] times [groups, k, n]: each group of rows by its own matrix. It gives [rows, n]."""

    def shape(self, a: TensorType, b: TensorType, groups: int) -> tuple[int, ...]:
        require(b.shape[:-2] == (groups,), f"needs a matrix for each of {groups} groups")
        return a.shape[0], b.shape[2]

    def expand(self, a: Value, b: Value, starts: Value, stops: Value) -> Value:
        each = select(_members(a.shape[0], starts, stops), matmul(a, b), 0)
        return reshape(reduce_sum(each, [0]), each.shape[1:])

    def gradient(self, dy: Value, y: Value, a: Value, b: Value, *groups: Value) -> Gradients:
        if isinstance(b.op, Transpose) and b.op.order[-1] != 2:  # in the order that it is stored
            db = swap_last(GroupedSums()(swap_last(dy), a, *groups))
        else:
            db = GroupedSums()(swap_last(a), dy, *groups)
        return [self(dy, swap_last(b), *groups), db, None, None]

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return [AxisMap((None, 2, None, None, 1)), AxisMap((1, 1, None, None, None))]


@dataclass(frozen=True)
class GroupedSums(Grouped):
    """[m, terms] times [terms, n], with a sum for each group of terms. It gives [groups, m, n]."""

    def shape(self, a: TensorType, b: TensorType, groups: int) -> tuple[int, ...]:
        require(b.rank == 2, "needs two matrices")
        return groups, a.shape[0], b.shape[1]

    def expand(self, a: Value, b: Value, starts: Value, stops: Value) -> Value:
        members = _members(b.shape[0], starts, stops)
        return matmul(select(swap_last(members), a, 0), select(members, b, 0))

    def gradient(self, dy: Value, y: Value, a: Value, b: Value, *groups: Value) -> Gradients:
        da = swap_last(GroupedMatMul()(b, swap_last(dy), *groups))
        return [da, GroupedMatMul()(swap_last(a), dy, *groups), None, None]

    def axis_maps(self, node: Node) -> list[AxisMap]:
        return [AxisMap((0, None, None, None, 1)), AxisMap((None, 1, None, None, 2))]


def _members(count: int, starts: Value, stops: Value) -> Value:
    """Whether each group has each place, as [groups, count, 1]."""
    places, shape = iota((count, 1), INT32), (starts.size, 1, 1)
    return (places >= reshape(starts, shape)) & (places < reshape(stops, shape))
