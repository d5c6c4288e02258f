"""A padded graph gives the values and gradients of the true one, whatever its padding holds."""

import random

import numpy as np
import pytest

from refold.extents.analysis import Analysis, Sizing
from refold.extents.axes import Axis, equate_products
from refold.extents.bounds import looks_ragged
from refold.extents.families import MOST_EXACT, Families
from refold.extents.steps import ForwardProgram, input_reference
from refold.ir import composites, losses, views
from refold.ir import elementwise as ew
from refold.ir.checks import checked
from refold.ir.constants import constant
from refold.ir.contractions import matmul, swap_last
from refold.ir.dtypes import FLOAT64, INT64
from refold.ir.factorizations import triangle
from refold.ir.graph import Graph, parameter, trace
from refold.ir.indexing import gather, take
from refold.ir.recurrence import Trip, scan
from refold.ir.reductions import reduce, reduce_max, reduce_mean, reduce_sum
from refold.ir.scans import RunningSum
from refold.ir.step import Step
from refold.ir.types import TensorType
from refold.ir.views import broadcast, concat, full, iota, pad, reshape, slice_axis, transpose
from refold.ir.windows import Col2Im, Unfold
from refold.ops import (
    convolution,
    indexing,
    matrices,
    normalization,
    pooling,
    products,
    reductions,
    resizing,
    shapes,
)
from refold.ops.attention import attention
from refold.ops.convolution import sliding
from refold.ops.losses import cross_entropy, ctc
from refold.runtime.reference import evaluate
from refold.train.steps import with_gradients

WIDTH = 4


def flat(x):
    return reshape(x, (x.shape[0] * x.shape[1], WIDTH))


def over_rows(function):
    """Applies a function along the batch and the time as one axis, whose padding is not last."""
    return lambda x, w: reshape(function(flat(x), w), x.shape)


def over_time(function):
    """Gives a function [batch, channels, time]."""
    return lambda x, w: swap_last(function(swap_last(x), w))


def filters(w):
    return broadcast(reshape(w, (WIDTH, WIDTH, 1)), (WIDTH, WIDTH, 3)) + cast(iota((3,), INT64))


def cast(x):
    return ew.cast(x, FLOAT64)


def places(x, size):
    """Indices like x, some of which are out of range."""
    return ew.cast(ew.sin(composites.stop_gradient(x) * 100) * size * 2, INT64)


def recur(x, w, reverse=False, trips=None):
    def trip(carried, given):
        state = ew.tanh(matmul(carried[0], w) + given[0] - reduce_mean(given[0], [0]))
        return Trip([state], [state], [state])

    first, sequence = full((x.shape[0], WIDTH), 0.5, FLOAT64), transpose(x, (1, 0, 2))
    ran = scan(trip, [first], [sequence], x.shape[1], reverse, trips)
    return transpose(ran.stacked[0] + ran.carried[0] + ran.summed[0], (1, 0, 2))


def written_gradient(x, w):
    seed, saved = parameter("seed", x.type), parameter("saved", x.type)
    backward = Graph((seed, saved), (seed * reduce_mean(saved, [1]),))
    return composites.WithGradient(1, backward)(composites.stop_gradient(ew.sin(x)), x, x)


def spelled(x, w):
    labels = cast(full((x.shape[0], 2), 1, INT64))
    return x + reshape(ctc(transpose(x, (1, 0, 2)), labels, None, None, 0, -1), (x.shape[0], 1, 1))


def row(w):
    return reshape(slice_axis(w, 0, 0, 1), (WIDTH,))


def pooled_to_the_end(x, w):
    window = pooling.with_count(sliding((2,), (2,)), x.shape, (0, 0, -(-x.shape[2] // 2)))
    return pooling.max_pool_with_places(x, window)[0] + composites.sum_pool(x, window)


def self_similarity(x, w):
    return x * reshape(matrices.diagonal(matmul(x, swap_last(x))), (*x.shape[:2], 1)) / 4


def folded(x, w):
    window = sliding((3,), (2,), pad=(1,))
    return Col2Im(window, x.shape)(ew.tanh(Unfold(window, 0.5)(x)))


# Each takes [batch, time, WIDTH] and a square weight, and gives [batch, some time, WIDTH].
LAYERS = {
    "linear": lambda x, w: reshape(matmul(flat(x), w), x.shape) + row(w),
    "logarithm": lambda x, w: ew.log(x * x + 1) / (x * x + 0.5),
    "attention": lambda x, w: attention(x, matmul(x, w), x, causal=True),
    "pairs": lambda x, w: matmul(triangle(matmul(x, swap_last(x)), lower=False, offset=1), x) / 9,
    "mean": lambda x, w: x - reduce_mean(x, [0, 1]),
    "largest": lambda x, w: x * reduce_max(-x * x, [1]),
    "product": lambda x, w: x * reduce(ew.multiply, ew.cos(x / 9), [1]),
    "norm": lambda x, w: x / composites.EuclideanNorm((1,))(x),
    "log_softmax": lambda x, w: composites.LogSoftmax(1)(x),
    "layer_norm": lambda x, w: normalization.layer_norm(x, row(w), row(w * w), 1e-5).y,
    "batch_norm": lambda x, w: normalization.batch_norm(x, row(w), row(w * w), 1e-5, axis=2).y,
    "group_norm": over_time(lambda x, w: normalization.group_norm(x, row(w), row(w), 1e-5, 2).y),
    "shift": lambda x, w: slice_axis(x, 1, 1, None) * slice_axis(x, 1, 0, -1),
    "last": lambda x, w: x + slice_axis(x, 1, -1, None),
    "stride": lambda x, w: concat([slice_axis(x, 1, 1, None, 2), x], 1),
    "reverse": lambda x, w: x * views.reverse(x, 1),
    "roll": lambda x, w: shapes.roll(x, 1, 2),
    "border": lambda x, w: pad(x, 1, 2, 1, 0.25),
    "gaps": lambda x, w: pad(x, 1, 0, 0, gap=1),
    "left_border": lambda x, w: pad(x, 1, x.shape[1] // 2, 1, -1),
    "reflect": lambda x, w: shapes.padded(x, 1, 2, 2, "reflect", 0),
    "prefix": lambda x, w: concat([broadcast(row(w), (x.shape[0], 2, WIDTH)), x], 1),
    "split": lambda x, w: concat(composites.Split(1, (x.shape[1] - 2, 2)).apply(x)[::-1], 1),
    "halves": lambda x, w: concat(composites.Split(2, (1, 3)).apply(x)[::-1], 2),
    "tile": lambda x, w: shapes.repeated(x, 1, 2, tile=True),
    "repeat": lambda x, w: shapes.repeated(x, 1, 2),
    "count": lambda x, w: x + ew.sin(cast(iota(x.shape, INT64))),
    "table": lambda x, w: x * constant(np.cos(np.arange(x.shape[1]))[:, None]),
    "gather": lambda x, w: gather(x, places(x, x.shape[1]), 1),
    "embedding": lambda x, w: take(w, reshape(places(reduce_sum(x, [2]), 4), x.shape[:2]), 0),
    "scatter": lambda x, w: indexing.add_along(x, places(x, x.shape[1]), x, 1),
    "sort": lambda x, w: gather(x, indexing.sorting(x, 1, ascending=False).indices, 1),
    "running_sum": lambda x, w: RunningSum(1)(x) / 4,
    "first_largest": lambda x, w: x + gather(x, reductions.first_largest(x, 1), 1),
    "check": lambda x, w: checked(x, ew.equal(x, x), "NaN"),
    "rows_rolled": over_rows(lambda x, w: shapes.roll(x, 0, 3)),
    "rows_summed": over_rows(lambda x, w: RunningSum(0)(x) / 9),
    "rows_gathered": over_rows(lambda x, w: gather(x, places(x, x.shape[0]), 0)),
    "rows_put": over_rows(lambda x, w: indexing.put_along(x, places(x, x.shape[0] // 2), -x, 0)),
    "rows_bordered": over_rows(lambda x, w: slice_axis(pad(x, 0, 1, 2, 3), 0, 3, None)),
    "experts": over_rows(
        lambda x, w: products.grouped_product(
            x, shapes.stack([w, -w, w * w]), iota((3,), INT64) * (x.shape[0] // 2)
        )
    ),
    "rows_pooled": over_rows(
        lambda x, w: pooling.max_pool(x, sliding((3,), pad=(1,), first_axis=0))
    ),
    "convolution": over_time(
        lambda x, w: convolution.convolution(x, filters(w), row(w), sliding((3,), (2,), pad=(3,)))
    ),
    "transposed": over_time(
        lambda x, w: convolution.transposed_convolution(
            x, filters(w), None, sliding((3,), (2,), pad=(1,)), 1, 1, (1,)
        )
    ),
    "max_pool": over_time(lambda x, w: pooling.max_pool(x, sliding((2,), pad=(1,)))),
    "average_pool": over_time(lambda x, w: pooling.average_pool(x, sliding((3,), pad=(1,)), False)),
    "pooled_to_the_end": over_time(pooled_to_the_end),
    "diagonal": self_similarity,
    "fold": over_time(folded),
    "resize": over_time(lambda x, w: resizing.resize_linear(x, [x.shape[2] + 3], True, [None])),
    "scan": recur,
    "scan_back": lambda x, w: recur(x, w, reverse=True),
    "scan_some": lambda x, w: recur(x, w, reverse=True, trips=full((), 9, INT64)),
    "written_gradient": written_gradient,
    "label_loss": lambda x, w: x + cross_entropy(x, places(reduce_sum(x, [2]), 4)),
    "ctc": spelled,
}
HEADS = {
    "valid_loss": lambda x, w: losses.Loss(1, "valid", -0.5)(x),
    "regression": lambda x, w: losses.Regression("squared")(
        matmul(x, w), full(x.shape, 1, FLOAT64)
    ),
    "cross_entropy": lambda x, w: losses.CrossEntropy(ignored=0, uncounted=0)(
        matmul(flat(x), w), cast(places(reduce_sum(x, [2]), 1))
    ),
}


def program_of(layers, rows, length):
    def net(x, w):
        for layer in layers:
            x = layer(x, w)
        return x

    types = TensorType((rows, length, WIDTH), FLOAT64), TensorType((WIDTH, WIDTH), FLOAT64)
    step = Step.forward(trace(net, *types))
    return ForwardProgram.of(step, lambda: step, {0: Sizing.DATA, 1: Sizing.WEIGHT}, [0, 1])


def trained(forward, arguments):
    return evaluate(with_gradients(forward, [0, 1], seeded=[0]).graph, arguments)


def assert_padded_is_true(program, fit, rng):
    step, extents = program.build(), fit.extents
    x, w, dy = (rng.normal(size=v.shape) for v in (*step.graph.parameters, *step.outputs))
    axes = extents.padding.analysis.axes
    of_x, of_y = extents.window(axes[input_reference(0)]), extents.window(axes[0])

    def padded(array, window):
        if window is None:
            return array
        window.write(whole := np.full(window.padded_shape, np.nan), array)
        return whole

    variables = extents.arrays(extents.padding.groups[0])
    given = padded(x, of_x), w, *variables, padded(dy, of_y)
    y, dx, dw = trained(fit.member.program.padded(extents.padding), given)
    found = of_y.of(y).reshape(dy.shape) if of_y else y, of_x.of(dx).reshape(x.shape), dw
    for actual, expected in zip(found, trained(step, [x, w, dy]), strict=True):
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-8)


def plans_for(layers, sizes):
    """Checks each size that a padded graph serves, and returns how many graphs there were."""
    families, members, rng = Families(), set(), np.random.default_rng(0)
    for rows, length in sizes:
        program = program_of(layers, rows, length)
        members.add((fit := next(families.of(program).fits(program))).member)
        if fit.member.is_padded:
            assert_padded_is_true(program, fit, rng)
    return len(members)


SIZES = (7, 31), (5, 11), (2, 23), (4, 28), (7, 8), (3, 31)


@pytest.mark.parametrize("name", [*LAYERS, *HEADS])
def test_each_layer_has_one_padded_graph(name):
    assert plans_for([(LAYERS | HEADS)[name]], SIZES) == MOST_EXACT + 1


@pytest.mark.parametrize("seed", range(30))
def test_random_networks(seed):
    dice = random.Random(seed)
    layers = dice.sample(list(LAYERS.values()), 4)
    lengths = [dice.randrange(8, 30) for _ in range(6)]
    sizes = [(dice.randrange(2, 5), length) for length in lengths]
    assert plans_for(layers, [(3, 67), (3, 20), *sizes]) >= 1


def test_a_reshape_that_would_mix_in_the_padding_is_never_padded():
    def scrambled(x, w):
        return reshape(x, (x.shape[1], x.shape[0], WIDTH))

    sizes = (3, 67), (3, 71), (3, 73), (3, 79)
    assert plans_for([scrambled], sizes) == len(sizes)


def test_sizes_that_were_equal_by_chance_are_not_taken_for_one():
    def halved(x, w):
        return slice_axis(x, 1, 0, 66) + 1 / x.shape[1]

    assert plans_for([halved, LAYERS["mean"]], [(2, 67), (2, 71), (2, 69), (2, 90)]) <= 2


def test_batches_of_equally_many_tokens_are_not_padded_to_the_widest_and_the_longest():
    families, members = Families(), set()
    for length in [*range(9, 500, 7), *range(499, 9, -11)]:
        program = program_of([LAYERS["linear"]], 2000 // length, length)
        members.add(next(families.of(program).fits(program)).member)
    assert max(member.size for member in members) <= 5 * 2000
    assert len(members) <= 16


def test_a_reshape_divides_axes_into_factors():
    rows, heads, merged, split = Axis(5), Axis(12, is_fixed=True), Axis(15), Axis(4)
    equate_products([rows, heads], [merged, split])
    assert (repr(merged), repr(split), repr(heads)) == ("5?*3", "4", "3*4")


def test_sizes_that_break_an_equation_have_no_solution():
    program_of([LAYERS["linear"]], 2, 9).describe(analysis := Analysis())
    analysis.finish()
    sizes = program_of([LAYERS["linear"]], 3, 7).outline.sizes
    assert sorted(analysis.solve(sizes).values()) == [3, 7]
    assert analysis.solve(np.where(sizes == 21, 28, sizes)) is None


def test_lengths_that_people_choose_are_not_taken_for_ragged():
    assert not any(map(looks_ragged, (35, 128, 200, 224, 511, 1025, 16000)))
    assert all(map(looks_ragged, (67, 182, 73247)))
