"""Networks built, trained and budgeted from `ops`, `train` and `compiler` alone.

It runs as a script, since the suite has imported `refold.mx` long before.
"""

import subprocess
import sys

import numpy as np
import pytest

from refold import BudgetError
from refold.compiler import compile_step, plan_step
from refold.ir.dtypes import FLOAT32, INT32
from refold.ir.graph import Graph, parameter
from refold.ir.reductions import reduce_mean
from refold.ir.step import Step
from refold.ir.types import TensorType
from refold.ir.views import reshape, transpose
from refold.ops.activations import gelu, relu
from refold.ops.attention import attention
from refold.ops.convolution import convolution, sliding
from refold.ops.indexing import embedding
from refold.ops.losses import cross_entropy
from refold.ops.normalization import batch_norm, layer_norm
from refold.ops.pooling import max_pool
from refold.ops.products import linear
from refold.ops.shapes import as_matrix, equal_parts
from refold.runtime.devices import cpu_device
from refold.runtime.frame import Frame
from refold.runtime.tensors import Tensor
from refold.settings import Options
from refold.train import optimizers
from refold.train.steps import with_gradients, with_update
from refold.train.updates import Update, update_graph

SETTINGS = {"lr": 0.05, "momentum": 0.9, "wd": 0, "rescale": 1, "clip": np.inf}


class Model:
    """Each parameter of a graph, with its first value."""

    def __init__(self):
        self.rng, self.arrays, self.weights = np.random.default_rng(0), {}, []

    def input(self, array, dtype):
        value = parameter(f"x{len(self.arrays)}", TensorType(array.shape, dtype))
        self.arrays[value] = array.astype(dtype)
        return value

    def weight(self, *shape, mean=0):
        self.weights.append(len(self.arrays))
        return self.input(self.rng.normal(mean, 0.1, shape), FLOAT32)

    def affine(self, width):
        return self.weight(width, mean=1), self.weight(width), 1e-5


def convnet(m):
    x = m.input(m.rng.normal(size=(16, 3, 16, 16)), FLOAT32)
    for _ in range(4):
        x = convolution(x, m.weight(8, x.shape[1], 3, 3), None, sliding((3, 3), pad=(1, 1)))
        x = relu(batch_norm(x, *m.affine(8)).y)
    x = as_matrix(max_pool(x, sliding((4, 4), (4, 4))), 1)
    return linear(x, m.weight(4, x.shape[1]), m.weight(4))


def transformer(m, batch=8, length=32, width=16, heads=2):
    x = embedding(m.weight(4, width), m.input(m.rng.integers(4, size=(batch, length)), INT32))
    x = x + m.weight(length, width)
    for _ in range(2):
        joined = linear(layer_norm(x, *m.affine(width)).y, m.weight(3 * width, width))
        split = transpose(reshape(joined, (batch, length, 3 * heads, width // heads)), (0, 2, 1, 3))
        seen = attention(*equal_parts(split, 3, 1), causal=True)
        x = x + reshape(transpose(seen, (0, 2, 1, 3)), x.shape)
        hidden = gelu(linear(layer_norm(x, *m.affine(width)).y, m.weight(4 * width, width)))
        x = x + linear(hidden, m.weight(width, 4 * width))
    return linear(reshape(reduce_mean(x, [1]), (batch, width)), m.weight(4, width))


def training_step(network):
    """The step, and its first arguments."""
    m = Model()
    scores = network(m)
    labels = m.input(m.rng.integers(4, size=scores.shape[0]), INT32)
    loss = reduce_mean(cross_entropy(scores, labels), [0])
    graph = Graph(tuple(m.arrays), (loss,))
    types = [graph.parameters[position].type for position in m.weights]
    updates = [("w", Update(optimizers.sgd, tuple(SETTINGS), t, (t.shape,))) for t in types]
    forward = Step.forward(graph, weights=m.weights, batch_axes=[(0, 0)] * (network is convnet))
    momenta = [np.zeros(type.shape, "f4") for type in types]
    numbers = [np.array([*SETTINGS.values()], "f4") for _ in types]
    step = with_update(
        with_gradients(forward, m.weights, joint=True), m.weights, update_graph(updates)
    )
    return step, [*m.arrays.values(), *momenta, *numbers]


def train(network, memory):
    step, arguments = training_step(network)
    executable = compile_step(step, Options(memory), cpu_device())
    frame, losses = Frame(executable, list(map(Tensor.of, arguments))), []
    for _ in range(40):
        frame.run()
        losses.append(frame.results.outputs[0].memory.item())
    return losses, executable.plan


def check(network):
    kept, plan = train(network, "keep")
    assert kept[-1] < kept[0] / 2
    with pytest.raises(BudgetError) as refusal:
        plan_step(training_step(network)[0], Options(1), cpu_device().kernel_cache(Options(1)))
    budget = (refusal.value.smallest_bytes + plan.peak_bytes) // 2
    tight, tight_plan = train(network, budget)
    assert tight_plan.peak_bytes <= budget < plan.peak_bytes
    assert tight[0] == kept[0]
    np.testing.assert_allclose(tight[:10], kept[:10], rtol=1e-3)
    assert "refold.mx" not in sys.modules


@pytest.mark.parametrize("network", ["convnet", "transformer"])
def test_a_network_learns_within_a_budget(network):
    subprocess.run([sys.executable, __file__, network], check=True)


if __name__ == "__main__":
    check(globals()[sys.argv[1]])
