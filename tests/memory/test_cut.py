from itertools import combinations
from random import Random

import pytest

from refold.memory import cheapest_cut


def recomputed(stored, inputs, recomputable, needed) -> set[int] | None:
    """What must be recomputed, or None if the stored values are not enough."""
    missing = set(needed) - set(stored)
    for value in reversed(range(len(inputs))):
        if value in missing:
            if not recomputable[value]:
                return None
            missing |= set(inputs[value]) - set(stored)
    return missing


@pytest.mark.parametrize("seed", range(60))
def test_the_cut_is_cheapest_and_then_recomputes_least(seed):
    random = Random(seed)
    values = range(9)
    costs = [random.randint(0, 4) for _ in values]
    inputs = [random.sample(range(value), min(value, random.randint(0, 2))) for value in values]
    recomputable = [random.random() < 0.7 for _ in values]
    needed = random.sample(values, 4)

    def score(stored):
        again = recomputed(stored, inputs, recomputable, needed)
        return (float("inf"),) if again is None else (sum(costs[v] for v in stored), len(again))

    best = min(score(stored) for count in range(10) for stored in combinations(values, count))
    assert score(cheapest_cut(costs, inputs, recomputable, needed)) == best


def test_a_long_chain_is_cut_at_its_start():
    values = range(100_000)
    inputs = [[value - 1] if value else [] for value in values]
    assert cheapest_cut([8] * len(values), inputs, [value > 0 for value in values], values) == {0}
