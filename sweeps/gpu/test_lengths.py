"""On the GPU runtime, too, sizes that keep changing share a few plans."""

import copy

import numpy as np
import torch
import transformers as hf
from mx.test_lengths import plans, trained, twins  # noqa: F401
from runtime.gpu.decoders import loss_and_gradient, ragged
from torch import nn
from torch_steps import Function, outputs_and_gradients, recording_everything

from refold import mx
from refold.torch import last_plan, prepare


def assert_same_calls(eager, shapes, place):
    """The reference is in float64, which cuDNN does not round to TF32."""
    ours = prepare(copy.deepcopy(eager).to(place), kernels="refold")
    eager.to(place, torch.float64)
    for shape in shapes:
        x = torch.randn(shape, device=place, requires_grad=True)
        with recording_everything():
            found = outputs_and_gradients(ours, [x], {})
        expected = outputs_and_gradients(eager, [x.detach().double().requires_grad_()], {})
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_dtype=False)
    return last_plan(ours)


def test_a_mixture_of_experts(place, plans):  # noqa: F811
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 256}
    config = hf.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    eager = hf.MixtralForCausalLM(config).to(place)
    ours = prepare(copy.deepcopy(eager), kernels="refold")
    for lengths in (67, 30), (20, 59):
        batch = ragged(lengths, place)
        found = [loss_and_gradient(model, batch) for model in (ours, eager)]
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)
    assert len(plans) == 1
    assert not last_plan(ours).fallbacks


def test_pictures(place, plans):  # noqa: F811
    layers = nn.Conv2d(8, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Tanh(), nn.AvgPool2d(3, 2, 1)
    sides = (20, 24), (23, 11), (22, 27), (19, 23)
    assert_same_calls(nn.Sequential(*layers), [(2, 8, *pair) for pair in sides], place)
    assert len(plans) < 2 * len(sides)  # one for the outputs, and one for the gradients


def test_a_recurrent_layer(place):
    assert_same_calls(nn.LSTM(3, 4, batch_first=True), [(2, n, 3) for n in (67, 57)], place)


def test_an_operator_left_to_pytorch(place):
    model = Function(lambda x: torch.logcumsumexp(x * 2, 1).cummax(1).values.tanh())
    assert assert_same_calls(model, [(2, n) for n in (6, 10, 14, 12)], place).fallbacks


def test_a_hybridized_block(gpu, plans):  # noqa: F811
    plain, hybrid = twins()
    hybrid.collect_params().reset_ctx(gpu)
    hybrid.hybridize()
    count = 0
    for length in 67, 57:
        x = mx.nd.random.normal(shape=(2, length, 5))
        batches = x, x.as_in_context(gpu)
        for batch in batches:
            batch.attach_grad()
        expected, before = trained(plain, batches[:1], True), len(plans)
        actual = trained(hybrid, batches[1:], True)
        count += len(plans) - before
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)
    assert count == 1
