"""Random branching networks, some of whose layers mix the samples of the batch."""

import numpy as np
from samples import window

from refold.ir import composites, elementwise, reductions, views
from refold.ir.contractions import Conv, matmul, swap_last
from refold.ir.dtypes import FLOAT32
from refold.ir.graph import Graph, Origin, origin_scope, parameter
from refold.ir.random import KEY, uniform
from refold.ir.types import TensorType


class Network:
    """Every value in `images` has the shape [batch, channels, height, width]."""

    def __init__(self, seed, mixes_samples):
        self.rng = np.random.default_rng(seed)
        self.parameters, self.streams = [], 0
        shape = (
            self.pick([2, 3, 5, 6]),
            self.pick([3, 8, 17]),
            self.pick([4, 7]),
            self.pick([6, 9]),
        )
        self.images = [self.weight(*shape)]
        self.key = parameter("key", KEY)
        layers = [
            self.convolve, self.convolve, self.convolve, self.activate, self.activate, self.merge,
            self.merge, self.concatenate, self.split, self.pool, self.drop, self.attend,
            self.normalize_channels, self.dense,
        ]  # fmt: skip
        layers += [self.normalize_batch, self.mix, self.shuffle] * mixes_samples
        for number in range(self.rng.integers(4, 11)):
            with origin_scope(Origin(f"layer{number}")):
                self.images.append(self.pick(layers)(self.pick(self.images[-3:])))

    def graph(self):
        last, other = self.images[-1], self.pick(self.images[1:])
        loss = reductions.reduce_mean(last * last, range(4))
        return Graph((*self.parameters, self.key), (loss, reductions.reduce_sum(other, [2, 3])))

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def weight(self, *shape):
        self.parameters.append(parameter(f"w{len(self.parameters)}", TensorType(shape, FLOAT32)))
        return self.parameters[-1]

    def convolve(self, x):
        channels, size = x.shape[1], self.pick([1, 3])
        groups = self.pick([1, 1, 1, channels])
        filters = channels if groups > 1 else self.pick([channels, 3, 16])
        weights = self.weight(filters, channels // groups, size, size)
        scale = (channels // groups * size * size) ** -0.5
        return Conv(window((size, size), before=size // 2), groups)(x, weights) * scale

    def activate(self, x):
        return self.pick([composites.Relu(), composites.Sigmoid(), elementwise.tanh])(x)

    def merge(self, x):
        other = self.pick([y for y in self.images if y.shape == x.shape])
        return self.pick([elementwise.add, elementwise.multiply])(x, other)

    def concatenate(self, x):
        return views.concat([x, self.pick(self.images)], 1)

    def split(self, x):
        first, second = composites.Split(1, (1, x.shape[1] - 1)).apply(x)
        return views.concat([second * first, first], 1)

    def pool(self, x):
        return composites.sum_pool(x, window((3, 3), before=1)) / 9

    def drop(self, x):
        self.streams += 1
        return elementwise.select(uniform(self.key, self.streams, x.shape) < 0.7, x, 0)

    def attend(self, x):
        rows = views.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
        weights = composites.Softmax(2)(matmul(rows, swap_last(rows)) * 0.2)
        return views.reshape(matmul(weights, rows), x.shape)

    def dense(self, x):
        rows = views.reshape(x, (x.size // x.shape[3], x.shape[3]))
        weights = self.weight(x.shape[3], x.shape[3])
        return views.reshape(matmul(matmul(rows, weights), swap_last(weights)), x.shape) * 0.3

    def normalize(self, x, axes):
        gamma, beta = (self.weight(1, x.shape[1], 1, 1) for _ in range(2))
        return composites.Normalize(axes, 0.1)(x, gamma, beta)

    def normalize_channels(self, x):
        return self.normalize(x, (1,))

    def normalize_batch(self, x):
        return self.normalize(x, (0, 2, 3))

    def mix(self, x):
        return composites.Softmax(0)(x) + x

    def shuffle(self, x):
        return views.reverse(x, 0) * x
