"""Batches of sequences of different lengths. `axis` is that of time, 0 or 1; the batch
has the other."""

from refold.ir.dtypes import INT32
from refold.ir.elementwise import select
from refold.ir.graph import Value
from refold.ir.indexing import gather
from refold.ir.views import full, iota, reverse
from refold.ops.indexing import clipped
from refold.ops.shapes import along, drop_axis


def _times(data: Value, lengths: Value | None, axis: int) -> tuple[Value, Value]:
    """Each step's number and each sequence's length, both ready to broadcast against data."""
    steps = data.shape[axis]
    ends = full((1,), steps, INT32) if lengths is None else clipped(lengths, 0, steps)
    return along(iota((steps,), INT32), axis, data.rank), along(ends, 1 - axis, data.rank)


def masked(x: Value, lengths: Value, axis: int, filler: float) -> Value:
    """Replaces what lies past the end of each sequence by `filler`."""
    steps, ends = _times(x, lengths, axis)
    return select(steps < ends, x, filler)


def last_step(x: Value, lengths: Value | None, axis: int) -> Value:
    return drop_axis(gather(x, _times(x, lengths, axis)[1] - 1, axis), axis)


def backwards(x: Value, lengths: Value | None, axis: int) -> Value:
    """Reverses each sequence. What lies past its end stays there."""
    if lengths is None:
        return reverse(x, axis)
    steps, ends = _times(x, lengths, axis)
    return gather(x, select(steps < ends, ends - 1 - steps, steps), axis)
