"""What shares a kernel, and what is stored."""

import pytest
from native import assert_matches_reference, graph_of, inference_step, planned
from samples import window

from refold.ir import composites, elementwise, reductions, views
from refold.ir.contractions import Conv, matmul
from refold.ir.graph import Origin, origin_scope

SQUARE = (512, 512)
SQUARE_BYTES = 512 * 512 * 4


def plan_of(function, *shapes, fuse=True):
    return planned(inference_step(graph_of(function, *shapes)), fuse=fuse)


def named(name, function, *inputs):
    with origin_scope(Origin(name)):
        return function(*inputs)


def sums_of_roots(x):
    roots = elementwise.sqrt(x)
    return [reductions.reduce_sum(roots, [axis]) for axis in (0, 1)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: elementwise.tanh(x * 2 + 1) * x,
        lambda x: composites.Softmax(1)(x * 0.1),
        lambda x: [reductions.reduce_sum(-x, [0]), reductions.reduce_max(-x, [1])],
        sums_of_roots,
        lambda x: views.concat([views.pad(-x, 1, 1, 0), views.transpose(x, (1, 0)) * 3], 1),
        lambda x: composites.Normalize((1,), 1e-5)(x, *[views.slice_axis(x, 0, 0, 1)] * 2),
    ],
    ids=["chain", "softmax", "row and column", "roots", "concat and pad", "layer norm"],
)
def test_one_kernel_stores_nothing_whole(function):
    fused, apart = plan_of(function, SQUARE), plan_of(function, SQUARE, fuse=False)
    assert len(fused.steps) == 1 < len(apart.steps)
    assert fused.arena_bytes < SQUARE_BYTES / 4


def test_bias_residual_and_activation_are_a_products_epilogue():
    def layer(x, w, b):
        return composites.Relu()(matmul(x, w) + b + x)

    assert len(plan_of(layer, (2048, 64), (64, 64), (64,)).steps) == 1


def products_of(producer):
    def function(x, w):
        shared = named("shared", producer, x)
        return named("first", matmul, shared, w), named("second", matmul, shared, -w)

    return [step.nodes for step in plan_of(function, (2048, 64), (64, 64)).steps]


def test_a_cheap_producer_is_copied_and_an_expensive_one_is_kept():
    assert sum("shared" in nodes for nodes in products_of(lambda x: x * 2)) == 2
    assert products_of(elementwise.erf)[0] == ("shared",)


def test_a_value_is_not_fused_around_a_product():
    def function(x, w):
        y = elementwise.exp(x)
        return y + matmul(y, w), y

    assert_matches_reference(graph_of(function, (96, 200), (200, 200)))


def test_a_long_chain_is_cut_into_kernels_that_compile_quickly():
    def chain(x):
        for _ in range(300):
            x = elementwise.tanh(x)
        return x

    assert len(plan_of(chain, SQUARE).steps) > 3
    assert_matches_reference(graph_of(chain, (3, 5)), slack=5)


def test_channels_stay_last_between_convolutions():
    def network(x, w):
        for _ in range(4):
            x = composites.Relu()(Conv(window((3, 3), before=1))(x, w))
        return x

    # One kernel turns the input, and one turns the result back.
    assert len(plan_of(network, (8, 16, 32, 32), (16, 16, 3, 3)).steps) <= 4 + 2


def test_a_chain_of_unaligned_reshapes_is_stored_before_its_index_explodes():
    def shuffle(x):
        for turn in range(40):
            x = views.transpose(views.reshape(x, (6, 35) if turn % 2 else (10, 21)), (1, 0))
        return x

    assert_matches_reference(graph_of(shuffle, (210,)))
