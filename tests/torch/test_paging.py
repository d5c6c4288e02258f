"""Frozen weights that stay in their files."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch_memory import gradient_error

import refold
from refold.runtime.cpu.device import CpuDevice
from refold.torch import last_plan, plan, prepare

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="paging needs Linux")

TOKENS = torch.arange(24) * 301
BUDGET = 7 * 2**20  # less than the embedding alone


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.adapter = nn.Embedding(8200, 512), nn.Linear(512, 4)
        self.layers = nn.Sequential(*[nn.Linear(512, 512) for _ in range(12)])

    def forward(self, tokens):
        x = self.embedding(tokens)
        x = self.layers(x + self.adapter(x) @ self.adapter.weight)
        return nn.functional.cross_entropy(x @ self.embedding.weight.T, tokens, ignore_index=301)


@pytest.fixture
def file(tmp_path):
    torch.save(Tied().bfloat16().state_dict(), tmp_path / "weights.pt")
    return tmp_path / "weights.pt"


def mapped(file):
    model = Tied()
    model.load_state_dict(torch.load(file, mmap=True), assign=True)
    model.requires_grad_(False).adapter.float().requires_grad_()
    return model


def assert_same_step(model, eager):
    for each in (model, eager):
        each.zero_grad()
        each(TOKENS).backward()
    assert gradient_error(model, eager) < 1e-2  # the loss itself is rounded to 16 bits


def test_weights_train_in_less_than_their_size(file):
    before, eager = file.read_bytes(), copy.deepcopy(mapped(file)).float()
    model = prepare(mapped(file), BUDGET)
    assert plan(model, TOKENS).paged_bytes > 2 * BUDGET
    assert "paged       14.0 MiB of weights" in str(plan(model, TOKENS))
    assert_same_step(model, eager)
    assert file.read_bytes() == before
    assert model(TOKENS).item() == prepare(copy.deepcopy(model), "keep")(TOKENS).item()


def test_with_no_size_weights_are_paged_if_the_machine_is_too_small(file, monkeypatch):
    monkeypatch.setattr(CpuDevice, "usable_bytes", lambda self, held=0: 11 * 2**20)
    model, eager = prepare(mapped(file)), copy.deepcopy(mapped(file)).float()
    assert not plan(model, TOKENS).paged_bytes  # which is the same on any machine
    with pytest.warns(UserWarning, match=r"takes a budget of 7\.0+ MiB"):
        assert_same_step(model, eager)
    assert_same_step(model, eager)
    assert last_plan(model).peak_bytes <= BUDGET < last_plan(model).paged_bytes


def test_with_room_nothing_is_paged_or_widened(file):
    planned = plan(prepare(mapped(file), "1GiB"), TOKENS)
    assert not planned.paged_bytes
    assert planned.peak_bytes < 1.4 * file.stat().st_size


def test_what_the_user_writes_is_kept(file):
    model, eager = prepare(mapped(file), BUDGET + 2**20), copy.deepcopy(mapped(file)).float()
    assert_same_step(model, eager)
    for each in (model, eager):
        each.layers[3].weight.data.mul_(2)  # all of one weight, and a page of another
        each.embedding.weight.data[301, :8] = 4
    assert_same_step(model, eager)
    assert torch.equal(model.layers[3].weight.float(), eager.layers[3].weight)


def test_a_file_that_is_replaced_is_not_mistaken_for_the_old_one(file):
    model, late, eager = mapped(file), mapped(file), copy.deepcopy(mapped(file)).float()
    assert_same_step(prepare(model, BUDGET), eager)
    file.unlink()
    torch.save(Tied().bfloat16().state_dict(), file)
    assert_same_step(model, eager)
    with pytest.raises(refold.BudgetError):
        prepare(late, BUDGET)(TOKENS).backward()
