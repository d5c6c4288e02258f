"""Sums gradients over the workers, a bucket at a time, as nodes of a step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from refold.ir.dtypes import INT32, Array, DType
from refold.ir.graph import Node, Origin, Value, origin_scope
from refold.ir.host import HostPrimitive
from refold.ir.types import TensorType

BUCKET_BYTES = 4 * 2**20
ALONE_BYTES = 2**20  # from here on, a collective of its own costs less than two copies
GLOO_BYTES = 2 * 2**20  # the two segments into which gloo receives

_Key = TypeVar("_Key")


class Collective(Protocol):
    def sum(self, parts: Sequence[Any], totals: Sequence[Any], scratch: Any = None) -> None:
        """Adds arrays over all workers."""


def in_buckets(types: Mapping[_Key, TensorType]) -> list[list[_Key]]:
    """The buckets, in the order in which they fill if the arrays are made from last to first,
    as gradients are. They depend on nothing else, least of all on a plan."""
    buckets: list[list[_Key]] = []
    filling: dict[DType, tuple[list[_Key], int]] = {}
    position = {key: number for number, key in enumerate(reversed(list(types))) if types[key].size}
    for key in position:
        type = types[key]
        if type.nbytes >= ALONE_BYTES:
            buckets.append([key])
            continue
        bucket, used = filling.get(type.dtype, ([], BUCKET_BYTES))
        if used + type.nbytes > BUCKET_BYTES:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(key)
        filling[type.dtype] = bucket, used + type.nbytes
    return sorted(buckets, key=lambda bucket: position[bucket[-1]])


def summed(workers: Collective, values: Sequence[Value]) -> list[Value]:
    totals, token = list(values), list[Value]()
    with origin_scope(Origin("kvstore")):
        for bucket in in_buckets(dict(enumerate(value.type for value in values))):
            made = AllReduce(len(bucket), workers).apply(*[values[i] for i in bucket], *token)
            token = [made[-1]]
            for position, total in zip(bucket, made, strict=False):
                totals[position] = total
    return totals


@dataclass(frozen=True)
class AllReduce(HostPrimitive):
    """Sums its first `count` inputs over the workers. After the sums it gives the scratch in which
    they travel, and a token. The next one reads the token, so no plan can change their order."""

    repeatable = False
    takes_tensors = True
    count: int
    workers: Collective = field(repr=False)

    def infer(self, *types: TensorType) -> tuple[TensorType, ...]:
        parts = types[: self.count]
        packed = sum(part.size for part in parts) if self.count > 1 else 1
        return (*parts, TensorType((packed,), parts[0].dtype), TensorType((1,), INT32))

    @property
    def overwrites(self) -> tuple[tuple[int, int], ...]:
        return tuple((position, position) for position in range(self.count))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self.workers.sum(inputs[: self.count], outputs[: self.count], outputs[self.count])

    def working_bytes(self, node: Node) -> int:
        return min(GLOO_BYTES, sum(x.type.nbytes for x in node.inputs[: self.count]))
