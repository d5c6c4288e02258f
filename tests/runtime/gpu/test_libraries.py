"""What the GPU runtime asks of ATen."""

from functools import partial

import numpy as np
import pytest
import torch
from native import assert_matches_reference, graph_of, training_step
from numpy.testing import assert_array_equal
from runtime.gpu.sm90 import stages_of
from samples import window

from refold import mx
from refold.codegen.triton.stages import LibraryProduct
from refold.ir.contractions import Conv
from refold.mx.context import device_of
from refold.report.findings import Findings
from refold.runtime import device_array
from refold.runtime.gpu import aten

S, X = mx.sym, mx.sym.Variable("x")


def test_a_sort_stays_on_the_device(gpu, monkeypatch):
    x = np.array([[3, np.nan, -0.0, 3, 0, -np.inf], [1, 1, 2, 0, 7, 2]])
    net = S.Group([S.topk(X, k=3, ret_typ="indices"), S.argsort(X), S.sort(X, axis=0)])
    ours, theirs = (net.bind(at, [mx.nd.array(x, at)]) for at in (gpu, mx.cpu()))
    with monkeypatch.context() as patch:
        patch.setattr(device_array.DeviceArray, "__array__", None)
        ours.forward()
    for pair in zip(ours.outputs, theirs.forward(), strict=True):
        assert_array_equal(*[y.asnumpy() for y in pair])


def test_everything_in_the_arena_is_aligned_for_an_engine(gpu):
    net = S.sum(S.FullyConnected(S.tanh(S.FullyConnected(X, num_hidden=7)), num_hidden=3))
    tensors = Findings(net.simple_bind(gpu, x=(5, 3)).plan).trace.tensors
    offsets = {x.offset for x in tensors if x.offset}
    assert offsets
    assert not any(offset % 256 for offset in offsets)


@pytest.mark.parametrize("name", aten._WIDE_SUMS)
@pytest.mark.parametrize("theirs", [True, False])
def test_half_products_sum_in_float32_and_pytorch_keeps_its_settings(
    name, theirs, gpu, monkeypatch, request
):
    def spy(*given, **named):
        seen.append(getattr(blas, name))
        return real(*given, **named)

    blas, seen, real = torch.backends.cuda.matmul, [], torch.mm
    monkeypatch.setattr(torch, "mm", spy)
    request.addfinalizer(partial(setattr, blas, name, getattr(blas, name)))
    setattr(blas, name, theirs)
    S.dot(X, X).bind(gpu, [mx.nd.ones((32, 32), gpu, "float16")]).forward()
    assert (seen, getattr(blas, name)) == ([False], theirs)


@pytest.mark.parametrize("tf32", [False, True])
def test_a_convolution_writes_straight_into_its_place(tf32, gpu, monkeypatch):
    """Here the operator has its real signature, and a CPU kernel that this test provides."""

    def on_the_cpu(x, weights, padding, stride, dilation, groups, *method, out):
        assert method == (False, True, tf32)
        return out.copy_(torch.conv2d(x, weights, None, stride, padding, dilation, groups))

    on_a_device = mx.context.num_gpus() > 0
    graph = graph_of(Conv(window((3, 2), 2, before=1, after=1)), (2, 8, 7, 8), (9, 8, 3, 2))
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not on_a_device:
            library.impl("cudnn_convolution.out", on_the_cpu, "CPU")
            monkeypatch.setattr(aten, "_has_cudnn", lambda _: True)
            monkeypatch.setattr(aten, "_run_with_planned_workspace", lambda *given: given[-1]())
        monkeypatch.setattr(torch.ops.aten, "convolution", None)
        slack = 200 if on_a_device and tf32 else 1
        assert_matches_reference(graph, None, slack, device=device_of(gpu), tf32=tf32)


@pytest.mark.parametrize(
    ("taps", "kinds"),
    [
        (window((1, 1)), {"MatMul"}),
        (window((1,)), {"MatMul"}),
        (window((3, 2), dilation=(1, 2), before=1), {"Conv", "ConvWeightGradient"}),
        (window((1, 1), before=1), {"Conv", "ConvDataGradient", "ConvWeightGradient"}),
    ],
)
def test_convolutions_avoid_the_calls_whose_results_are_copied(taps, kinds, gpu):
    graph = graph_of(Conv(taps), (2, 8, 5, 6)[: 2 + len(taps.size)], (9, 8, *taps.size))
    stages = stages_of([training_step(graph)], tf32=True)
    assert {stage.kind for stage in stages if isinstance(stage, LibraryProduct)} == kinds
    slack = 200 if mx.context.num_gpus() else 1
    assert_matches_reference(graph, None, slack, device=device_of(gpu), tf32=True)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_and_its_uploads_never_wait_for_the_device():
    net = S.topk(S.FullyConnected(S.Dropout(X), num_hidden=8), k=2)
    executor = net.simple_bind(mx.gpu(), "null", x=(4, 8))
    for _ in range(3):
        executor.forward(True, x=np.ones((4, 8)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert executor.forward(True, x=np.ones((4, 8)))[0].shape == (4, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
