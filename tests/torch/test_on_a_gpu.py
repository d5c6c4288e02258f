"""`prepare` and `train_step` with Refold's kernels on the GPU runtime."""

import copy
from types import MethodType

import pytest
import torch
import transformers as hf
from accelerate.utils import convert_outputs_to_fp32
from peft import LoraConfig, get_peft_model
from runtime.gpu.stand_ins import recordings
from torch import nn
from torch_steps import Function, outputs_and_gradients, recording_everything

import refold
from refold.mx.context import device_of
from refold.torch import memories, prepare, train_step
from refold.torch.prepared import PreparedModel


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


def test_loss_scaling_keeps_small_gradients(place):
    eager, x = nn.Linear(8, 8).to(place), torch.ones(4, 8, device=place)
    for model in (both := (prepare(copy.deepcopy(eager), "400MiB", kernels="refold"), eager)):
        with torch.autocast(place.type, torch.float16):
            loss = model(x).float().sum() * 1e-8
        torch.amp.GradScaler(place.type).scale(loss).backward()
    torch.testing.assert_close(*[model.weight.grad for model in both], rtol=1e-2, atol=0)


def test_an_operator_left_to_pytorch_gets_the_device_s_own_bfloat16(place):
    eager = Function(lambda x: (x * torch.tensor(3.0, dtype=x.dtype)).cummax(0).values)
    ours = prepare(copy.deepcopy(eager), kernels="refold")
    x = torch.randn(5, 3, device=place, dtype=torch.bfloat16, requires_grad=True)
    with recording_everything():
        found = [outputs_and_gradients(model, [x], {}) for model in (ours, eager)]
    torch.testing.assert_close(*found, rtol=2e-2, atol=2e-2)
    assert refold.torch.last_plan(ours).fallbacks


def test_python_reads_a_tensor_that_is_on_the_device(place):
    """As vision-language models read the sizes of their pictures."""

    def function(x, sizes):
        return torch.cat([part.softmax(0) for part in x.split(sizes.tolist())])

    x, sizes = torch.randn(5, device=place, requires_grad=True), torch.tensor([2, 3], device=place)
    with recording_everything():
        found = prepare(Function(function), kernels="refold")(x, sizes)
    torch.testing.assert_close(found, function(x, sizes))


def test_pytorch_s_kernels_take_a_forward_that_a_trainer_has_wrapped(monkeypatch):
    """A trainer moves the model to the GPU, and adds autocast, after it has been prepared."""
    eager, x = nn.Linear(4, 4), torch.randn(2, 4)
    ours = prepare(copy.deepcopy(eager), "1MiB")
    monkeypatch.setattr(PreparedModel, "is_on_a_gpu", True)
    for model in ours, eager:
        narrowed = torch.autocast("cpu", torch.bfloat16)(model.forward.__func__)
        model.forward = MethodType(convert_outputs_to_fp32(narrowed), model)
    torch.testing.assert_close(ours(x), eager(x))


def test_a_replica_that_would_call_the_original_is_refused():
    replica = prepare(nn.Linear(2, 2), kernels="torch")._replicate_for_data_parallel()
    with pytest.raises(refold.Error, match="torchrun"):
        replica(torch.ones(1, 2))


def test_lengths_share_plans_but_little_padding_is_computed(place):
    model = prepare(nn.Linear(4, 16).to(place), "keep", kernels="refold")
    lengths = [1001, 700, 131, 907, 650, 121, 803, 499, 141, 1013, 555]
    plans = [refold.torch.plan(model, torch.empty(2, n, 4, device=place)) for n in lengths]
    peaks = sorted({x.peak_bytes for x in plans})
    assert [peaks.index(x.peak_bytes) for x in plans] == [2, 2, 0, 2, 1, 0, 2, 1, 0, 2, 1]
