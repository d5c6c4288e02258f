"""One picture that does not fit, in both front ends."""

from copy import deepcopy

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import refold
import refold.torch
from refold import mx

ROWS, COLUMNS, CHANNELS = 1030, 128, 16
ONE_MAP = ROWS * COLUMNS * CHANNELS * 4


def test_a_prepared_model_trains_through_live_statistics_in_less_than_one_map():
    torch.manual_seed(0)
    first = nn.Conv2d(1, CHANNELS, 3, padding=1, bias=False)
    last = nn.Conv2d(CHANNELS, 2, 3, padding=1)
    model = nn.Sequential(first, nn.BatchNorm2d(CHANNELS), nn.Tanh(), last)
    eager = deepcopy(model).double()
    x, labels = torch.randn(1, 1, ROWS, COLUMNS), torch.randint(2, (1, ROWS, COLUMNS))
    refold.torch.prepare(model, ONE_MAP)
    losses = []
    for each, picture in (model, x), (eager, x.double()):
        losses.append(functional.cross_entropy(each(picture), labels))
        losses[-1].backward()
    assert any(loop.tiled for loop in refold.torch.last_plan(model).streamed)
    assert labels.untyped_storage().resizable()  # or else the next step would copy them
    ours, theirs = (
        [loss.detach(), *[x.grad for x in each.parameters()], *each.buffers()]
        for loss, each in zip(losses, (model, eager), strict=True)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6, check_dtype=False)


def test_a_symbol_infers_in_less_than_one_map():
    net = mx.sym.Convolution(mx.sym.var("data"), kernel=(3, 3), num_filter=CHANNELS)
    net = mx.sym.Convolution(mx.sym.relu(net), kernel=(3, 3), stride=(2, 2), num_filter=2)
    shapes, rng = net.infer_shape(data=(1, 1, ROWS, COLUMNS))[0], np.random.default_rng(0)
    arguments, outputs = [mx.nd.array(rng.standard_normal(shape)) for shape in shapes], []
    for memory in "keep", ONE_MAP // 2:
        with refold.options(memory=memory):
            executor = net.bind(mx.cpu(), arguments)
            outputs.append(executor.forward()[0].asnumpy())
    assert any(loop.tiled for loop in executor.plan.streamed)
    np.testing.assert_array_equal(*outputs)
