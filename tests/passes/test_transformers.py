"""What the passes make of attention, adapters and products that are concatenated."""

import numpy as np
import pytest
from native import (
    assert_close,
    assert_matches_reference,
    draw,
    graph_of,
    inference_step,
    kernels_of,
    planned,
    run_step,
    training_step,
)

from refold import BudgetError, mx
from refold.ir.attention import Attention
from refold.ir.composites import Softmax
from refold.ir.constants import constant
from refold.ir.contractions import matmul, swap_last
from refold.ir.dtypes import INT32
from refold.ir.elementwise import exp, select, tanh
from refold.ir.factorizations import diagonal_numbers
from refold.ir.reductions import reduce_mean
from refold.ir.step import Step
from refold.ir.views import concat, iota, reshape
from refold.mx.context import device_of
from refold.ops.activations import gelu
from refold.ops.attention import attention
from refold.ops.indexing import embedding
from refold.ops.products import grouped_product, linear
from refold.passes.attention.recognise import recognise_attention
from refold.passes.simplify import simplify
from refold.runtime.devices import cpu_device
from refold.runtime.reference import evaluate
from refold.settings import Options
from refold.train.steps import with_gradients


def spelled_out(before=lambda x: x, after=lambda x: x):
    return lambda q, k, v: matmul(after(Softmax(2)(before(matmul(q, swap_last(k))))), v)


def is_recognised(function):
    graph = recognise_attention(simplify(graph_of(function, *[(2, 40, 8)] * 3)))
    return any(isinstance(node.op, Attention) for node in graph.nodes)


def test_only_attention_is_taken_for_it():
    assert is_recognised(spelled_out(lambda x: tanh(x / 3) - 1, lambda x: x * 2))
    assert not is_recognised(spelled_out(before=exp))
    assert not is_recognised(spelled_out(before=lambda x: x + x))
    assert not is_recognised(spelled_out(after=lambda x: x + 1))
    assert not is_recognised(
        lambda q, k, v: (matmul(p := Softmax(2)(matmul(q, swap_last(k))), v), p)
    )


@pytest.mark.parametrize("filler", [-np.inf, np.finfo("float32").min, -1e9, -30])
def test_skipping_tiles_changes_no_result(filler):
    """The first queries see no key at all."""

    def masked(x):
        return select(diagonal_numbers(200, 200) < -70, x, filler)

    graph = graph_of(spelled_out(masked), *[(1, 200, 8)] * 3)
    arguments = [draw(np.random.default_rng(n), x.type) for n, x in enumerate(graph.parameters)]
    assert_close(run_step(inference_step(graph), arguments)[0], evaluate(graph, arguments))


def test_the_memory_of_attention_grows_with_the_length():
    def peak(length):
        shapes = (1, 4, length, 16), *[(1, 2, length, 16)] * 2
        graph = graph_of(lambda q, k, v: attention(q, k, v, causal=True), *shapes)
        return planned(training_step(graph)).peak_bytes

    assert peak(32768) < 4.1 * peak(8192) < 80 * 2**20


def test_mxnet_attention_is_rewritten():
    q, k, v = (mx.sym.Variable(name, shape=(4, 4096, 16)) for name in "qkv")
    weights = mx.sym.softmax(mx.sym.batch_dot(q, k, transpose_b=True) / 4)
    executor = mx.sym.batch_dot(mx.sym.Dropout(weights, p=0.1), v).simple_bind(mx.cpu())
    assert executor.plan.peak_bytes < 4096 * 4096


def block(x, w, up, down):
    heads = reshape(linear(x, w), (x.shape[0], 1, *x.shape[1:]))
    x = x + reshape(attention(heads, heads * 2, heads * 3, causal=True), x.shape)
    y = linear(gelu(linear(x, up)), down)
    return reduce_mean(y * y, range(3))


@pytest.mark.parametrize("rows", [1, 2])
def test_long_rows_stream_along_their_tokens(rows):
    graph = graph_of(block, (rows, 1024, 16), (16, 16), (2048, 16), (16, 2048))
    step = with_gradients(Step.forward(graph), [1, 2, 3], joint=True)
    with pytest.raises(BudgetError) as refusal:
        planned(step, memory=1)
    floor = refusal.value.smallest_bytes
    assert floor < 1024 * 2048 * 4 / 2  # of one row's hidden layer
    arguments = [draw(np.random.default_rng(n), x.type) / 4 for n, x in enumerate(graph.parameters)]
    (loss, gradients, _), (kept, expected, _) = (
        run_step(step, arguments, memory=memory) for memory in (floor, "keep")
    )
    assert loss == kept
    assert_close(gradients, expected)


def kernels(function, *shapes):
    options, step = Options(memory="keep"), Step.forward(graph_of(function, *shapes))
    return list(kernels_of(step, options, cpu_device().kernel_cache(options)))


def test_an_adapter_is_the_epilogue_of_its_frozen_product():
    def adapted(x, w, a, b):
        return linear(x, w) + linear(linear(x, a), b) * 2

    assert len(kernels(adapted, (256, 128), (192, 128), (8, 128), (192, 8))) == 2


def test_products_are_written_into_their_concatenation():
    def joined(x, a, b):
        return concat([matmul(x, a), x, tanh(matmul(x, b))], 1)

    graph = graph_of(joined, (1020, 48), (48, 128), (48, 100))
    assert_matches_reference(graph)
    assert planned(Step.forward(graph)).arena_bytes < 1020 * 100 * 4


def test_a_tied_embedding_has_one_gradient():
    def tied(table):
        rows = embedding(table, iota((12,), INT32) * 7 / 9)
        return reduce_mean(tanh(linear(rows, table)), [1])

    plan = assert_matches_reference(graph_of(tied, (4096, 256)))
    assert plan.arena_bytes < 4096 * 256 * 4 / 2


def test_a_gpu_multiplies_groups_of_very_unequal_sizes(gpu):
    ends = np.array([3, 3, 11, 12, 75], "int32")
    graph = graph_of(lambda a, b: grouped_product(a, b, constant(ends)), (77, 40), (5, 40, 70))
    assert_matches_reference(graph, device=device_of(gpu))
