"""The ways in which people use autograd."""

import gc
import weakref
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch_memory import compiled, floor_of, gradient_error, peak_of

import refold
import refold.torch


class Chain(nn.Module):
    """`between` follows each layer, and `last` ends the chain."""

    def __init__(self, between=torch.tanh, last=torch.sum, layers=6, width=32):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.between, self.last = between, last

    def forward(self, x):
        for layer in self.layers:
            x = self.between(layer(x))
        return self.last(x)


@pytest.fixture
def x():
    return torch.randn(512, 32)


def assert_same_training(model, use, memory="sublinear", tolerance=1e-5, **others):
    """`use` is given the model, eager and then compiled, and returns tensors to compare."""
    reference, results = deepcopy(model), []
    for function in reference, compiled(model, memory, **others):
        torch.manual_seed(1)
        results.append((use(function), torch.rand(1)))
    torch.testing.assert_close(results[1], results[0], rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert gradient_error(model, reference) <= tolerance


def step_on(*inputs):
    def step(model):
        loss = model(*inputs)
        loss.backward()
        return loss

    return step


def test_forward_values_have_the_same_bits_under_every_setting(x):
    model, outputs = Chain(nn.Sequential(nn.GELU(), nn.Dropout(0.3)), last=torch.sin), []
    for memory in "keep", "auto", "sublinear":
        torch.manual_seed(1)
        outputs.append(compiled(model, memory)(x))
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def test_random_operators_draw_once_and_in_order(x):
    def noisy(x):
        torch.rand(3)
        return functional.dropout1d(x + torch.randn_like(x), 0.2).tanh() * torch.rand(32)

    assert_same_training(Chain(noisy, layers=3), step_on(x))


def test_two_forward_passes_before_backward_update_statistics_twice(x):
    def twice(model):
        losses = torch.stack([model(x), model(2 * x)])
        losses.sum().backward()
        return losses

    blocks = [nn.Sequential(nn.Linear(32, 32, False), nn.BatchNorm1d(32), nn.Tanh()) for _ in "abc"]
    model = nn.Sequential(*blocks, Chain(layers=1))
    assert any("batch_norm" in name for name in plan_of(model, "sublinear", x).recomputed)
    assert_same_training(model, twice, tolerance=1e-4)


def plan_of(model, memory, *inputs):
    return refold.torch.plan(compiled(model, memory), *inputs)


def test_recomputation_sees_a_buffer_as_it_was_before_its_update(x):
    class Drifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Buffer(torch.randn(2, 32))

        def forward(self, x):
            y = (x + self.shift[1]).tanh()
            self.shift.mul_(2)
            return y

    assert_same_training(Chain(Drifting()), step_on(x))


@pytest.mark.parametrize("rows", [64, 10_000])
def test_an_input_is_mutated_once_and_returned_as_an_alias(rows):
    class Mutating(Chain):
        def forward(self, x):
            y = super().forward(x.sin())
            return y, x.add_(1)[1:]

    def use(model):
        x = torch.randn(rows, 32)
        loss, alias = model(x)
        loss.backward()
        assert alias.data_ptr() == x[1:].data_ptr()
        return x

    assert_same_training(Mutating(layers=3), use)


def test_a_retained_graph_gives_the_same_gradients_again(x):
    def use(model):
        model(x).backward()
        loss = model(x)
        for retains in True, True, False:
            loss.backward(retain_graph=retains)

    assert_same_training(Chain(lambda x: x.sin().exp()), use, "keep")


def test_double_backward_is_refused_and_not_wrong(x):
    (gradient,) = torch.autograd.grad(
        compiled(Chain(), "auto")(x.requires_grad_()), x, None, True, True
    )
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


def test_the_caller_keeps_its_tensors_and_may_change_an_output(x):
    def use(model):
        given, upstream = x.view(8, 64, 32).clone().requires_grad_(), torch.ones(8, 64, 32)
        y = model(given)
        y.mul_(2).backward(upstream)
        return given, given.grad, upstream, y

    assert_same_training(Chain(lambda x: x * 3, last=lambda x: x + 1, layers=2), use)


def test_autocast(x):
    def use(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(x)
        loss.backward()
        return loss

    assert_same_training(Chain(), use, tolerance=1e-3)


def test_autocast_is_nearer_to_float32_than_pytorchs_under_every_setting():
    torch.manual_seed(0)
    model, x = Chain(last=torch.square, layers=3, width=64), torch.randn(512, 64)

    def gradient(model, casts):
        with torch.autocast("cpu", torch.bfloat16, enabled=casts):
            y = model(x)
        y.float().sum().backward()
        return y, torch.cat([weight.grad.flatten() for weight in model.parameters()])

    (_, exact), (_, theirs) = (gradient(deepcopy(model), casts) for casts in (False, True))
    (y, ours), (again, _) = (
        gradient(refold.torch.prepare(deepcopy(model), memory), True)
        for memory in ("keep", "sublinear")
    )
    assert y.dtype == torch.bfloat16
    assert torch.equal(y, again)
    assert (ours - exact).norm() < (theirs - exact).norm()


def test_tied_and_frozen_parameters(x):
    model = Chain()
    model.layers[4].weight = model.layers[2].weight
    model.layers[:2].requires_grad_(False)
    assert_same_training(model, step_on(x), floor_of(model, x))
    assert model.layers[0].weight.grad is None


def test_accumulating_gradients_stays_within_the_budget():
    model, x = Chain(width=128, layers=8), torch.randn(512, 128)
    reference, gradients = deepcopy(model), sum(p.nbytes for p in model.parameters())
    budget = floor_of(model, x) + gradients
    ours = compiled(model, budget)
    fresh = refold.torch.plan(ours, x)
    for _ in range(3):
        assert 0.85 * budget < peak_of(lambda: ours(x).backward(), model, x) <= budget
        reference(x).backward()
    assert gradient_error(model, reference) < 1e-5
    assert refold.torch.plan(ours, x).extra_time > fresh.extra_time


def test_accumulation_that_cannot_fit_is_refused_before_anything_changes(x):
    model = Chain()
    floor = floor_of(model, x)
    ours = compiled(model, floor)
    ours(x).backward()
    with pytest.raises(refold.BudgetError, match=r"earlier step.*zero_grad") as refused:
        ours(x)
    assert refused.value.smallest_bytes == floor + sum(p.nbytes for p in model.parameters())
    model.zero_grad()
    ours(x).backward()


def test_each_backward_follows_the_plan_of_its_own_forward(x):
    model = Chain()
    reference = deepcopy(model)
    ours, losses = torch.compile(model, backend="refold", fullgraph=True), []
    for memory in "keep", "sublinear":
        with refold.options(memory=memory):
            losses.append(ours(x))
    for loss in losses:
        loss.backward()
        reference(x).backward()
    assert gradient_error(model, reference) < 1e-5


def test_outputs_beside_the_loss_may_get_gradients_too(x):
    model = Chain(last=lambda y: (y.square().mean(), y, y.cos()))

    def use(model):
        for used in 1, 2, 3, 1:
            sum(output.mean() for output in model(x)[:used]).backward()

    assert_same_training(model, use, "1GiB")


def test_a_gradient_for_the_logits_is_counted_once_one_has_come(x):
    model = Chain(last=lambda y: (y.square().mean(), y))
    ours = compiled(model, "keep")
    without = refold.torch.plan(ours, x).peak_bytes
    sum(output.mean() for output in ours(x)).backward()
    model.zero_grad()
    assert refold.torch.plan(ours, x).peak_bytes == without + x.nbytes


def test_a_gradient_for_the_logits_that_cannot_fit_is_refused_as_it_comes(x):
    model = Chain(last=lambda y: (y.square().mean(), y))
    outputs = compiled(model, floor_of(model, x))(x)
    with pytest.raises(refold.BudgetError, match="outputs other than the loss"):
        sum(output.mean() for output in outputs).backward()
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_with_weights_and_ignored_rows(x, reduction):
    labels, weights = torch.randint(-1, 32, (512,)), torch.rand(32)

    def loss(y):
        losses = functional.cross_entropy(y, labels, weights, ignore_index=-1, reduction=reduction)
        return losses.square().sum()

    assert_same_training(Chain(last=loss, layers=1), step_on(x), tolerance=0)


def test_inference_has_a_budget_too(x):
    model = Chain(nn.Sequential(nn.Dropout(), nn.Tanh())).eval()
    with torch.no_grad():
        floor = floor_of(model, x)
        ours = compiled(model, floor)
        assert torch.equal(ours(x), model(x))
        assert peak_of(lambda: ours(x), model, x) == pytest.approx(floor, rel=0.01)


def test_saved_tensor_hooks_see_what_is_saved(x):
    def use(model):
        with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.neg):
            return step_on(x)(model)

    assert_same_training(Chain(), use)


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


@pytest.mark.parametrize("settings", [{}, {"early_stop": False}, {"context_fn": SELECTIVE}])
def test_a_checkpoint_may_recompute_under_another_plan(x, settings):
    def use(model):
        losses = [checkpoint(model, y, use_reentrant=False, **settings) for y in (x, 2 * x, 3 * x)]
        if "context_fn" not in settings:  # PyTorch allows a selective one only one backward pass
            losses[0].backward(retain_graph=True)
        for loss in losses:  # with `.grad` set, as it was not during the calls
            loss.backward()
        return losses

    model = Chain(nn.Sequential(nn.Dropout(), nn.Tanh()))
    assert_same_training(model, use, floor_of(model, x) + 2 * x.nbytes)


def test_a_recomputation_counts_the_gradients_that_are_there_by_then():
    model, x = Chain(width=128, layers=8), torch.randn(512, 128)
    budget = floor_of(model, x) + sum(p.nbytes for p in model.parameters())
    ours = compiled(model, budget)

    def step():
        call = partial(checkpoint, ours, x, use_reentrant=False, preserve_rng_state=False)
        for loss in [call(), call()]:
            loss.backward()

    step()
    model.zero_grad()
    assert 0.85 * budget < peak_of(step, model, x) <= budget + 64  # for the other loss


def test_a_checkpoint_frees_what_its_first_call_saved(x):
    ours, losses = compiled(model := Chain(), "keep"), []
    ours(x)

    def calls():
        losses.extend(checkpoint(ours, x, use_reentrant=False) for _ in range(4))

    assert peak_of(calls, model, x) < 1.2 * peak_of(lambda: ours(x), model, x)


def test_a_checkpoint_may_recompute_under_another_setting(x):
    model = Chain()
    reference = deepcopy(model)
    ours, losses = torch.compile(model, backend="refold", fullgraph=True), []
    for memory in "keep", "sublinear":
        with refold.options(memory=memory):
            losses.append(checkpoint(ours, x, use_reentrant=False))
    sum(losses).backward()
    (2 * reference(x)).backward()
    assert gradient_error(model, reference) < 1e-5


def test_hooks_do_not_hide_a_change_to_a_saved_tensor(x):
    ours = compiled(Chain(last=torch.tanh, layers=1), "keep")  # it saves its output

    def changed(x):
        return ours(x).mul_(2).sin().sum()

    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda saved: saved):
        hooked = changed(x)
    for loss in hooked, checkpoint(changed, x, use_reentrant=False):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        changed(x).backward()  # the copy is intact


def test_a_compiled_model_keeps_no_batch_alive():
    ours, x = compiled(Chain(layers=1), "1GiB"), torch.randn(4, 32)
    ours(x).backward()
    batch = weakref.ref(x)
    del x
    gc.collect()
    assert batch() is None


def test_a_models_own_checkpoints_still_save_memory_by_default(x):
    class Checkpointed(Chain):
        def forward(self, x):
            for layer in self.layers:
                x = checkpoint(lambda x, f=layer: f(f(x).tanh()).tanh(), x, use_reentrant=False)
            return x.sum()

    model = Checkpointed()
    assert plan_of(model, "auto", x).live_bytes < 0.6 * plan_of(model, "keep", x).live_bytes
    assert_same_training(model, step_on(x), "auto")


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # by Dynamo
def test_a_custom_function_keeps_its_own_gradient(x):
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.sign()

        @staticmethod
        def backward(context, gradient):
            return gradient * (context.saved_tensors[0].abs() < 1)

    assert_same_training(Chain(lambda x: StraightThrough.apply(x), layers=3), step_on(x))


def test_a_custom_operator_runs_once(x):
    calls = []

    @torch.library.custom_op("refold_tests::jitter", mutates_args=())
    def jitter(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x + torch.rand_like(x)

    jitter.register_fake(torch.empty_like)
    jitter.register_autograd(lambda _, gradient: gradient)
    assert_same_training(Chain(lambda x: jitter(x).sin(), layers=4), step_on(x))
    assert len(calls) == 2 * 4


@torch._dynamo.config.patch(allow_rnn=True)
def test_a_fused_lstm():
    def use(model):
        model(torch.randn(5, 8, 32))[0].square().sum().backward()

    assert_same_training(nn.LSTM(32, 32, 2), use)


def test_branches_and_nested_regions(x):
    @torch.compiler.nested_compile_region
    def region(x):
        return x.sin() * 2

    def branch(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (region(x),)).sum()

    model = Chain(last=branch, layers=2)
    reference = deepcopy(model)
    reference.last = lambda x: (torch.sin if x.sin().sum() > 0 else torch.cos)(x.sin() * 2).sum()
    compiled(model, "sublinear")(x).backward()
    reference(x).backward()
    assert gradient_error(model, reference) < 1e-5


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which Dynamo reads after a break
def test_sublinear_saves_memory_across_graph_breaks(x):
    def interrupted(x):
        torch._dynamo.graph_break()
        return x

    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(super().forward(x).sin().sin()).sin().sin()

    model = Chain(interrupted)
    model.layers = nn.ModuleList(Block(32, 32) for _ in range(8))
    assert_same_training(model, step_on(x), fullgraph=False)
    ours = compiled(model, "sublinear", fullgraph=False)
    peaks = [peak_of(lambda f=f: f(x).backward(), model, x) for f in (ours, model)]
    assert peaks[0] < 0.5 * peaks[1]


def test_modes_accept_symbolic_and_data_dependent_shapes():
    def use(model):
        return [step_on(torch.randn(rows, 32))(model) for rows in (64, 100, 7)]

    model = Chain(nn.Sequential(nn.Dropout(), nn.Tanh()), lambda y: y[y > 0].sum() / len(y), 3)
    assert_same_training(model, use, dynamic=True)
