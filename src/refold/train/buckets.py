"""Sums gradients over the workers, a bucket at a time, as nodes of a step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from refold.ir.dtypes import INT32, Array, DType
from refold.ir.graph import Node, Origin, Stage, Value, origin_scope
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType

BUCKET_BYTES = 4 * 2**20
ALONE_BYTES = 2**20  # from here on, a collective of its own costs less than two copies
GLOO_BYTES = 2 * 2**20  # the two segments into which gloo receives

_TOKEN = TensorType((1,), INT32)
_Key = TypeVar("_Key")


class Collective(Protocol):
    def begin_sum(self, parts: Sequence[Any], flat: Any) -> None:
        """Puts arrays side by side in `flat`, and starts to add that over all workers."""

    def end_sum(self, flat: Any, totals: Sequence[Any]) -> None:
        """Waits for the sum that was begun first, and deals it out."""


def in_buckets(
    types: Mapping[_Key, TensorType], device_of: Callable[[_Key], object] = lambda _: None
) -> list[list[_Key]]:
    """Groups arrays into buckets, in the order in which those fill if the arrays are made from last
    to first, as gradients are. No plan bears on them, so all workers find the same."""
    buckets: list[list[_Key]] = []
    filling: dict[tuple[DType, object], tuple[list[_Key], int]] = {}
    position = {key: number for number, key in enumerate(reversed(list(types))) if types[key].size}
    for key in position:
        type = types[key]
        if type.nbytes >= ALONE_BYTES:
            buckets.append([key])
            continue
        bucket, used = filling.get(kind := (type.dtype, device_of(key)), ([], BUCKET_BYTES))
        if used + type.nbytes > BUCKET_BYTES:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(key)
        filling[kind] = bucket, used + type.nbytes
    return sorted(buckets, key=lambda bucket: position[bucket[-1]])


def summed(workers: Collective, values: Sequence[Value]) -> list[Value]:
    """Returns the sum of each value over the workers. A bucket travels while the next is filled."""
    totals, token = list(values), list[Value]()
    travelling: list[tuple[list[int], Value]] = []

    def arrive() -> None:
        bucket, flat = travelling.pop(0)
        *made, token[0] = EndSum(tuple(values[i].type for i in bucket), workers).apply(flat, *token)
        for position, total in zip(bucket, made, strict=True):
            totals[position] = total

    stage = max([value.node.origin.stage for value in values], default=Stage.FORWARD)
    with origin_scope(Origin("kvstore", stage=stage)):
        for bucket in in_buckets(dict(enumerate(value.type for value in values))):
            parts = [values[i] for i in bucket]
            flat, *token = BeginSum(tuple(x.type for x in parts), workers).apply(*parts, *token)
            travelling.append((bucket, flat))
            if len(travelling) > 1:
                arrive()
        if travelling:
            arrive()
    return totals


@dataclass(frozen=True)
class _HalfOfSum(HostPrimitive):
    """The start or the end of a sum. Its last output is a token that the next one reads, so that no
    plan can change their order."""

    repeatable = False
    takes_tensors = True
    parts: tuple[TensorType, ...]
    workers: Collective = field(repr=False)

    @property
    def overwrites(self) -> tuple[tuple[int, int], ...]:
        return ((0, 0),) if len(self.parts) == 1 else ()

    def working_bytes(self, node: Node) -> int:
        size, dtype = sum(part.nbytes for part in self.parts), self.parts[0].dtype
        is_widened = dtype.itemsize == 2 and dtype.kind != "f"
        widened_bytes = 4 * size if is_widened else 0  # twice the size, for two buckets under way
        return min(GLOO_BYTES, size) + widened_bytes


@dataclass(frozen=True)
class BeginSum(_HalfOfSum):
    """Starts to sum a bucket. Its output changes until `EndSum`, its only reader, has run."""

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        return TensorType((sum(part.size for part in self.parts),), self.parts[0].dtype), _TOKEN

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self.workers.begin_sum(inputs[: len(self.parts)], outputs[0])


@dataclass(frozen=True)
class EndSum(_HalfOfSum):
    """Waits for the sum of a bucket, and gives its parts."""

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        return *self.parts, _TOKEN

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self.workers.end_sum(inputs[0], outputs[:-1])
