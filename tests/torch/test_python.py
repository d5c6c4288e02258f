"""The user's Python runs on every call, so whatever it reads or does counts as in PyTorch."""

import copy
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_scenarios import (
    Net,
    X,
    agree,
    gradients,
    llama,
    sgd,
    squares,
    tokens,
    weights,
)

import refold
import refold.torch

SCALE = 1.0

# Writes


def test_forward_may_assign_to_data():
    def masked(net, x):
        net.linear.weight.data *= net.mask
        return net.linear(x)

    def scenario(way):
        net = way.prepare(Net(masked, mask=torch.ones(4, 4).tril()))
        return net(X), net(X), weights(net)

    agree(scenario)


# State outside the tensors


def test_a_global_is_read_at_each_call(monkeypatch):
    def scenario(way):
        net, outputs = way.prepare(Net(lambda net, x: net.linear(x) * SCALE)), []
        for scale in (1.0, 2.0):
            monkeypatch.setitem(globals(), "SCALE", scale)
            outputs.append(net(X))
        return outputs

    agree(scenario)


def test_a_closure_of_the_loss_is_read_at_each_step():
    def scenario(way):
        net, beta, losses = nn.Linear(4, 4), 0.0, []
        step = way.train_step(
            net, sgd(net), loss=lambda net, x: squares(net, x) + beta * net.weight.abs().sum()
        )
        for beta in (0.0, 0.5):  # noqa: B007
            losses.append(step(X))
        return losses

    agree(scenario)


def test_a_class_attribute_is_read_at_each_call():
    def scenario(way):
        class Scaled(Net):
            scale = 1.0

        net = way.prepare(Scaled(lambda net, x: net.linear(x) * net.scale))
        first, Scaled.scale = net(X), 3.0
        return first, net(X)

    agree(scenario)


def test_a_numpy_scalar_attribute_counts_by_value():
    def scenario(way):
        net, outputs = way.prepare(Net(lambda net, x: net.linear(x) * net.t)), []
        for number in range(30):
            net.t = np.float64(number)
            outputs.append(net(X))
        return outputs

    agree(scenario)


def test_a_plain_helper_object_is_read_at_each_call():
    class Schedule:
        value = 1.0

    def scenario(way):
        net = way.prepare(Net(lambda net, x: net.linear(x) * net.t.value, t=Schedule()))
        first, net.t.value = net(X), 2.0
        return first, net(X)

    agree(scenario)


@pytest.mark.parametrize("values", [(1, 1.0), (1, True), (0.0, -0.0)], ids=str)
def test_equal_numbers_of_other_kinds_differ(values):
    def scenario(way):
        net, outputs = way.prepare(Net(lambda net, x: ((x > 0) * net.k, 1 / (x * net.k)))), []
        for net.k in values:
            outputs.append(net(X))
        return outputs

    agree(scenario)


def test_a_module_that_is_an_argument_counts_by_its_state():
    def scenario(way):
        net, teacher = nn.Linear(4, 4), nn.BatchNorm1d(4).requires_grad_(False)
        step = way.train_step(net, sgd(net), loss=lambda net, t, x: F.mse_loss(net(x), t(x)))
        return step(teacher, X), step(teacher.eval(), X)

    agree(scenario)


def test_a_global_module_hook_is_called():
    def scenario(way):
        net = way.prepare(nn.Sequential(nn.Linear(4, 4)))
        net(X)
        with nn.modules.module.register_module_forward_hook(lambda module, x, y: y * 2):
            return net(X)

    agree(scenario)


def test_a_shallow_copy_runs_its_own_attributes():
    def scenario(way):
        twin = copy.copy(way.prepare(Net(lambda net, x: net.linear(x) * net.k, k=1.0)))
        twin.k = 2.0
        return twin(X)

    agree(scenario)


# Effects of the model's Python


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random], ids=["numpy", "python"])
def test_a_generator_of_ones_own_draws_at_each_call(make):
    def scenario(way):
        net = way.prepare(Net(lambda net, x: net.linear(x) * net.rng.random(), rng=make(0)))
        return [net(X) for _ in range(3)]

    agree(scenario)


def test_a_counter_in_a_namespace_advances_once_a_call():
    def counting(net, x):
        net.state.steps += 1
        return net.linear(x)

    def scenario(way):
        net = way.prepare(Net(counting, state=types.SimpleNamespace(steps=0)))
        for _ in range(3):
            net(X)
        return net.state.steps

    agree(scenario)


def test_setting_up_from_the_first_batch_happens():
    def centred(net, x):
        if not net.is_ready:
            net.mean.copy_(x.mean(0))
            net.is_ready = True
        return net.linear(x - net.mean)

    def scenario(way):
        net = way.prepare(Net(centred, is_ready=False, mean=nn.Buffer(torch.zeros(4))))
        return net(X + 5), net.mean

    agree(scenario)


def test_restoring_the_random_state_repeats_a_mask():
    def twice(net, x):
        state, first = torch.get_rng_state(), F.dropout(x)
        torch.set_rng_state(state)
        return first - F.dropout(x)

    agree(lambda way: way.prepare(Net(twice))(torch.ones(64)))


def test_autocast_round_a_prepared_model_works():
    def scenario(way):
        net = way.prepare(nn.Linear(4, 4))
        with torch.autocast("cpu", torch.bfloat16):
            return net(X)

    agree(scenario, rtol=2e-2, atol=2e-2)


def test_a_log_kept_by_the_loss_holds_real_tensors():
    def scenario(way):
        net, log = nn.Linear(4, 4), []

        def loss(net, x):
            log.append((value := squares(net, x)).detach())
            return value

        way.train_step(net, sgd(net), loss=loss)(X)
        return torch.stack(log)

    agree(scenario)


def test_another_threads_draws_are_not_blamed_on_the_model():
    def beside_a_loader(net, x):
        (loader := threading.Thread(target=random.random)).start()  # so that the timing is certain
        loader.join()
        return net.linear(x)

    agree(lambda way: way.prepare(Net(beside_a_loader), "64MiB")(X))


def test_a_lazy_layer_is_initialised():
    agree(lambda way: way.prepare(nn.Sequential(nn.LazyLinear(4)))(X))


def test_threads_may_make_the_first_call_together():
    net, failures = refold.torch.prepare(nn.Sequential(nn.Linear(4, 64), nn.Tanh())), []
    start = threading.Barrier(4)

    def serve():
        for rows in range(1, 7):
            start.wait()
            try:
                net(torch.ones(rows, 4)).sum().backward()
            except Exception as error:
                failures.append(repr(error)[:40])

    threads = [threading.Thread(target=serve) for _ in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert not failures


# Autograd


def test_a_gradient_penalty_counts():
    def scenario(way):
        critic = way.prepare(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)))
        scores = critic(x := X.clone().requires_grad_())
        (slope,) = torch.autograd.grad(scores.sum(), x, create_graph=True)
        (scores.mean() + 10 * (slope.norm(dim=1) - 1).pow(2).mean()).backward()
        return gradients(critic)

    agree(scenario)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_carried():
    from torch.autograd import forward_ad

    def scenario(way):
        net = way.prepare(nn.Linear(4, 4).requires_grad_(False))
        with forward_ad.dual_level():
            x = forward_ad.make_dual(X, torch.ones_like(X))
            return forward_ad.unpack_dual(net(x) + x).tangent

    agree(scenario)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_trace_exports_the_model():
    def scenario(way):
        net = way.prepare(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval())
        with torch.no_grad():
            return torch.jit.trace(net, X, check_trace=False)(X + 1)

    agree(scenario)


def test_an_unused_head_gets_no_gradient():
    def scenario(way):
        net = way.prepare(Net(lambda net, x: (net.linear(x), net.head(x)), head=nn.Linear(4, 4)))
        net(X)[0].sum().backward()
        torch.optim.AdamW(net.parameters(), 0.1, weight_decay=0.5).step()
        return weights(net)

    agree(scenario)


def test_an_unused_output_cannot_spoil_gradients():
    def with_entropy(net, x):
        chances = ((scores := net.linear(x)) * 300).softmax(-1)
        return scores, -(chances * chances.log()).sum()

    def scenario(way):
        net = way.prepare(Net(with_entropy))
        net(X)[0].sum().backward()
        return gradients(net)

    agree(scenario)


def test_other_fields_of_an_output_are_not_silently_none():
    def losses(net, x):
        return {"loss": squares(net.linear, x), "balance": net.linear(x).abs().mean()}

    def scenario(way):
        net = way.prepare(Net(losses))
        sum(value for value in net(X).values() if value is not None).backward()
        return gradients(net)

    agree(scenario)


def test_loss_scaling_saves_small_float16_gradients():
    def scenario(way):
        net = way.prepare(Net(lambda net, x: net.linear(x).float().mean() * 1e-8).half())
        (net(X.half() + 1) * 2**24).backward()
        return gradients(net)

    agree(scenario, rtol=1e-2)


def test_a_refilled_numpy_batch_does_not_change_gradients():
    def scenario(way):
        net, buffer = way.prepare(Net(lambda net, x: net.linear(x / 2))), X.numpy().copy()
        output = net(torch.from_numpy(buffer))
        buffer[:] = 9
        output.sum().backward()
        return gradients(net)

    agree(scenario)


def test_an_empty_batch_can_be_differentiated():
    def scenario(way):
        net = way.prepare(nn.Linear(4, 4))
        net(X[:0]).sum().backward()
        return gradients(net)

    agree(scenario)


# train_step


@pytest.mark.parametrize("kind", ["gradient", "post_accumulate", "wrapped_step"])
def test_train_step_honours_hooks_on_weights(kind):
    def scenario(way):
        optimizer = sgd(net := nn.Linear(4, 4))
        if kind == "gradient":
            net.weight.register_hook(lambda gradient: gradient * 0)
        elif kind == "post_accumulate":
            net.weight.register_post_accumulate_grad_hook(lambda x: (x.grad.zero_(), None)[1])
        else:
            plain = optimizer.step
            optimizer.step = lambda: (plain(), net.weight.data.clamp_(-0.1, 0.1))
        way.train_step(net, optimizer, loss=squares)(X)
        return weights(net)

    agree(scenario)


def test_train_step_trains_what_made_its_input():
    def scenario(way):
        net, encoder = nn.Linear(4, 4), nn.Linear(4, 4)
        way.train_step(net, sgd(net, encoder), loss=squares)(encoder(X))
        return weights(encoder)

    agree(scenario)


# Rows of varying length


class Tagger(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.table, self.head = nn.Embedding(16, 8), nn.Linear(8, 16)
        self.gate, self.mix = nn.Parameter(torch.zeros(())), mix

    def forward(self, input_ids, labels):
        hidden, extra = self.mix(self, self.table(input_ids))
        return F.cross_entropy(self.head(hidden).transpose(1, 2), labels) + extra


@pytest.mark.parametrize(
    "mix",
    [
        lambda net, h: (h, h.pow(2).mean() if net.training else 0),
        lambda net, h: (h + net.gate * h.mean(1, keepdim=True), 0),
        lambda net, h: (h * max(1, h.shape[1] / 16), 0),
    ],
    ids=["only_in_training", "behind_a_zero_gate", "only_for_long_rows"],
)
def test_padding_changes_nothing(mix):
    def scenario(way):
        net = way.prepare(Tagger(mix))
        for length in (10, 12):
            net.zero_grad()
            (loss := net(tokens(length), tokens(length))).backward()
        return loss, gradients(net)

    agree(scenario)


def test_padding_leaves_neftune_noise_alone():
    from transformers.integrations.neftune import neftune_post_forward_hook

    def scenario(way):
        table = (net := llama().train()).get_input_embeddings()
        table.weight.data.zero_()
        table.neftune_noise_alpha = 5
        table.register_forward_hook(neftune_post_forward_hook)
        way.prepare(net, keep="hidden_states")
        for length in (8, 9):
            ids = tokens(length, rows=16)
            output = net(input_ids=ids, labels=ids, output_hidden_states=True)
        return output.hidden_states[0].std()

    agree(scenario, rtol=0.1)


@pytest.mark.parametrize("flag", [{"output_hidden_states": True}, {"logits_to_keep": 1}], ids=str)
def test_padding_comes_off_when_an_argument_changes(flag):
    def scenario(way):
        net = way.prepare(llama().eval())
        usual = {"output_hidden_states": False, "logits_to_keep": 0}
        for length, flags in ((8, usual), (9, usual), (10, usual | flag)):
            with torch.no_grad():
                output = net(tokens(length), torch.ones_like(tokens(length)), **flags)
        return output.logits, output.hidden_states

    agree(scenario)
