"""Random networks over padded rows, in which many rows count for nothing."""

import random

import numpy as np

from refold.ir.composites import Softmax
from refold.ir.contractions import matmul, swap_last
from refold.ir.dtypes import FLOAT32, INT32
from refold.ir.elementwise import cast, not_equal, select, tanh
from refold.ir.factorizations import diagonal_numbers
from refold.ir.graph import Graph, parameter
from refold.ir.indexing import gather
from refold.ir.random import uniform
from refold.ir.reductions import reduce_max, reduce_sum
from refold.ir.types import type_of
from refold.ir.views import concat, full, iota, pad, reshape, slice_axis, transpose
from refold.ops.activations import gelu
from refold.ops.convolution import convolution, sliding
from refold.ops.losses import cross_entropy
from refold.ops.normalization import layer_norm
from refold.ops.products import linear


class PaddedNetwork:
    """Layers from [batch, length, width] to the same, and then a head that reads only some rows."""

    def __init__(self, seed):
        self.dice, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.parameters, self.arguments = [], []
        pick = self.dice.choice
        batch, length, width = pick([1, 2, 3]), pick([7, 33, 70, 150, 290]), pick([8, 24, 64])
        self.shape = batch, length, width
        x = self.weight(*self.shape, scale=1)
        self.real = self.rows()
        extents = self.given(self.rng.integers(1, [batch + 1, length + 1]).astype("int32"))
        samples, steps = (slice_axis(extents, 0, axis, axis + 1) for axis in range(2))
        self.valid = (iota((batch, 1, 1), INT32) < samples) & (iota((length, 1), INT32) < steps)
        layers = [self.dense, self.norm, self.attend, self.attend, self.gated, self.bounded]
        layers += [self.convolve, self.adapt, self.drop, self.shift, self.time_first, self.pool]
        heads = [self.labelled, self.first, self.picked, self.averaged, self.chosen]
        self.parts = [*self.dice.choices(layers, k=self.dice.randint(1, 4)), pick(heads)]
        x = self.dense(x)
        for part in self.parts:
            x = part(x)
        self.graph = Graph(tuple(self.parameters), (x,))

    def given(self, array):
        self.arguments.append(np.asarray(array))
        self.parameters.append(parameter(f"x{len(self.parameters)}", type_of(self.arguments[-1])))
        return self.parameters[-1]

    def weight(self, *shape, scale=None):
        found = self.rng.standard_normal(shape) * (scale or np.prod(shape[1:]) ** -0.5)
        return self.given(found.astype("float32"))

    def rows(self):
        """A mask of [batch, length]: padding at either end, or holes. It may be full or empty."""
        batch, length, _ = self.shape
        starts = np.arange(length) < self.rng.integers(0, length + 1, (batch, 1))
        holes = self.rng.random((batch, length)) < self.dice.choice([0, 0.1, 0.6, 1])
        return self.given(self.dice.choice([starts, starts[:, ::-1].copy(), holes]))

    def per_row(self, mask):
        return reshape(mask, (*self.shape[:2], 1))

    # Layers

    def dense(self, x):
        inner, width = self.dice.choice([5, 32, 420]), self.shape[2]
        y = gelu(linear(x, self.weight(inner, width), self.weight(inner)))
        return x + linear(y, self.weight(width, inner))

    def adapt(self, x):
        width = self.shape[2]
        thin = linear(linear(x, self.weight(2, width)), self.weight(width, 2))
        return linear(x, self.weight(width, width)) + thin * 2

    def norm(self, x):
        return layer_norm(x, self.weight(self.shape[2]), self.weight(self.shape[2]), 1e-2).y

    def attend(self, x):
        batch, length, width = self.shape
        q, k, v = (
            transpose(reshape(y, (batch, length, 2, width // 2)), (0, 2, 1, 3))
            for y in [linear(x, self.weight(width, width)) for _ in range(3)]
        )
        scores, sees = matmul(q, swap_last(k)) / width, reshape(self.real, (batch, 1, 1, length))
        if self.dice.random() < 0.5:
            sees = sees & (diagonal_numbers(length, length) <= 0)
        if self.dice.random() < 0.5:
            scores = select(sees, scores, -np.inf)
        else:
            scores = scores + select(sees, 0, full((), FLOAT32.lowest, FLOAT32))
        y = transpose(matmul(Softmax(3, empty_is_zero=True)(scores), v), (0, 2, 1, 3))
        return x + reshape(y, self.shape)

    def gated(self, x):
        layer = self.dice.choice([self.dense, self.attend])
        return select(self.given(self.dice.random() < 0.5), layer(x), x)

    def bounded(self, x):
        layer = self.dice.choice([self.dense, self.convolve, self.norm])
        return select(self.valid, layer(select(self.valid, x, 0)), 0)

    def convolve(self, x):
        _, length, width = self.shape
        stride, groups = self.dice.choice([1, 2, 3]), self.dice.choice([1, 2, width])
        filters, window = self.weight(width, width // groups, 4), sliding((4,), (stride,), (), (1,))
        y = convolution(swap_last(x), filters, self.weight(width), window, groups)
        return pad(swap_last(tanh(y)), 1, 0, length - y.shape[2])

    def drop(self, x):
        key = self.given(np.array([1, 2], "uint32"))
        return select(
            uniform(key, 0, self.dice.choice([self.shape, (*self.shape[:2], 1)])) < 0.7, x, 0
        )

    def shift(self, x):
        first = slice_axis(x, 1, -1, None)
        return concat([tanh(first), slice_axis(x, 1, 0, -1)], 1)

    def time_first(self, x):
        return transpose(self.dense(transpose(x, (1, 0, 2))), (1, 0, 2))

    def pool(self, x):
        return x + reduce_max(select(self.per_row(self.real), x, -1), [1])

    # Heads

    def labelled(self, x):
        labels = self.given(self.rng.integers(0, 50, self.shape[:2]).astype("int32"))
        labels = slice_axis(select(self.rows(), labels, -100), 1, 1, None)
        scores = slice_axis(linear(x, self.weight(50, self.shape[2])), 1, 0, -1)
        each = reshape(cross_entropy(scores, labels), labels.shape)
        return reduce_sum(select(not_equal(labels, -100), each, 0), [0, 1])

    def first(self, x):
        return linear(slice_axis(x, 1, 0, 1), self.weight(3, self.shape[2]))

    def picked(self, x):
        batch, length, _ = self.shape
        return gather(x, self.given(self.rng.integers(0, length, (batch, 1, 1))), 1)

    def averaged(self, x):
        return reduce_sum(x * cast(self.per_row(self.real), FLOAT32), [1])

    def chosen(self, x):
        return select(self.dice.choice([self.valid, self.per_row(self.rows())]), x, 3)
