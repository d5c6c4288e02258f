"""`prepare` and `train_step` with Refold's kernels on the GPU runtime."""

import copy

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from runtime.gpu.stand_ins import recordings
from torch import nn
from torch_steps import outputs_and_gradients

from refold.mx.context import device_of
from refold.torch import memories, prepare, train_step


@pytest.fixture
def place(gpu, monkeypatch):
    """PyTorch's device. Under the interpreter, CPU tensors count as a GPU's."""
    if (device := device_of(gpu).device).type == "cpu":
        monkeypatch.setattr(memories, "is_gpu", lambda _: True)
    return device


def test_a_prepared_network_gives_eager_s_gradients_and_statistics(place):
    convolution = nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    eager = nn.Sequential(*convolution, nn.Flatten(), nn.Linear(32, 3)).to(place)
    eager.double()  # which cuDNN does not round to TF32
    ours = prepare(copy.deepcopy(eager).float(), kernels="refold")
    for _ in range(3):
        x = torch.randn(2, 8, 6, 6, device=place)
        found = outputs_and_gradients(ours, [x], {}), outputs_and_gradients(eager, [x.double()], {})
        torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)])
def test_adapters_on_a_language_model_train_as_in_eager(dtype, tolerance, place):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 40}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, use_cache=False)
    adapters = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    eager = get_peft_model(hf.LlamaForCausalLM(config).to(dtype), adapters).to(place)
    ours, tokens = copy.deepcopy(eager), torch.randint(40, (1, 32), device=place)
    mine, theirs = (torch.optim.SGD(x.parameters(), 0.5) for x in (ours, eager))
    step = train_step(ours, mine, "200MiB", loss=lambda model, x: model(x, labels=x).loss)
    for _ in range(2):
        (expected := eager(tokens, labels=tokens).loss).backward()
        theirs.step(), theirs.zero_grad()
        torch.testing.assert_close(step(tokens), expected, rtol=tolerance, atol=0)
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=0, atol=tolerance)


def test_a_recorded_step_follows_the_learning_rate(place, gpu, monkeypatch):
    made = recordings(device_of(gpu), monkeypatch)
    eager = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)).to(place)
    ours, x = copy.deepcopy(eager), torch.randn(4, 8, device=place)
    mine, theirs = (torch.optim.AdamW(model.parameters(), eps=1e-4) for model in (ours, eager))
    step = train_step(ours, mine, loss=lambda model, x: model(x).square().mean())
    if place.type == "cpu":  # whose allocator, unlike CUDA's, does not hand the same place back
        results = {}
        monkeypatch.setattr(
            "refold.torch.recording.running.empty",
            lambda type, device: results.setdefault(type, memories.empty(type, device)),
        )
    for rate in 0.1, 0.02, 0.05, 0.01, 0.03, 0.02:
        mine.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = rate
        step(x)
        eager(x).square().mean().backward()
        theirs.step(), theirs.zero_grad()
    torch.testing.assert_close(ours.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)
    assert 1 <= len(made) <= 2
