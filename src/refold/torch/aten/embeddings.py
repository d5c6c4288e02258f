"""Tables of vectors: a row for each index, or the sum, mean or maximum of a bag of rows.

A sparse gradient is given as a dense one with the same values.
"""

from refold.ir.composites import stop_gradient, widen
from refold.ir.dtypes import INT64
from refold.ir.elementwise import cast, equal, maximum, not_equal, select
from refold.ir.graph import Value
from refold.ir.indexing import gather, take
from refold.ir.losses import Surrogate
from refold.ir.views import broadcast, full, reshape, reverse, slice_axis
from refold.ops import indexing
from refold.ops.reductions import running_sum
from refold.ops.shapes import expand_dims
from refold.torch.aten.table import Call, lowers
from refold.torch.faults import Fault

_SUM, _MEAN, _MAX = range(3)  # the modes of a bag


def _occurrences(numbers: Value, size: int) -> Value:
    """How often each number below `size` occurs. Negative ones do not count."""
    flat = reshape(numbers, (numbers.size,))
    return indexing.add_along(full((size,), 0, INT64), flat, full(flat.shape, 1, INT64), 0)


@lowers("embedding")
def embedding(
    call: Call, table: Value, ids: Value, padding: int, by_frequency: bool, sparse: bool
) -> Value:
    call.capture.require_inside(ids, 0, table.shape[0], "an index into an embedding")
    rows = indexing.embedding(table, ids)
    if by_frequency:
        counts = take(_occurrences(ids, table.shape[0]), ids, 0)
        rows = Surrogate()(rows, rows / cast(expand_dims(counts, -1), rows.dtype))
    if padding < 0:
        return rows
    return select(expand_dims(equal(ids, padding), -1), stop_gradient(rows), rows)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    call: Call,
    table: Value,
    ids: Value,
    offsets: Value,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    has_last_offset: bool,
    padding: int,
) -> list[Value]:
    """Gives each bag's vector, each index's bag, each bag's size, and the maxima's indices."""
    ids, offsets, count = cast(ids, INT64), cast(offsets, INT64), call.shape[0]
    _require_ordered(call, offsets, ids.size)
    bags = running_sum(slice_axis(_occurrences(offsets, ids.size + 1), 0, 0, ids.size), 0) - 1
    members = select(not_equal(ids, padding) & (bags < count), bags, -1)
    sizes = _occurrences(members, count)
    rows = embedding(call, table, ids, -1, by_frequency, sparse)
    zeros, places = full(call.shape, 0, rows.dtype), expand_dims(members, 1)
    _, bags_type, sizes_type, winners_type = call.results
    winners = full(winners_type.shape, 0, INT64)
    if mode == _MAX:
        # Each column is written in ascending order, so that the first of its maxima comes last.
        order = reverse(indexing.sorting(stop_gradient(rows), 0, ascending=False)[1], 0)
        places = gather(broadcast(places, rows.shape), order, 0)
        vectors = indexing.put_along(zeros, places, gather(rows, order, 0), 0)
        winners = indexing.put_along(full(call.shape, 0, INT64), places, take(ids, order, 0), 0)
    else:
        weighted = rows * expand_dims(weights, 1) if weights else rows
        vectors = indexing.add_along(widen(zeros), places, weighted, 0)
        if mode == _MEAN:
            vectors = vectors / cast(expand_dims(maximum(sizes, 1), 1), vectors.dtype)
    bags = bags if bags_type.size else full(bags_type.shape, 0, INT64)
    return [vectors, bags, _occurrences(members, sizes_type.size), winners]


def _require_ordered(call: Call, offsets: Value, count: int) -> None:
    starts, stops = slice_axis(offsets, 0, 0, -1), slice_axis(offsets, 0, 1, None)
    fault = Fault(f"the offsets of bags must ascend from 0, to at most {count}")
    for is_wrong in (not_equal(slice_axis(offsets, 0, 0, 1), 0), starts > stops, offsets > count):
        call.capture.fail_if(is_wrong, fault)
