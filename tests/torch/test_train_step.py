"""`train_step` beside the loop that it stands for."""

import copy
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn, optim

import refold
from refold.torch import plan, train_step


def net(width=16, depth=2):
    torch.manual_seed(0)
    layers = [x for _ in range(depth) for x in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(nn.Embedding(10, width), *layers, nn.Linear(width, 10))


def loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens), tokens.flip(0))


def tokens(seed=0, count=8):
    return torch.randint(10, (count,), generator=torch.manual_seed(seed))


def eager_step(model, optimizer, batch, most_norm=None):
    (found := loss(model, batch)).backward()
    if most_norm:
        nn.utils.clip_grad_norm_(model.parameters(), most_norm)
    optimizer.step()
    optimizer.zero_grad()
    return found.detach()


def in_groups(kind, model):
    weights = list(model.parameters())
    return kind([{"params": weights[:2]}, {"params": weights[2:-1], "lr": 0.03}])


def assert_same(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-5)


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, weight_decay=0.1),
    "damped": partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, maximize=True),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": partial(optim.Adam, lr=0.01, eps=1e-4, weight_decay=0.1),
    "adamw": partial(optim.AdamW, lr=0.01, eps=1e-4, betas=(0.8, 0.9), fused=True),
    "adafactor": partial(optim.Adafactor, lr=0.01, weight_decay=0.1),
    "amsgrad": partial(optim.Adam, lr=0.01, eps=1e-4, amsgrad=True),
    "adagrad": partial(optim.Adagrad, lr=0.01, eps=1e-4),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_states_follow_pytorch(name, monkeypatch):
    model, eager = net(), net()
    ours, theirs = (in_groups(OPTIMIZERS[name], each) for each in (model, eager))
    schedules = [optim.lr_scheduler.ExponentialLR(each, 0.7) for each in (ours, theirs)]
    step = train_step(model, ours, "1MiB", loss=loss, max_grad_norm=0.2)
    for seed in range(3):
        found = step(tokens(seed))
        eager[-1].bias.requires_grad_(False)  # it is in no group, so does not count in the norm
        torch.testing.assert_close(found, eager_step(eager, theirs, tokens(seed), 0.2))
        for schedule in schedules:
            schedule.step()
        monkeypatch.setattr(
            "refold.compiler.function.recall_or_plan", None
        )  # a new rate needs no plan
    assert_same(model, eager)
    states = [each.state_dict()["state"] for each in (ours, theirs)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-5)
    assert [name for name, x in model.named_parameters() if x.grad is not None] == ["5.bias"]


@pytest.mark.parametrize("most_norm", [None, 0.1])
def test_the_gradients_never_exist_together(most_norm):
    model, eager = net(256, 12), net(256, 12)
    weights = sum(x.nbytes for x in model.parameters())
    ours, theirs = (optim.SGD(each.parameters(), 0.1) for each in (model, eager))
    step = train_step(model, ours, int(1.3 * weights), loss=loss, max_grad_norm=most_norm)
    step(tokens())
    eager_step(eager, theirs, tokens(), most_norm)
    assert weights < step.plan.peak_bytes <= 1.3 * weights
    assert_same(model, eager)


def test_a_mean_over_counted_labels_streams_forward_and_backward_in_one_loop():
    def labelled(model, tokens, labels):
        return nn.functional.cross_entropy(model(tokens), labels)

    model, eager, batch = net(depth=4), net(depth=4), tokens(count=4096)
    ours, theirs = (optim.SGD(each.parameters(), 0.1) for each in (model, eager))
    step = train_step(model, ours, "400KiB", loss=labelled)
    torch.testing.assert_close(step(batch, batch.flip(0)), eager_step(eager, theirs, batch))
    assert len(step.plan.streamed) == 1
    assert_same(model, eager)


def test_an_optimizer_of_pytorchs_own_is_counted():
    def peak(kind):
        return plan(train_step(model := net(128), kind(model.parameters()), loss=loss), tokens())

    weights = sum(x.nbytes for x in net(128).parameters())
    more = peak(partial(optim.Adam, amsgrad=True)).peak_bytes - peak(optim.RMSprop).peak_bytes
    assert more == 2 * weights


def test_gradients_from_before_are_part_of_the_step():
    model, eager = net(), net()
    for each in (model, eager):
        loss(each, tokens(1)).backward()
    train_step(model, optim.SGD(model.parameters(), 0.1), loss=loss)(tokens())
    eager_step(eager, optim.SGD(eager.parameters(), 0.1), tokens())
    assert_same(model, eager)


def test_bfloat16_weights_compute_in_float32():
    model = net().bfloat16()
    eager = copy.deepcopy(model).float()
    train_step(model, optim.SGD(model.parameters(), 1.0), loss=loss)(tokens())
    eager_step(eager, optim.SGD(eager.parameters(), 1.0), tokens())
    torch.testing.assert_close(
        model.state_dict(), eager.bfloat16().state_dict(), atol=4e-3, rtol=1e-2
    )


@pytest.mark.parametrize(
    ("memory", "batch", "error"),
    [("1kB", tokens(), refold.BudgetError), ("auto", tokens() + 5, IndexError)],
)
def test_a_refused_step_changes_nothing(memory, batch, error):
    optimizer = optim.AdamW((model := net()).parameters())
    with pytest.raises(error):
        train_step(model, optimizer, memory, loss=loss)(batch)
    torch.testing.assert_close(model.state_dict(), net().state_dict(), rtol=0, atol=0)
    assert not optimizer.state


def test_a_step_that_fails_half_way_says_so():
    class Failing(optim.SGD):
        def step(self):
            raise OSError("out of luck")

    optimizer = Failing((model := net()).parameters())
    saved, step = optimizer.state_dict(), train_step(model, optimizer, loss=loss)
    for use in (partial(step, tokens()), partial(step, tokens()), optimizer.state_dict):
        with pytest.raises(refold.Error, match=r"unusable until .* out of luck"):
            use()
    optimizer.load_state_dict(saved)
    assert optimizer.state_dict() == saved


def test_a_model_on_the_meta_device_is_planned_as_a_real_one_is():
    with torch.device("meta"):
        sketch = net(64)
    steps = [train_step(x, optim.AdamW(x.parameters()), loss=loss) for x in (sketch, net(64))]
    first, second = (plan(step, tokens()) for step in steps)
    assert first.peak_bytes == second.peak_bytes > 3 * sum(x.nbytes for x in sketch.parameters())
    with pytest.raises(refold.Error, match="can be planned, but not run"):
        steps[0](tokens())


def test_a_loss_of_many_elements_is_refused():
    with pytest.raises(refold.Error, match=r"one element, but has shape \(8, 10\)"):
        train_step(model := net(), optim.SGD(model.parameters()))(tokens())


@pytest.mark.slow
def test_two_workers_end_as_one_with_both_batches(tmp_path):
    script = Path(__file__).with_name("two_workers.py")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = subprocess.run([*launch, script, tmp_path], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        errors = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(errors) == 4
        assert max(errors.values()) < 1e-5, errors


def test_steps_are_counted_in_float32_whatever_the_default_type():
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(layer.parameters())
    step = refold.torch.train_step(layer, optimizer, loss=lambda layer, x: layer(x).sum())
    batch = torch.ones(1, 2)
    torch.set_default_dtype(torch.bfloat16)
    try:
        step(batch)
    finally:
        torch.set_default_dtype(torch.float32)
    assert optimizer.state[layer.weight]["step"].dtype == torch.float32


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_a_weight_of_minus_infinity_stays(kind):
    layer = torch.nn.Linear(2, 3)
    layer.bias.data[0] = -torch.inf
    optimizer = kind(layer.parameters(), 0.1)
    step = refold.torch.train_step(layer, optimizer, loss=lambda f, x: f(x).logsumexp(-1).sum())
    step(torch.ones(2, 2))
    assert layer.bias[0] == -torch.inf
    assert layer.weight.isfinite().all()
