"""Sizes that keep changing share a few plans, and give eager's results."""

import copy
import gc
import random

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch_steps import Function, outputs_and_gradients, recording_everything

import refold
import refold.torch
from refold.compiler import function
from refold.extents import families


@pytest.fixture
def plans(monkeypatch):
    """A list that gains an item for each step that is planned."""
    made, plan = [], function.recall_or_plan
    monkeypatch.setattr(function, "recall_or_plan", lambda *given: made.append(0) or plan(*given))
    return made


def pair(model, memory=None):
    return refold.torch.prepare(copy.deepcopy(model), memory), model


def step(model, loss_of, reads_first=False):
    loss = loss_of(model)
    early = loss.item() if reads_first else None
    loss.backward()
    found = [loss.detach(), early, [x.grad for x in model.parameters()], list(model.buffers())]
    model.zero_grad()
    return found


def assert_same_step(models, loss_of, reads_first=False):
    seed, found = random.getrandbits(32), []
    for model in models:
        torch.manual_seed(seed)
        found.append(step(model, loss_of, reads_first))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-5)


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 50}
    config = hf.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    return hf.LlamaForCausalLM(config)


def text(rows, length):
    mask = torch.arange(length) < torch.tensor([length, *[length // 2] * (rows - 1)])[:, None]
    ids = torch.randint(50, mask.shape)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


@pytest.mark.parametrize("reads_first", [False, True])
def test_text_of_any_length_has_one_plan(plans, reads_first):
    models = pair(llama())
    for length in (101, 230, 33, 7, 128, 256):
        batch = text(3, length)
        assert_same_step(models, lambda model: model(**batch).loss, reads_first)  # noqa: B023
    assert len(plans) == 1 + reads_first  # the first early read knows of no backward pass


def test_a_buffer_for_all_the_tokens_costs_no_second_plan(plans):
    """As in a language model's fused head, which fills one a piece at a time."""

    def function(x):
        rows = x[:, :-1].flatten(0, 1)
        largest = torch.empty(len(rows))
        largest[:] = rows.detach().amax(1)
        return (rows - largest[:, None]).exp().sum()

    models = pair(nn.Sequential(nn.Linear(4, 40), Function(function)))
    for length in 213, 281, 187:  # 4 * 212 is a round number
        x = torch.randn(4, length, 4)
        assert_same_step(models, lambda model: model(x))  # noqa: B023
    assert len(plans) == 1


def test_a_last_short_batch_costs_one_plan_for_every_length(plans):
    models = pair(llama())
    for rows, length in (4, 67), (4, 90), (3, 75), (2, 41), (4, 120):
        batch = text(rows, length)
        assert_same_step(models, lambda model: model(**batch).loss)  # noqa: B023
    assert len(plans) == 2


def test_a_mixture_of_experts_has_one_plan(plans):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50}
    config = hf.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    models = pair(hf.MixtralForCausalLM(config))
    for length in (67, 110, 41):
        batch = text(2, length)
        assert_same_step(models, lambda model: model(**batch).loss)  # noqa: B023
    assert len(plans) == 1
    assert not refold.torch.last_plan(models[0]).fallbacks


@pytest.mark.slow
def test_pictures_of_any_size_update_the_same_statistics(plans):
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    models = pair(nn.Sequential(*layers, nn.Conv2d(4, 4, 3), nn.GroupNorm(2, 4), *head))
    for sides in (40, 44), (43, 31), (38, 47), (21, 22), (35, 40):
        x = torch.randn(2, 3, *sides)
        assert_same_step(models, lambda model: model(x).square().mean())  # noqa: B023
    assert len(plans) == families.MOST_EXACT + 1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(3, 4, bidirectional=True, batch_first=True)

    def forward(self, x):
        y, (_, cell) = self.layers(x)
        return y[:, -1].sum() + y.mean() + cell.square().sum()


def test_a_recurrent_layer_runs_as_many_trips_as_there_are_steps(plans):
    models = pair(Recurrent())
    for length in (67, 99, 13):
        x = torch.randn(2, length, 3)
        assert_same_step(models, lambda model: model(x))  # noqa: B023
    assert len(plans) == 1


def test_speech_with_dropped_layers_has_one_plan(plans):
    still = {f"{name}_dropout": 0.0 for name in ("hidden", "activation", "attention", "final")}
    config = hf.Wav2Vec2Config(
        **still,
        **{"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16},
        **{"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 4)},
        **{"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        **{"num_hidden_layers": 6, "layerdrop": 0.5, "mask_time_prob": 0.0},
    )
    models, dice = pair(hf.Wav2Vec2ForCTC(config)), random.Random(0)
    for kept in "101101", "111111", "011100", "110111":
        audio, labels = torch.randn(2, dice.randrange(1101, 1500, 20)), torch.randint(1, 32, (2, 5))

        def loss_of(model):
            draws = iter(torch.tensor(float(digit)) for digit in kept)  # noqa: B023
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(torch, "rand", lambda _: next(draws))
                return model(audio, labels=labels).loss / 100  # noqa: B023

        assert_same_step(models, loss_of)
    assert len(plans) == 1


def test_an_operator_left_to_pytorch_sees_the_true_tensors(plans):
    ours, eager = pair(Function(lambda x: torch.fft.irfft(torch.fft.rfft(x) ** 2).cumprod(1)))
    for length in (6, 10, 14, 12, 8):
        x = torch.randn(2, length, requires_grad=True)
        with recording_everything():
            actual, expected = (outputs_and_gradients(model, [x], {}) for model in (ours, eager))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_dropout_does_not_depend_on_the_bound():
    model, x = nn.Sequential(nn.Linear(4, 300), nn.Dropout(0.5)), torch.randn(2, 71, 4)
    first, second = (refold.torch.prepare(copy.deepcopy(model)) for _ in range(2))
    second(torch.randn(2, 301, 4)).tolist()
    found = []
    for model in first, second:
        torch.manual_seed(0)
        found.append(model(x).tolist())
    assert found[0] == found[1]


def test_a_bad_index_is_told_the_true_range():
    model = refold.torch.prepare(Function(lambda x, at: (x * 2)[:, (at + x[0, 0]).long()]))
    with recording_everything():
        assert model(torch.zeros(2, 101), torch.tensor([100.0])).tolist() == [[0], [0]]
        with pytest.raises(IndexError, match="from -70 to 69"):
            model(torch.zeros(2, 70), torch.tensor([100.0])).tolist()


def mlp():
    return nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 8))


def test_a_length_that_stays_gets_a_plan_of_its_own():
    model, x, peaks = refold.torch.prepare(mlp(), "keep"), torch.randn(4, 101, 8), []
    for _ in range(families.PATIENCE + 2):
        model(x).sum().backward()
        peaks.append(refold.torch.last_plan(model).peak_bytes)
        model.zero_grad()
        with torch.no_grad():
            model[0].weight += 0  # an update, after which `last_plan` starts afresh
    assert len(set(peaks)) == 2
    assert peaks[-1] < peaks[0] / 2


def test_a_size_that_only_the_true_length_fits_is_accepted():
    x = torch.randn(4, 1001, 8, requires_grad=False)
    with pytest.raises(refold.BudgetError) as refusal:
        refold.torch.prepare(mlp(), 1)(x).square().mean().backward()
    models = pair(mlp(), refusal.value.smallest_bytes)
    assert_same_step(models, lambda model: model(x).square().mean())


@pytest.mark.slow
def test_many_lengths_leave_little_behind(plans, monkeypatch):
    monkeypatch.setattr("refold.torch.recording.operations.MOST_OPERATIONS", 32)
    monkeypatch.setattr("refold.torch.layouts.MOST_LAYOUTS", 128)
    model, counts = refold.torch.prepare(mlp()), []
    lengths = list(range(2, 400))
    random.Random(0).shuffle(lengths)
    for some in lengths[:100], lengths[100:]:
        for length in some:
            F.mse_loss(model(x := torch.randn(2, length, 8)), x).backward()
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert len(plans) <= 6
    assert counts[1] - counts[0] < 30_000
