"""What `prepare` promises of a model."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn
from torch_memory import floor_of, gradient_error
from torch_steps import Function, assert_same_call

import refold
from refold.torch import plan, prepare


def llama(**settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 100}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(num_hidden_layers=1, **sizes, **heads, **settings)
    return hf.LlamaForCausalLM(config).train()


def gpt2():
    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    config = hf.GPT2Config(vocab_size=100, n_positions=40, n_embd=32, n_layer=1, n_head=2, **rates)
    return hf.GPT2LMHeadModel(config).train()


def adapted():
    settings = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(llama(), settings)


def net():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(72, 4)
    return nn.Sequential(*layers)


def text(length, rows=2):
    mask = torch.arange(length) < torch.linspace(length // 2, length, rows)[:, None]
    tokens = torch.randint(1, 100, (rows, length), generator=torch.manual_seed(length)) * mask
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens - 100 * ~mask}


def assert_same_loss(ours, eager, batch):
    losses = [model(**batch).loss for model in (ours, eager)]
    for loss in losses:
        loss.backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-5)
    assert gradient_error(ours, eager) < 1e-3


@pytest.mark.parametrize("make", [llama, gpt2, adapted])
def test_language_models_train_at_their_floor(make):
    floor = floor_of(prepare(make(), memory=1), **text(24))
    model = prepare(make(), memory=floor)
    planned = plan(model, **text(24))
    assert planned.peak_bytes <= floor
    assert not planned.fallbacks
    names = {name for step in planned.steps for name in step.nodes}
    assert len(names & dict(model.named_modules()).keys()) >= 8
    assert_same_loss(model, make(), text(24))


def test_it_stays_the_users_model(tmp_path):
    model, eager = llama(tie_word_embeddings=True), llama(tie_word_embeddings=True)
    assert prepare(model) is model
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    assert_same_loss(model, eager, text(8))
    for each in (model, eager):
        each.lm_head.weight.data.mul_(2)
        each.model.norm.weight.requires_grad_(False)
    assert_same_loss(model, eager, text(8))  # and the gradients accumulate
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.lm_head.weight.data.zero_()
        assert twin(**text(8)).loss.item() == pytest.approx(torch.tensor(100.0).log().item())
    model.save_pretrained(tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    prompt = text(5, rows=1)["input_ids"]
    made = [each.eval().generate(prompt, max_new_tokens=4) for each in (model, loaded, eager)]
    assert made[0].tolist() == made[1].tolist() == made[2].tolist()


def test_every_output_has_its_value():
    expected = llama()(**text(8)).logits
    torch.testing.assert_close(prepare(llama())(**text(8)).logits, expected)
    torch.testing.assert_close(prepare(llama(), keep="logits")(**text(8)).logits, expected)
    torch.testing.assert_close(prepare(llama()).eval()(**text(8)).logits, expected)
    with pytest.raises(refold.Error, match="keep names 'logit', but the output has only loss, lo"):
        prepare(llama(), keep="logit")(**text(8))


def test_each_length_gives_eagers_loss():
    model, eager = prepare(gpt2()), gpt2()
    for length in (9, 40):  # which is the end of its table of positions
        assert_same_loss(model, eager, text(length))


@pytest.mark.parametrize("kernels", ["refold", "torch"])
def test_two_calls_before_a_backward_pass(kernels):
    model, eager, images = (
        prepare(net(), "1MiB", kernels=kernels),
        net(),
        torch.randn(2, 4, 3, 5, 5),
    )
    for each in (model, eager):
        loss = (each(images[0]) * each(images[1])).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert gradient_error(model, eager) < 1e-3
    torch.testing.assert_close(list(model.buffers()), list(eager.buffers()))


@pytest.mark.parametrize("kernels", ["refold", "torch"])
def test_a_refusal_changes_nothing_and_names_a_budget_that_works(kernels):
    model, images = prepare(net(), "1kB", kernels=kernels), torch.randn(4, 3, 5, 5)
    with pytest.raises(refold.BudgetError) as refusal:
        plan(model, images)
    torch.testing.assert_close(model.state_dict(), net().state_dict())
    assert_same_call(prepare(model, refusal.value.smallest_bytes, kernels=kernels), net(), images)


def test_a_large_weight_that_changes_before_backward_is_noticed():
    model = prepare(nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)))
    y = model(torch.randn(4, 512))
    with torch.no_grad():
        model[1].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_channels_last_weights_and_attributes_that_change():
    model, eager = (net().to(memory_format=torch.channels_last) for _ in range(2))
    assert_same_call(prepare(model), eager, images := torch.randn(4, 3, 5, 5))
    model[1].eps = eager[1].eps = 0.5
    assert_same_call(model, eager, images)
    assert_same_call(model.eval(), eager.eval(), images)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.round()

    @staticmethod
    def backward(ctx, dy):
        return -dy * ctx.saved_tensors[0].cos() * ctx.factor, None


def restrided(x):
    y = (x * 2).unsqueeze_(0).transpose_(1, 2)
    return y[0].clone().fill_diagonal_(0), torch.add(x.detach(), 1, out=torch.empty(0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Reversal.apply(x * 2, 3).exp(),
        lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x * 2, use_reentrant=False),
        lambda x: x * x.detach() + x[torch.arange(4) % 2 == 0].sum() * int(torch.ones(3).sum()),
        restrided,
    ],
)
def test_autograd_keeps_its_meaning(function):
    x = torch.randn(4, 4, requires_grad=True)
    assert_same_call(prepare(Function(function), "1MiB"), Function(function), x)


def test_an_unknown_operator_runs_in_pytorch_and_is_counted():
    def spectrum(x):
        return torch.fft.rfft(x.sin()).abs() + torch.linalg.pinv(x).sum()

    x, model = torch.randn(4, 64, requires_grad=True), prepare(Function(spectrum), "1MiB")
    assert_same_call(model, Function(spectrum), x)
    planned = plan(model, x)
    assert "aten._fft_r2c.default" in planned.fallbacks
    assert "fallbacks   aten." in str(planned)
    assert planned.peak_bytes - planned.arena_bytes > 4 * x.nbytes


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(IndexError, match="an index into an embedding is out of range"):
        prepare(nn.Embedding(5, 2))(torch.tensor([1, 5]))


def test_a_seed_gives_the_same_dropout_under_every_setting():
    def losses(memory):
        model = prepare(llama(attention_dropout=0.5), memory)
        batch = text(24)
        return [model(**batch).loss.item() for _ in range(2)]

    first, second = losses("keep")
    assert first != second
    assert losses("sublinear") == [first, second]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"kernels": "triton"}, "kernels is 'refold' or 'torch'"), ({"memory": "lots"}, "lots")],
)
def test_bad_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(refold.Error, match=message):
        prepare(net(), **arguments)


def test_the_backend_names_the_modules_under_an_adapter():
    shown = plan(prepare(adapted(), kernels="torch"), **text(8))
    names = {name.partition("/")[0] for step in shown.steps for name in step.nodes if "/" in name}
    assert "base_model.model.model.layers.0.mlp.up_proj.lora_B.default" in names
    assert names <= dict(adapted().named_modules()).keys()


def test_a_smaller_batch_fits_while_the_refused_one_is_still_referred_to():
    eager = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Tanh())
    model, x = prepare(copy.deepcopy(eager), "1MiB"), torch.randn(8192, 64)
    refused = model(x).square().mean()
    with pytest.raises(refold.BudgetError):
        refused.backward()
    for each in model, eager:
        each(x[:256].clone()).square().mean().backward()
    torch.testing.assert_close(model[0].weight.grad, eager[0].weight.grad, rtol=1e-3, atol=1e-5)


def test_what_a_plan_recorded_is_no_part_of_the_next_step():
    model, x, held = prepare(nn.Linear(64, 64), "1GiB"), torch.randn(512, 64), []

    def loss_of(x):
        held.append(model(x).square().mean())
        return held[-1]

    expected = plan(loss_of, x)
    loss_of(x.clone()).backward()
    assert refold.torch.last_plan(model).peak_bytes == expected.peak_bytes
