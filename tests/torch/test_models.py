"""Whole models at their floors: eager PyTorch's gradients, in the memory that was planned."""

from copy import deepcopy

import pytest
import torch
import transformers
import workloads_torch as networks
from torch import nn
from torch_memory import gradient_error, peak_of

import refold
import refold.torch

SMALL = {
    "resnet": lambda: networks.ResNet(8, 48, width=8, stages=(1, 1)),
    "concat_split": lambda: networks.ConcatSplit(4, 48, layers=4),
    "lstm_attention": lambda: networks.LstmAttention(16, 24, steps=3, width=32, words=50),
    "transformer": lambda: networks.Transformer(4, 64, width=32, heads=4, layers=2, words=200),
    "densenet": lambda: networks.DenseNet(8, 48, growth=4, stages=(2, 1)),
}


def at_the_floor(model, *inputs, **named):
    """Without tracing twice, which is most of the time that these tests take."""
    ours = torch.compile(model, backend="refold", fullgraph=True, dynamic=False)
    with refold.options(memory="keep"):
        kept = refold.torch.plan(ours, *inputs, **named)
    with refold.options(memory=1), pytest.raises(refold.BudgetError) as refused:
        refold.torch.plan(ours, *inputs, **named)
    with refold.options(memory=refused.value.smallest_bytes):
        plan = refold.torch.plan(ours, *inputs, **named)
    assert plan.peak_bytes <= refused.value.smallest_bytes < kept.peak_bytes
    assert plan.recomputed
    return ours, plan


def assert_matches_eager(model, *inputs, loss=lambda output: output, **named):
    def step(function):
        torch.manual_seed(1)
        output = function(*inputs, **named)
        loss(output).backward()
        results.append((loss(output).item(), torch.rand(1).item()))

    reference, results = deepcopy(model), []
    ours, plan = at_the_floor(model, *inputs, **named)
    step(reference)
    peak = peak_of(lambda: step(ours), model, *inputs, *filter(torch.is_tensor, named.values()))
    assert peak == pytest.approx(plan.peak_bytes, rel=0.03)
    assert results[1] == pytest.approx(results[0], rel=1e-5)
    assert gradient_error(model, reference) < 1e-3
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))


@pytest.mark.parametrize("name", SMALL)
def test_workloads(name):
    model = SMALL[name]()
    assert_matches_eager(model, *model.batch())


def test_gpt2_with_dropout_tied_weights_and_a_cache():
    sizes = {"n_layer": 1, "n_embd": 32, "n_head": 2, "n_positions": 64, "vocab_size": 300}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(300, (4, 64))
    assert_matches_eager(model, tokens, labels=tokens, loss=lambda output: output.loss)


def test_bert_with_padding_and_ignored_labels():
    config = transformers.BertConfig(
        vocab_size=200,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    tokens = torch.randint(8, (4, 64))
    named = {"attention_mask": tokens != 0, "labels": tokens.masked_fill(tokens > 4, -100)}
    model = transformers.BertForMaskedLM(config)
    assert_matches_eager(model, tokens, **named, loss=lambda output: output.loss)


def test_fused_attention_is_recomputed_when_it_draws_nothing():
    layer = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True)
    model = nn.Sequential(layer, deepcopy(layer), nn.Linear(32, 1))
    x = torch.randn(8, 64, 32)
    assert_matches_eager(model, x, loss=lambda y: y.square().mean())


@pytest.mark.slow
def test_the_peak_follows_the_budget():
    model = networks.ConcatSplit(4, 64, layers=9)
    inputs = model.batch()
    ours, plan = at_the_floor(model, *inputs)
    floor = plan.peak_bytes
    with refold.options(memory="keep"):
        kept = refold.torch.plan(ours, *inputs).peak_bytes
    peaks = []
    for budget in range(floor, kept + 1, (kept - floor) // 4):
        model.zero_grad()
        with refold.options(memory=budget):
            peaks.append(peak_of(lambda: ours(*inputs).backward(), model, *inputs))
        assert 0.9 * budget <= peaks[-1] <= budget
    assert peaks == sorted(set(peaks))
