"""`kernels="torch"`, which is what `prepare` takes on a GPU unless it is told otherwise."""

import copy

import pytest
import torch
import transformers as hf
from runtime.gpu.decoders import loss_and_gradient, with_adapters
from torch import nn
from torch_memory import allocations, floor_of, gradient_error

from refold.mx.context import device_of
from refold.torch import plan, prepare


@pytest.fixture
def place(gpu):
    """No kernel of Refold's runs here, so without a GPU this is simply the CPU."""
    torch.compiler.reset()
    torch.manual_seed(0)
    return device_of(gpu).device


def within_a_budget(eager, place, *inputs, **named):
    """Returns a prepared copy, whose size is halfway from the floor to what `keep` needs."""

    def prepared(memory):
        return prepare(
            copy.deepcopy(eager), memory, kernels=None if place.type == "cuda" else "torch"
        )

    floor = floor_of(prepared(1), *inputs, **named)
    size = (floor + plan(prepared("keep"), *inputs, **named).peak_bytes) // 2
    found = plan(ours := prepared(size), *inputs, **named)
    assert found.recomputed
    return ours, found


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_decoder_with_adapters(dtype, place, note_peak):
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "vocab_size": 64}
    config = hf.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    eager = with_adapters(hf.LlamaForCausalLM(config).to(dtype)).to(place)
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(64, (4, 128), device=place))
    ours, planned = within_a_budget(eager, place, **batch)
    (loss, gradient), (true_loss, true) = (loss_and_gradient(x, batch) for x in (ours, eager))
    tolerance = 1e-3 if dtype is torch.float32 else 5e-2
    assert loss == pytest.approx(true_loss, rel=tolerance)
    assert (gradient - true).norm() < tolerance * true.norm()
    with allocations(place) as peak:
        ours(**batch).loss.backward()
    note_peak(peak[0], planned)
    assert peak[0] <= planned.peak_bytes


def test_convolutions_with_running_statistics(place, note_peak):
    def block():
        return nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.Tanh()

    layers = [layer for _ in range(6) for layer in block()]
    eager = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).to(place)
    x = torch.randn(8, 8, 32, 32, device=place)
    ours, planned = within_a_budget(eager, place, x)
    for model in ours, eager:
        for _ in range(2):
            model.zero_grad()
            with allocations(place) as peak:
                model(x).exp().sum().backward()
        if model is ours:
            note_peak(measured := peak[0], planned)
    assert gradient_error(ours, eager) < 1e-2
    torch.testing.assert_close(list(ours.buffers()), list(eager.buffers()), rtol=1e-3, atol=1e-3)
    assert measured <= planned.peak_bytes
