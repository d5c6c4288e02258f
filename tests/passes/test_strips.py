"""Tiles of a signal, a picture or a volume give the answer of the whole."""

import numpy as np
import pytest
from native import assert_close, draw, graph_of, inference_step, planned, run_step, training_step
from random_pictures import check_tiles

from refold import BudgetError
from refold.ir.composites import Relu
from refold.ir.reductions import reduce_mean
from refold.mx.context import device_of
from refold.ops.convolution import convolution, sliding

# Between them, these have each number of axes both small and large. `make tiles` has more.
SEEDS = [11, 19, 27, 30, 32, 37, 58]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_networks_give_one_answer_whole_and_in_tiles(seed):
    assert any(loop.tiled and loop.slices > 1 for loop in check_tiles(seed).streamed)


def classifier(rows, columns, channels=16, depth=2):
    """Nothing but its last pooling sees the whole picture."""

    def network(x, *weights):
        for weight in weights:
            x = Relu()(convolution(x, weight, None, sliding((3, 3), pad=(1, 1))) * 0.2)
        return reduce_mean(x, (2, 3))

    filters = [(channels, channels if n else 1, 3, 3) for n in range(depth)]
    return graph_of(network, (1, 1, rows, columns), *filters)


def floor_of(step, **options):
    with pytest.raises(BudgetError) as refusal:
        planned(step, memory=1, **options)
    return refusal.value.smallest_bytes


def test_a_budget_below_one_feature_map_takes_tiles():
    graph, rng = classifier(1024, 128), np.random.default_rng(0)
    step, budget = training_step(graph, joint=True), 1024 * 128 * 16 * 4
    arguments, heads = [draw(rng, x.type) for x in graph.parameters], [np.ones((1, 16, 1, 1))]
    outputs, gradients, _ = run_step(step, arguments, heads)
    tiled_outputs, tiled_gradients, plan = run_step(step, arguments, heads, memory=budget)
    np.testing.assert_array_equal(tiled_outputs, outputs)
    assert_close(tiled_gradients, gradients, slack=5)
    assert plan.peak_bytes <= budget < floor_of(step, stream=False)
    assert " tiles" in str(plan)
    assert " tiles" in plan._repr_html_()


def test_the_floor_is_accepted_and_grows_with_the_side_of_the_picture():
    arenas = []
    for side in 1024, 4096:
        step = training_step(classifier(side, side), joint=True)
        arenas.append(planned(step, memory=floor_of(step)).arena_bytes)
    assert arenas[1] <= 4 * arenas[0]


def test_auto_takes_tiles_for_inference_on_a_large_picture():
    step = inference_step(classifier(2048, 1024, depth=3))
    plan = planned(step, memory="auto")
    assert [loop.tiled for loop in plan.streamed] == [True]
    assert plan.peak_bytes < planned(step).peak_bytes / 4
    assert not planned(step, memory="auto", stream=False).streamed


def test_tiles_run_on_a_gpu(gpu):
    assert any(loop.tiled for loop in check_tiles(48, device_of(gpu)).streamed)
