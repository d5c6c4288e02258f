"""Random networks on signals, pictures and volumes, and a check that tiles change no answer.

`python tests/random_pictures.py FIRST STOP` checks the networks with those seeds.
"""

import math
import sys
from dataclasses import replace

import numpy as np
import pytest
from native import assert_close, draw, draw_heads, inference_step, run_step, training_step

from refold.compiler import driver
from refold.compiler.candidates import Choice
from refold.ir import composites, elementwise, reductions, views
from refold.ir.dtypes import FLOAT32
from refold.ir.graph import Graph, Origin, origin_scope, parameter
from refold.ir.types import TensorType
from refold.ops import normalization, pooling, resizing
from refold.ops.convolution import convolution, sliding, transposed_convolution
from refold.ops.random import RandomSource, dropout
from refold.passes.streaming.strips.tilings import StripPlanner

ROWS = {1: (300, 700), 2: (66, 130), 3: (30, 50)}  # by the number of axes
COLUMNS = {1: (), 2: (13, 20), 3: (4, 8)}
LARGE = {1: (17_000,), 2: (131, 134), 3: (41, 20, 21)}  # their sums go row by row


class PictureNetwork:
    def __init__(self, seed):
        self.rng, self.source = np.random.default_rng(seed), RandomSource()
        self.parameters, self.layers, self.rank = [], [], 1 + seed % 3
        others = [self.between(*COLUMNS[self.rank]) for _ in range(self.rank - 1)]
        pixels = self.between(*ROWS[self.rank]), *others
        pixels = LARGE[self.rank] if seed % 4 == 3 else pixels
        self.maps = [self.weight(self.pick([1, 1, 2]), self.pick([1, 3, 16]), *pixels)]
        layers = [
            self.convolve, self.convolve, self.convolve, self.plain, self.depthwise,
            self.transposed, self.activate, self.max_pool, self.average_pool, self.resize,
            self.repeat, self.pad, self.crop, self.concatenate, self.skip, self.skip,
            self.batch_norm, self.group_norm, self.instance_norm, self.drop, self.excite,
        ]  # fmt: skip
        for number in range(self.between(4, 9)):
            layer = self.pick(layers) if number else self.convolve
            with origin_scope(Origin(f"{layer.__name__}{number}")):
                self.maps.append(layer(self.maps[-1]))
            self.layers.append(f"{layer.__name__} {self.maps[-1].shape}")

    def graph(self):
        last = self.maps[-1]
        loss = reductions.reduce_mean(last * last, range(last.rank))
        pooled = reductions.reduce_mean(last, range(2, last.rank))
        results = self.pick([(loss,), (pooled,), (last,), (loss, self.pick(self.maps[1:-1]))])
        return Graph((*self.parameters, *self.source.keys), results)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def between(self, low, high):
        return int(self.rng.integers(low, high))

    def weight(self, *shape):
        self.parameters.append(parameter(f"w{len(self.parameters)}", TensorType(shape, FLOAT32)))
        return self.parameters[-1]

    def window(self, x, gaps=(1, 1, 2, 3)):
        """Along the rows it may be anything. The other axes are short, and mostly stay so."""
        size, gap, stride = self.pick([1, 2, 3, 3, 4, 5]), self.pick(gaps), self.pick([1, 1, 2, 3])
        if x.shape[2] < 24:
            size, gap, stride = min(size, 3, x.shape[2]), 1, 1
        rest = [self.pick([1, 3])] * (self.rank - 1)
        ones, margins = (1,) * len(rest), [n // 2 for n in rest]
        before, after = (self.between(0, size) for _ in range(2))
        found = sliding((size, *rest), (stride, *ones), (gap, *ones), (before, *margins))
        return replace(found, after=(after, *margins))

    def filtered(self, x, window, filters, groups=1):
        weights = self.weight(filters, x.shape[1] // groups, *window.size)
        bias = self.weight(filters) if self.pick([False, True]) else None
        return convolution(x, weights, bias, window, groups) * math.sqrt(3 * filters / weights.size)

    def convolve(self, x):
        groups = self.pick([1, 1, 2]) if x.shape[1] % 2 == 0 else 1
        return self.filtered(x, self.window(x), self.pick([4, 10, 16]), groups)

    def plain(self, x):
        """Winograd's method takes these."""
        window = sliding((3,) * self.rank, pad=(1,) * self.rank)
        return self.filtered(self.filtered(x, window, 16), window, 16)

    def depthwise(self, x):
        return self.filtered(x, self.window(x), x.shape[1], x.shape[1])

    def transposed(self, x):
        size, stride, ones = self.pick([2, 3, 4]), self.pick([1, 2, 3]), (1,) * (self.rank - 1)
        cut, zeros = self.between(0, 2) * (x.shape[2] > 2), (0,) * len(ones)
        window = sliding((size, *ones), (stride, *ones), (self.pick([1, 2]), *ones), (cut, *zeros))
        weights = self.weight(x.shape[1], self.pick([4, 16]), size, *ones)
        extra = self.between(0, stride), *zeros
        return transposed_convolution(x, weights, None, window, extra=extra) * x.shape[1] ** -0.5

    def activate(self, x):
        return self.pick([composites.Relu(), composites.Sigmoid(), elementwise.tanh])(x)

    def max_pool(self, x):
        return pooling.max_pool(x, self.window(x, gaps=[1]))

    def average_pool(self, x):
        return pooling.average_pool(x, self.window(x, gaps=[1]), self.pick([False, True]))

    def resize(self, x):
        rows = max(int(x.shape[2] * self.pick([0.5, 0.7, 1.5, 2])), 2)
        return resizing.resize_linear(x, (rows, *x.shape[3:]), self.pick([False, True]))

    def repeat(self, x):
        return resizing.repeat_pixels(x, (self.pick([2, 3]) * x.shape[2], *x.shape[3:]))

    def pad(self, x):
        return views.pad(x, 2, self.between(0, 4), self.between(0, 4), self.pick([0, 0.5]))

    def crop(self, x):
        return views.slice_axis(x, 2, min(self.between(0, 5), x.shape[2] // 2), None)

    def earlier(self, x):
        """An earlier map, brought to the size of this one as a U-Net would."""
        other = self.pick(self.maps[:-1])
        missing = x.shape[2] - other.shape[2]
        if 0 < missing < 9:
            return views.pad(other, 2, missing // 2, missing - missing // 2)
        if -9 < missing <= 0:
            return views.slice_axis(other, 2, -missing // 2, -missing // 2 + x.shape[2])
        return resizing.resize_linear(other, x.shape[2:], False)

    def concatenate(self, x):
        return views.concat([x, self.earlier(x)], 1)

    def skip(self, x):
        return x + self.filtered(self.earlier(x), sliding((1,) * self.rank), x.shape[1])

    def affine(self, x):
        return self.weight(x.shape[1]), self.weight(x.shape[1]), 1e-3

    def batch_norm(self, x):
        return normalization.batch_norm(x, *self.affine(x))[0]

    def group_norm(self, x):
        return normalization.group_norm(x, *self.affine(x), 2 - x.shape[1] % 2)[0]

    def instance_norm(self, x):
        return normalization.instance_norm(x, *self.affine(x))[0]

    def drop(self, x):
        return dropout(self.source, x, 0.3, self.pick([(), (), tuple(range(2, x.rank))]))

    def excite(self, x):
        return x * composites.Sigmoid()(reductions.reduce_mean(x, range(2, x.rank)))


def thinned(planner, rng):
    """A tiling at a random memory, in which every sweep has thin strips of a random height."""
    sweeps, model = planner._models[rng.integers(len(planner._models))]
    everything = (1 << len(model.maps)) - 1
    again = [int.from_bytes(rng.bytes(len(model.maps)), "little") for _ in range(model.count)]
    again = [(x, everything, 0)[rng.integers(3)] & everything & ~model.fixed for x in again]
    holding = model.holding(tuple(again))
    tiling = planner._tiling(sweeps, model, holding, 0)
    planned = [
        x and x._replace(height=x.lags.unit * max(x.lags.length // x.lags.unit // trips, 1))
        for x, trips in zip(tiling.planned, rng.integers(2, 12, model.count).tolist(), strict=True)
    ]
    whole = rng.random(model.count) < 0.15
    pairs = zip(planned, whole, strict=True)
    return replace(tiling, planned=[x._replace(height=0) if x and y else x for x, y in pairs])


def check_tiles(seed, device=None):
    """Compares a whole step with one in tiles, which the planner would take only if it were far
    larger. Returns the plan."""
    rng, network = np.random.default_rng(seed), PictureNetwork(seed)
    graph, way = network.graph(), rng.integers(5)
    step = training_step(graph, joint=way > 2) if way else inference_step(graph)
    arguments = [draw(rng, x.type) for x in graph.parameters]
    heads = draw_heads(rng, graph) if way else []
    step = step if way else replace(step, joint=True)
    outputs, gradients, _ = run_step(step, arguments, heads, device)

    def in_tiles(_setting, lowerings):
        return Choice(lowerings.fastest_strips(0, 0, paged=False).keeping_all(), lowerings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REFOLD_CACHE", "")
        patch.setattr(driver, "choose", in_tiles)
        patch.setattr(StripPlanner, "fastest", lambda planner, *_: thinned(planner, rng))
        tiled_outputs, tiled_gradients, plan = run_step(step, arguments, heads, device, memory=1)
    for ours, theirs in zip(tiled_outputs, outputs, strict=True):
        if device:  # ATen may choose another method for a strip
            assert_close([ours], [theirs], slack=5)
        else:
            np.testing.assert_array_equal(ours, theirs, str(network.layers))
    # A gradient that should be zero, as a bias's before a normalisation, holds only rounding.
    scale = max([np.abs(x).max() for x in gradients], default=0)
    for ours, theirs in zip(tiled_gradients, gradients, strict=True):
        tolerance = 2e-4 * np.abs(theirs).max() + 1e-5 * scale
        np.testing.assert_allclose(ours, theirs, 0, tolerance, err_msg=str(network.layers))
    return plan


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, sum(loop.tiled for loop in check_tiles(seed).streamed), "sweeps", flush=True)
