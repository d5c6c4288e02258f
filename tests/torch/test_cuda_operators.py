"""What PyTorch's operators become on CUDA, which tensors without data can show."""

import pytest
import torch
from torch.nn import functional as F

from refold.codegen.triton.kernels import BLAS_WORKSPACE, ring_bytes
from refold.runtime.reference import evaluate
from refold.torch import plan, prepare
from refold.torch.capture.calls import Given, Operand, capture
from refold.torch.capture.operators import mapped
from refold.torch.capture.recorder import Precision
from refold.torch.layouts import layout_of
from refold.torch.loading import host
from refold.torch.loading.weights import StoredWeight
from refold.torch.memories import array_from, tensor_from

aten, CUDA = torch.ops.aten, torch.device("cuda:0")


@pytest.fixture(autouse=True)
def without_a_driver(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
        monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
        monkeypatch.setattr("refold.runtime.devices._gpus", {})  # which later tests would wait for
        torch._C._ensureCUDADeviceGuardSet()


def on_cuda(op, *args, autocast=None, **kwargs):
    """Returns the results of the graph that the call has on CUDA, by the reference."""
    tensors = []
    template = mapped((args, kwargs), lambda x: tensors.append(x) or Given(len(tensors) - 1))
    operands = [Operand(layout_of(x, CUDA), False) for x in tensors]
    captured = capture(op, *template, operands, CUDA, Precision(frozenset(), autocast))
    assert not [node for node in captured.graph.nodes if getattr(node.op, "fallback", None)]
    results = evaluate(captured.graph, list(map(array_from, tensors)))
    return [tensor_from(y.copy()) for y in results[: len(captured.results)]]


@pytest.mark.parametrize("has_biases", [False, True])
def test_recurrent_cells(has_biases):
    x, hidden, cell = torch.randn(3, 2, 4)
    for op, state, gates in (aten.gru_cell, hidden, 3), (aten.lstm_cell, [hidden, cell], 4):
        weights = [*torch.randn(2, 4 * gates, 4), *torch.randn(2 * has_biases, 4 * gates)]
        expected = op(x, state, *weights)
        expected = [expected] if gates == 3 else list(expected)
        torch.testing.assert_close(on_cuda(op.default, x, state, *weights), expected)


def test_a_histogram_of_integers():
    """As a mixture counts the rows of each expert, with some rows for none."""
    chosen = torch.tensor([0, 3, 3, 7, 8, -1, 6, 7], dtype=torch.int32)
    (counts,) = on_cuda(aten.histc.default, chosen, 8, 0, 7)
    assert (counts.dtype, counts.tolist()) == (torch.int32, [1, 0, 0, 2, 0, 0, 1, 2])


def test_cudnn_s_grid_sampler():
    images, grid = torch.randn(1, 2, 4, 5), torch.randn(1, 3, 3, 2)
    expected = F.grid_sample(images, grid, align_corners=True)
    torch.testing.assert_close(on_cuda(aten.cudnn_grid_sampler.default, images, grid), [expected])


def test_autocast_reaches_inside_a_composite_operator():
    images, filters = torch.randn(2, 8, 6, 6).bfloat16(), torch.randn(8, 8, 3, 3)
    (y,) = on_cuda(aten.conv2d.padding, images, filters, None, [1], "same", autocast=torch.bfloat16)
    expected = F.conv2d(images, filters.bfloat16(), padding="same")
    torch.testing.assert_close(y, expected, rtol=2e-2, atol=1e-2)


def test_cross_entropy_is_float32_under_autocast():
    scores, labels = torch.randn(2, 8).bfloat16(), torch.zeros(2).long()
    found = on_cuda(aten.cross_entropy_loss.default, scores, labels, autocast=torch.bfloat16)
    torch.testing.assert_close(found, [F.cross_entropy(scores.float(), labels)])


def test_a_recurrent_layer_follows_autocast():
    layer, x = torch.nn.GRU(4, 4).requires_grad_(False), torch.randn(3, 2, 4)
    given = x, torch.zeros(1, 2, 4), list(layer.parameters()), True, 1, 0.0, False, False, False
    y, _ = on_cuda(aten.gru.input, *given, autocast=torch.bfloat16)
    torch.testing.assert_close(y, layer(x)[0].bfloat16(), rtol=0, atol=2e-2)


def test_16_bit_operators_round_once():
    x = torch.arange(1, 200).bfloat16()
    row, scores = torch.full((1, 768), 10.0).half(), torch.zeros(8192, 2).half()
    scores[:, 0] = -9
    for op, *args in [
        (aten.mul.Tensor, x, 0.9),
        (aten.div.Tensor, torch.full((1,), 1000.0).half(), 100_000),
        (aten.linalg_vector_norm.default, row),
        (aten.silu.default, x / 50),
        (aten.lerp.Scalar, x, x.flip(0), 0.3),
        (aten.cross_entropy_loss.default, scores, torch.zeros(8192).long()),
    ]:
        exact = op(*mapped(args, lambda x: x.float() if x.is_floating_point() else x))
        torch.testing.assert_close(on_cuda(op, *args), [exact.to(args[0].dtype)], rtol=0, atol=0)


def test_what_rounds_only_once_anyway_stays_in_16_bits():
    table, ids = layout_of(torch.ones(4, 4).bfloat16(), CUDA), layout_of(torch.ones(2).long(), CUDA)
    for op, layouts in (aten.embedding.default, (table, ids)), (aten.add.Tensor, (table, table)):
        operands = [Operand(layout, False) for layout in layouts]
        graph = capture(op, (Given(0), Given(1)), {}, operands, CUDA, Precision(frozenset())).graph
        assert "float32" not in {node.outputs[0].dtype.name for node in graph.nodes}


def test_a_stored_weight_that_moves_to_cuda_is_paged_there():
    """Its bytes stay on the host, and the step is planned for the GPU."""
    stack = torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False), torch.nn.Tanh())
    rows = torch.nn.Linear(256, 256, bias=False)
    for layer in stack[0], rows:
        layer.weight = host._on_the_host("weight", layer.weight.bfloat16())
        layer.to("cuda:0")
    assert (type(rows.weight), rows.weight.device) == (StoredWeight, CUDA)
    found = plan(prepare(stack, "1GiB"), rows.weight)
    assert found.paged_bytes == 2 * 256 * 256 * 2
    assert found.peak_bytes > BLAS_WORKSPACE + ring_bytes(interprets=False)
    assert not found.fallbacks
