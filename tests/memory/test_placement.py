from itertools import combinations
from random import Random

import pytest

from refold.memory.lifetimes import Allocation
from refold.memory.placement import place


def tiling(random: Random, pieces: int, side: int) -> list[Allocation]:
    """A square cut into pieces, which therefore fit in `side` bytes."""
    blocks = [Allocation(0, side, side)]
    while len(blocks) < pieces:
        whole = max(blocks, key=lambda b: (b.stop - b.start) * b.size * random.random())
        blocks.remove(whole)
        if random.random() * (whole.size + whole.stop - whole.start) < whole.size:
            part = random.randrange(1, whole.size)
            blocks += [
                Allocation(whole.start, whole.stop, size) for size in (part, whole.size - part)
            ]
        else:
            time = random.randrange(whole.start + 1, whole.stop)
            blocks += [
                Allocation(whole.start, time, whole.size),
                Allocation(time, whole.stop, whole.size),
            ]
    return blocks


@pytest.mark.parametrize("seed", range(6))
def test_a_cut_up_square_is_put_back_together(seed):
    offsets = place(tiling(Random(seed), pieces=60, side=4096))
    assert max(offset + block.size for block, offset in offsets.items()) <= 1.03 * 4096
    for (a, at_a), (b, at_b) in combinations(offsets.items(), 2):
        if a.start < b.stop and b.start < a.stop:
            assert at_a + a.size <= at_b or at_b + b.size <= at_a
