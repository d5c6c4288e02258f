"""The partitioner, on graphs of plain numbers."""

import graphlib
import itertools
import random

import pytest

from refold.onnx.engine import partition as module
from refold.onnx.engine.partition import partition


def is_acyclic(sources, groups):
    home = {node: number for number, group in enumerate(groups) for node in group}
    edges = {
        number: {home[source] for node in group for source in sources[node]} - {number}
        for number, group in enumerate(groups)
    }
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError:
        return False
    return True


@pytest.mark.parametrize("seed", range(200))
def test_regions_are_ordered_and_no_two_could_be_one(seed):
    rng = random.Random(seed)
    count, reach = rng.randint(2, 60), rng.choice([3, 10, 60])
    sources = [
        {rng.randrange(max(n - reach, 0), n) for _ in range(rng.randint(0, 3) if n else 0)}
        for n in range(count)
    ]
    labels = rng.choices([None, "a", "b"], [rng.random(), 2, rng.choice([0, 1])], k=count)
    groups = partition(range(count), sources.__getitem__, labels.__getitem__)

    order = [node for group in groups for node in group]
    assert sorted(order) == list(range(count))
    assert all(order.index(s) < order.index(node) for node in order for s in sources[node])
    assert all(len(g) == 1 or {labels[n] for n in g} in ({"a"}, {"b"}) for g in groups)
    for a, b in itertools.combinations(groups, 2):
        if labels[a[0]] and labels[a[0]] == labels[b[0]] and any(sources[n] & set(a) for n in b):
            assert not is_acyclic(sources, [a + b, *[g for g in groups if g not in (a, b)]])


COUNT = 20_000
HARD = {
    "chain": lambda n: {n - 1},
    "one value read everywhere": lambda n: {n - 1, 0},
    "one reader of everything": lambda n: set(range(n)) if n == COUNT - 1 else {n - 1},
    "nested skips": lambda n: {n - 1, min(n - 1, COUNT - 1 - n)},
    "weights computed first": lambda n: {n - 1, COUNT - 1 - n} if n > COUNT // 2 else set(),
    "residual": lambda n: {n - 1, max(n - 7, 0)},
}


@pytest.mark.parametrize("shape", HARD)
def test_work_grows_with_the_graph_and_no_faster(shape, monkeypatch):
    steps, search = itertools.count(), module._Groups._search
    monkeypatch.setattr(
        module._Groups, "_search", lambda *a: (x for x, _ in zip(search(*a), steps, strict=False))
    )
    partition(range(COUNT), lambda n: HARD[shape](n) if n else (), lambda n: n % 5 != 2)
    assert 0 < next(steps) < 30 * COUNT
