"""Winograd's method keeps a huge or non-finite value to the results that depend on it."""

from dataclasses import replace

import numpy as np
import pytest
from native import graph_of, inference_step, run_step, training_step

from refold.codegen.cpu.winograd.describe import suits_winograd
from refold.ir.contractions import Conv, ConvDataGradient, ConvWeightGradient
from refold.ir.windows import Window

WINDOW = Window((2, 3), (3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
PIXELS = 14, 13  # the last tiles overhang both edges
IMAGES, FILTERS, FEATURES = (3, 17, *PIXELS), (35, 17, 3, 3), (3, 35, *PIXELS)
BACK = ConvDataGradient(WINDOW, pixels=PIXELS)
KERNELS = {
    "forward": (Conv(WINDOW), IMAGES, FILTERS),
    "data gradient": (BACK, FEATURES, FILTERS),
    "weight gradient": (ConvWeightGradient(WINDOW), IMAGES, FEATURES),
}
OUTLIERS = [-9999, -1e9, -3.4e38, np.inf, np.nan]


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, "float32") for shape in shapes]


def run(op, a, b, **options):
    graph = graph_of(op, a.shape, b.shape)
    assert suits_winograd(graph.results[0].node)
    return run_step(inference_step(graph), [a, b], **options)[0][0]


def exactly(op, a, b):
    """Sums in float64 the products of real pixels alone, as PyTorch's default kernels do."""
    a, b, result = a.astype(float), b.astype(float), np.zeros(op.shape(a.shape, b.shape))
    for tap in np.ndindex(op.window.size):
        pairs = zip(tap, a.shape[2:], strict=True)
        spans = [(max(1 - t, 0), n - max(t - 1, 0), t - 1) for t, n in pairs]
        windows = (..., *[slice(start, stop) for start, stop, _ in spans])
        pixels = (..., *[slice(start + by, stop + by) for start, stop, by in spans])
        if isinstance(op, Conv):
            result[windows] += np.einsum("nc...,oc->no...", a[pixels], b[..., *tap])
        elif isinstance(op, ConvDataGradient):
            result[pixels] += np.einsum("no...,oc->nc...", a[windows], b[..., *tap])
        else:
            result[..., *tap] = np.einsum("nc...,no...->oc...", a[pixels], b[windows]).sum(
                tuple(range(2, a.ndim))
            )
    return result


def assert_accurate(op, a, b, floor=0.0):
    """Each result's error must be small beside the terms of its own sum."""
    with np.errstate(all="ignore"):
        found, wanted, scale = run(op, a, b), exactly(op, a, b), exactly(op, abs(a), abs(b))
        in_range = scale < np.finfo("float32").max
        assert (abs(found - wanted) <= 2e-4 * scale + floor)[in_range].all()
    np.testing.assert_array_equal(found[~np.isfinite(scale)], wanted[~np.isfinite(scale)])


@pytest.mark.parametrize("value", OUTLIERS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_pixel_reaches_only_its_own_windows(kernel, value):
    op, *shapes = KERNELS[kernel]
    for place in (0, 1, 4, 4), (1, 2, 0, 7), (2, slice(None), -1, -1):
        a, b = normal(*shapes)
        a[place] = value
        assert_accurate(op, a, b / 8)


@pytest.mark.parametrize("value", OUTLIERS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_an_outlier_in_the_second_factor_stays_out_of_sums_that_lack_it(kernel, value):
    op, *shapes = KERNELS[kernel]
    a, b = normal(*shapes)
    b[1, 2, 0, 0] = value
    assert_accurate(op, a / 8, b)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_volume_is_as_accurate_as_a_picture(kernel):
    op, *shapes = KERNELS[kernel]
    op = replace(op, window=Window((2, 3, 4), (3, 3, 3), *[(1, 1, 1)] * 4))
    op = replace(op, pixels=(3, *PIXELS)) if isinstance(op, ConvDataGradient) else op
    shapes = [(*shape[:2], 3, *shape[2:]) for shape in shapes]
    assert_accurate(op, *normal(*shapes))
    for factor, plane, value in (0, 0, -1e9), (0, 2, np.nan), (1, 0, np.inf), (1, 2, np.inf):
        factors = normal(*shapes)
        factors[factor][1, 2, plane, 0, 0] = value
        assert_accurate(op, *factors)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_scattered_outliers_are_noticed_at_any_scale(scale):
    x, filters = normal(IMAGES, FILTERS)
    x[:, 3][np.random.default_rng(1).random(x[:, 3].shape) < 0.1] = -1e6
    assert_accurate(Conv(WINDOW), x * np.float32(scale), filters)


def test_a_huge_pixel_leaves_the_zeros_round_it():
    x, filters = normal(IMAGES, FILTERS)
    x[0] = 0
    x[0, 0, 5, 5] = -9999
    assert_accurate(Conv(WINDOW), x, filters)


def test_a_huge_pixel_does_not_pass_through_taps_that_are_zero():
    x, filters = normal(IMAGES, FILTERS)
    filters[:, :, 2], filters[:, :, 1, 2] = 0, 0
    x[0, 0, 7, 8] = -1e9
    assert_accurate(Conv(WINDOW), x, filters, floor=1e-4)


def test_a_channel_of_huge_results_hides_no_other():
    x, filters = normal(IMAGES, FILTERS)
    filters[0, 0, 1, 1] = filters[1, 0, 0, 0] = 1e9
    assert_accurate(Conv(WINDOW), abs(x) + 1, filters)


@pytest.mark.parametrize("value", OUTLIERS[:3])
@pytest.mark.parametrize("channels", [5, slice(None)])
def test_a_masked_pixel_adds_nothing_to_the_weight_gradient(channels, value):
    x, dy = normal(IMAGES, FEATURES)
    x[1, channels, 4, 6], dy[1, :, 3:6, 5:8] = value, 0
    assert_accurate(ConvWeightGradient(WINDOW), x, dy / 4096)


def test_repairs_have_the_same_bits_in_any_batch_and_on_any_threads():
    """A batch of 3 is dealt into chunks by tiles, and a batch of 2 by filters."""
    x, filters = normal(IMAGES, FILTERS)
    x[0, 0, 4, 4], x[1, :, 6:] = -1e9, 0
    x[1, 0] *= np.geomspace(1, 1e4, PIXELS[1], dtype="float32")
    expected = run(Conv(WINDOW), x, filters)[:2]
    np.testing.assert_array_equal(run(Conv(WINDOW), x[:2], filters, threads=1), expected)


def test_sparse_data_is_not_summed_directly():
    """Direct sums would give exact zeros beside the pixel, where the transforms leave a trace."""
    x, filters = normal(IMAGES, FILTERS)
    x[:, :, :5] = x[:, :, 6:] = 0
    trace = abs(run(Conv(WINDOW), x, filters / 8)[:, :, 7])
    assert 0 < trace.max() < 1e-5


@pytest.mark.parametrize("value", [-9999, -1e9])
def test_a_backward_pass_keeps_an_outlier_in_small_gradients_to_itself(value):
    x, filters, dy = normal(IMAGES, FILTERS, FEATURES)
    dy *= np.float32(1e-4)
    dy[0, 0, 4, 4] = value
    step = training_step(graph_of(Conv(WINDOW), IMAGES, FILTERS))
    found, wanted = run_step(step, [x, filters], [dy])[1][0], exactly(BACK, dy, filters)
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-7)
