"""The cost volume of FlowNet: patches of one image, compared with displaced patches of another."""

from refold.ir.composites import sum_pool, widen
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.reductions import reduce_sum, sum_products
from refold.ir.types import require
from refold.ir.views import concat, move_axis, pad, reshape, slice_axis
from refold.ir.windows import Unfold, Window


def _inner(x: Value, axis: int, margin: int, shift: int = 0) -> Value:
    """Drops `margin` elements from both ends of an axis, after moving by `shift`."""
    return slice_axis(x, axis, margin + shift, x.shape[axis] - margin + shift)


def correlation(
    first: Value,
    second: Value,
    patch: int,
    stride: int,
    reach: int,
    step: int,
    padding: int,
    multiply: bool,
) -> Value:
    """The mean product, or the mean absolute difference, of [n, c, h, w] images. There is a
    channel for each displacement by multiples of `step` up to `reach`, row after row."""
    a, b = (pad(pad(widen(x), 2, padding, padding), 3, padding, padding) for x in (first, second))
    fits = min(a.shape[2:]) >= 2 * reach + patch
    require(fits, f"the padded images cannot hold a patch of {patch}, displaced by {reach}")
    shifts = range(-(reach // step) * step, reach + 1, step)
    a, b = _inner(_inner(a, 2, reach), 3, reach), _inner(b, 3, reach - shifts[-1])
    sideways = Unfold(Window((3,), (len(shifts),), (1,), (step,), (0,), (0,)))
    patches = Window((2, 3), (patch,) * 2, (stride,) * 2, (1, 1), (0, 0), (0, 0))

    def compared(shift: int) -> Value:
        """Compares one row of displacements, so that no value holds the channels of them all."""
        moved = sideways(_inner(b, 2, reach, shift))
        if multiply:
            sums = sum_products(a, moved, [2])
        else:
            sums = reduce_sum(select(a >= moved, a - moved, moved - a), [2])
        return move_axis(reshape(sums, sums.shape[:2] + sums.shape[3:]), 0, 1)

    volume = sum_pool(concat([compared(shift) for shift in shifts], 1), patches)
    return cast(volume / (patch * patch * first.shape[1]), first.dtype)
