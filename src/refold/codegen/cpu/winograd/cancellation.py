"""Notices where Winograd's method has lost accuracy.

The transforms mix all the pixels of a tile, and rely on cancellation to part them again. So every
result has a rounding error in proportion to the tile's *bulk*, the sum of the magnitudes that it
handled. That is harmless until a huge value, an infinity or a NaN makes the bulk dwarf a result.

Any one result may be near zero by chance. The bulk and the smallest result are therefore each
summed over a group of channels, and it is those sums that are compared.
"""

import functools
import math
from collections.abc import Sequence

from refold.codegen.cpu.winograd.toom_cook import SPAN
from refold.codegen.scalar import Scalar, apply, fma, select

# The most that a group's bulk may be, over its smallest results. Random data gives about 200.
GROUP_RATIO = 2.0**12
# The same for one channel, where a result below 1 counts as 1. It keeps a channel whose results
# are all huge from hiding another of its group.
CHANNEL_RATIO = 2.0**16
# Every pixel that is mixed with others reaches one of these planes. They show a huge pixel that
# only zeros multiply, and so is in no result.
WITNESSES = [i * SPAN + j for i, j in ((1, 1), (0, 1), (1, 0), (SPAN - 1, 1), (1, SPAN - 1))]


def magnitude(x: Scalar) -> Scalar:
    return apply("absolute", x)


def bulk_of(planes: Sequence[Scalar], results: Sequence[Scalar]) -> Scalar:
    """Measures one channel, from its 36 sums and the results that were gathered from them."""
    terms = [magnitude(x) for x in (*results, *[planes[n] for n in WITNESSES])]
    return sum(terms[1:], terms[0])


def smallest_of(magnitudes: Sequence[Scalar]) -> Scalar:
    """The minimum of the magnitudes. It may pass over a NaN, which shows in the bulk."""
    return functools.reduce(lambda a, b: select(a < b, a, b), magnitudes)


def margin(bulk: Scalar, smallest: Scalar) -> Scalar:
    """How far one channel is from losing accuracy, which is never NaN.

    A group is accurate unless the sum of its channels' margins is negative.
    """
    is_moderate = bulk * (1 / CHANNEL_RATIO) < apply("larger", smallest, 1)
    return select(is_moderate, fma(bulk, -1 / GROUP_RATIO, smallest), -math.inf)
