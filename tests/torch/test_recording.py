"""Arithmetic waits, and nothing shows that it does."""

import copy
import io
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_scenarios import Net, X, agree, gradients, sgd, squares, weights

import refold
import refold.torch
from refold.compiler.function import Call

SIZES = pytest.mark.parametrize("memory", [None, "64MiB"])


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


# A value is that of the moment at which PyTorch would have computed it


@SIZES
def test_scores_read_after_the_update(memory):
    def scenario(way):
        optimizer, seen = sgd(net := way.prepare(mlp(), memory)), []
        for _ in range(3):
            scores = net(X)
            scores.square().mean().backward()
            optimizer.step()
            seen.append(scores.detach())
        return seen

    agree(scenario)


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("change", ["data", "load", "input", "numpy_input", "cast"])
def test_output_read_after_something_changed(change, learns):
    def scenario(way):
        net, array = way.prepare(mlp()), X.numpy().copy()
        with torch.set_grad_enabled(learns):
            y = net(x := torch.from_numpy(array))
        {
            "data": lambda: net[0].weight.data.mul_(2),
            "load": lambda: net.load_state_dict(mlp().state_dict()),
            "input": x.zero_,
            "numpy_input": lambda: array.fill(0),
            "cast": lambda: net.half().float(),
        }[change]()
        return y.detach()

    agree(scenario)


def test_statistics_change_once_whether_or_not_the_output_is_read():
    def scenario(way):
        net = way.prepare(nn.Sequential(nn.Linear(4, 4), norm := nn.BatchNorm1d(4)))
        net(X)
        unread = norm.running_mean.tolist()
        (loss := net(X + 1).pow(3).mean()).item()
        loss.backward()
        return torch.tensor(unread), norm.running_mean, norm.num_batches_tracked

    agree(scenario)


def test_a_value_read_early_and_its_gradient_share_their_dropout():
    net = refold.torch.prepare(
        nn.Sequential(nn.Linear(4, 64, bias=False), nn.Dropout()), "sublinear"
    )
    y = net(X[:1])
    kept = torch.tensor((y != 0).tolist()[0])
    y.sum().backward()
    assert torch.equal(net[0].weight.grad[:, 0] != 0, kept)


def test_a_bad_index_raises_even_if_nothing_reads_the_output():
    table = refold.torch.prepare(nn.Embedding(4, 2))
    with pytest.raises(IndexError):
        table(torch.tensor([9]))
    computed = refold.torch.prepare(Net(lambda net, x: table(net.linear(x).argmax(1) + 9)))
    computed(X)
    with pytest.raises(IndexError):
        sgd(table).step()


def test_outputs_are_ordinary_tensors():
    def scenario(way):
        net, file = way.prepare(mlp()), io.BytesIO()
        torch.save(net(X).detach(), file)
        file.seek(0)
        with ThreadPoolExecutor(1) as pool:
            elsewhere = pool.submit(torch.sum, net(X)).result()
        (written := torch.zeros(3, 4))[1:] = net(X)[1:].detach()
        copies = copy.deepcopy(net(X).detach()), torch.from_dlpack(net(X).detach())
        return (
            torch.load(file, weights_only=True),
            elsewhere,
            written.numpy(),
            copies,
            net(X).detach().numpy(),
        )

    agree(scenario)


def test_a_long_evaluation_keeps_no_long_recording():
    def scenario(way):
        net, total = way.prepare(mlp(), "1MiB"), 0
        with torch.no_grad():
            for number in range(600):
                total += squares(net, torch.full((256, 4), number / 600))
        return total

    agree(scenario)


# Programs of several parts


@SIZES
def test_two_networks_that_take_turns(memory):
    def scenario(way):
        maker, critic = way.prepare(mlp(), memory), way.prepare(mlp(), memory)
        making, judging = sgd(maker), sgd(critic)
        for _ in range(3):
            fake = maker(X)
            judging.zero_grad()
            (critic(fake.detach()).mean() - critic(X).mean()).backward()
            judging.step()
            making.zero_grad()
            (-critic(fake).mean()).backward()
            making.step()
        return weights(maker), weights(critic)

    agree(scenario)


@SIZES
def test_plain_layers_before_and_after(memory):
    def scenario(way):
        net = nn.Sequential(nn.Linear(4, 4), way.prepare(mlp(), memory), nn.Linear(4, 1))
        squares(net, X).backward()
        return gradients(net)

    agree(scenario)


@SIZES
def test_a_state_carried_from_step_to_step(memory):
    def scenario(way):
        optimizer, state = sgd(cell := way.prepare(nn.GRUCell(4, 4), memory)), torch.zeros(3, 4)
        for _ in range(3):
            state = cell(X, cell(X, state.detach()))
            optimizer.zero_grad()
            state.square().mean().backward()
            optimizer.step()
        return state, weights(cell)

    agree(scenario)


@SIZES
def test_a_hook_that_keeps_features_and_their_gradients(memory):
    def scenario(way):
        net, seen = mlp(), []

        def keep(module, inputs, output):
            output.register_hook(seen.append)
            seen.append(output)

        net[1].register_forward_hook(keep)
        way.prepare(net, memory)
        for _ in range(2):
            squares(net, X).backward()
        return seen

    agree(scenario)


@SIZES
@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: net.linear(y) if (y := net.linear(x)).sum() > 0 else y.tanh(),
        lambda net, x: net.linear(x)[x[:, 0] > 0],
        lambda net, x: net.linear(x) / float(net.linear(x).detach().abs().max()),
        lambda net, x: net.linear(x) if random.random() < 0.5 else net.linear(x.flip(0)),
    ],
    ids=["branch", "mask", "number", "draw"],
)
@pytest.mark.filterwarnings("error")
def test_python_that_reads_values(function, memory):
    def scenario(way):
        random.seed(0)
        net = way.prepare(Net(function), memory)
        for shift in (0.5, 3, -0.2, 5, 0.1):
            net(X * shift + 0.5).square().sum().backward()
        return gradients(net)

    agree(scenario)


def test_the_models_python_runs_once_for_each_call():
    calls = []
    net = refold.torch.prepare(Net(lambda net, x: (calls.append(1), net.linear(x))[1]), "64MiB")
    for rows in (3, 3, 2, 3):
        squares(net, X[:rows]).backward()
    assert len(calls) == 4


# The size covers the loss, wherever that is computed. The scores here are 31 MiB.


def words():
    torch.manual_seed(0)
    layers = nn.Embedding(100, 16), nn.Tanh(), nn.Linear(16, 8000)
    return nn.Sequential(*layers), torch.arange(1024) % 100


@pytest.mark.parametrize("style", ["plain", "logged_first", "scores_kept", "parts"])
def test_a_loss_outside_the_model_is_within_the_size(style):
    def scenario(way):
        net, ids = words()
        way.prepare(net, "12MiB")
        scores = net[2](net[1](net[0](ids))) if style == "parts" else net(ids)
        loss = F.cross_entropy(scores, ids)
        accuracy = (scores.argmax(-1) == ids).sum().item() if style == "logged_first" else None
        if style != "scores_kept":
            del scores
        loss.backward()
        if way is refold.torch:
            assert 2**20 < way.last_plan(net).peak_bytes <= 12 * 2**20
        return loss, accuracy, gradients(net)

    agree(scenario, rtol=1e-3)


def test_large_scores_can_be_read_until_the_update():
    (net, ids), (eager, _) = words(), words()
    scores = refold.torch.prepare(net, "12MiB")(ids)
    F.cross_entropy(scores, ids).backward()
    torch.testing.assert_close(scores.amax(1), eager(ids).amax(1))
    sgd(net).step()
    with pytest.raises(refold.Error, match="`keep`"):
        scores.sum().item()


def test_a_value_read_before_backward_costs_no_second_forward_pass(monkeypatch):
    net, runs = refold.torch.prepare(mlp(), "1MiB"), []
    for name in ("run", "forward", "backward"):
        own = getattr(Call, name)
        monkeypatch.setattr(
            Call, name, lambda *args, own=own: (runs.append(own.__name__), own(*args))[1]
        )
    for _ in range(3):
        runs.clear()
        (loss := squares(net, X)).item()
        loss.backward()
    assert runs == ["forward", "backward"]


def test_a_number_that_changes_becomes_an_argument():
    net, plans = refold.torch.prepare(mlp()), []
    for weight in (0.5, 0.6, 0.7, 0.8):
        net.zero_grad()
        (squares(net, X) * weight).backward()
        plans.append(refold.torch.last_plan(net))
        if weight == 0.5:
            first = gradients(net)
        torch.testing.assert_close(gradients(net), [x * weight * 2 for x in first])
    assert plans[1] is plans[2] is plans[3]


def test_weights_that_are_used_behind_the_models_back_cannot_pass_a_size():
    net = refold.torch.prepare(nn.Linear(4, 4), "1MiB")
    with pytest.raises(refold.Error, match="none of its modules has been called"):
        F.linear(X, net.weight).sum().backward()


class Doubling(torch.autograd.Function):
    """Its gradient is not the true one, so a test can tell that it was used."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy * ctx.saved_tensors[0]


class WithSetup(Doubling):
    @staticmethod
    def forward(x):
        return x.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)


@pytest.mark.parametrize("apply", [Doubling.apply, WithSetup.apply], ids=["plain", "setup"])
def test_a_function_whose_apply_was_bound_before_prepare(apply):
    def scenario(way):
        net = way.prepare(Net(lambda net, x: apply(net.linear(x)) @ apply(net.linear.weight)))
        apply(net(X) / 9).sum().backward()
        return gradients(net)

    agree(scenario)


def test_plan_leaves_the_model_and_the_generators_as_they_were():
    def function(net, x):
        net.calls, net.total = net.calls + 1, net.total + x.sum() + 1
        return net.linear(x) * random.random() * np.random.rand() * torch.rand(())

    def scenario(way):
        net = way.prepare(Net(function, calls=0))
        net.register_buffer("total", torch.zeros(()))
        random.seed(0), np.random.seed(0)
        if way is refold.torch:
            way.plan(net, X)
        return net(X), net.calls, net.total

    agree(scenario)


@pytest.mark.parametrize("marks_the_part", [False, True])
def test_a_hook_that_a_first_call_adds_is_there_once_after_plan(marks_the_part):
    """transformers collects hidden states and routers' logits with such hooks."""

    def function(net, x):
        marked = net.linear if marks_the_part else net
        if not hasattr(marked, "is_hooked"):
            marked.is_hooked = True
            net.linear.register_forward_hook(lambda _, __, y: y * 2)
        return net.linear(x)

    def scenario(way):
        net = way.prepare(Net(function))
        if way is refold.torch:
            way.plan(net, X)
        return net(X)

    agree(scenario)


def test_a_gradient_reaches_one_value_directly_and_through_a_tensor_with_data():
    """As in a mixture that adds its experts' results into a tensor of zeros."""

    def scenario(way):
        total = torch.zeros_like(X)

        def function(net, x):
            hidden = net.linear(x).tanh()
            total.add_(hidden)
            return (total * hidden).sum()

        net = way.prepare(Net(function))
        net(X).backward()
        return net.linear.weight.grad

    agree(scenario)


def test_torch_compile_still_works_while_a_value_is_pending():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: x.sin() + 1, backend=backend, fullgraph=True)
    net = refold.torch.prepare(Net(lambda net, x: compiled(net.linear(x))))
    pending = net(X)
    assert not graphs
    torch.testing.assert_close(compiled(X), X.sin() + 1)
    assert len(graphs) == 1
    torch.testing.assert_close(pending, F.linear(X, *net.parameters()).sin() + 1)


def test_experts_in_float32():
    def scenario(way):
        ends, experts = torch.tensor([1, 3], dtype=torch.int32), nn.Parameter(torch.randn(2, 4, 8))
        function = lambda net, x: torch._grouped_mm(net.linear(x), net.experts, ends)  # noqa: E731
        net = way.prepare(Net(function, experts=experts), "1MiB")
        squares(net, X).backward()
        return gradients(net)

    agree(scenario)


def test_training_goes_on_after_inference_mode():
    def scenario(way):
        net = way.prepare(mlp())
        with torch.inference_mode():
            before = net(X).clone()
        (loss := squares(net, X)).backward()
        with torch.inference_mode():
            sgd(net).step()
        return before, loss, gradients(net), X + 1

    agree(scenario)


def test_a_write_through_numpy_reaches_the_tensor():
    def scenario(way):
        scores = (net := way.prepare(mlp()))(X)
        scores.detach().numpy()[:, 0] = 9
        (loss := scores.square().sum()).backward()
        return loss, gradients(net)

    agree(scenario)


@SIZES
def test_packed_sequences(memory):
    def function(net, x):
        rows = net.linear(x).expand(2, 3, 4)
        packed = nn.utils.rnn.pack_padded_sequence(rows, [2, 3], True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(net.lstm(packed)[0])[0]

    def scenario(way):
        squares(net := way.prepare(Net(function, lstm=nn.LSTM(4, 4)), memory), X).backward()
        return gradients(net)

    agree(scenario)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from inside Dynamo
def test_a_compiled_loss_takes_the_outputs():
    def scenario(way):
        loss = torch.compile(lambda y: F.mse_loss(y.tanh(), X), backend="aot_eager")
        loss((net := way.prepare(mlp()))(X)).backward()
        return gradients(net)

    agree(scenario)


def test_train_step_gives_gradients_to_weights_of_another_optimizer():
    def scenario(way):
        net = mlp()
        way.train_step(net, sgd(net[0]), loss=squares)(X)
        return weights(net), gradients(net[2])

    agree(scenario)


def test_a_failed_batch_does_not_spoil_the_next():
    net = refold.torch.prepare(Net(lambda net, x: x[(net.linear(X)[0] * 0).long() + 3].sum()))
    failed = net(torch.ones(2, requires_grad=True))
    with pytest.raises(IndexError):
        failed.backward()
    net(x := torch.ones(4, requires_grad=True)).backward()
    assert x.grad.tolist() == [0, 0, 0, 4]


def test_as_strided_counts_its_offset_from_the_storage():
    def function(net, x):
        known, waiting = (x + 1)[1:], net.linear(x)[1:]
        return [y.as_strided((2, 2), (2, 1), 5) * 2 for y in (known, waiting, x[1:])]

    agree(lambda way: way.prepare(Net(function))(X))


def test_a_tensor_that_is_only_shaped_like_an_output_needs_no_gradient():
    def scenario(way):
        y = (net := way.prepare(mlp()))(X)
        made = torch.zeros_like(y), torch.rand_like(y), y.new_ones(2), y.histc(), y.sign()
        (torch.ones_like(y) * net[2].bias).sum().backward()
        return [x.requires_grad for x in made], gradients(net)

    agree(scenario)


@pytest.mark.parametrize("then", ["hook", "again", "write"])
def test_a_retained_gradient_is_that_of_the_last_value_after_its_hooks(then):
    def scenario(way):
        (y := way.prepare(mlp())(X) * 1).retain_grad()
        {
            "hook": lambda: y.register_hook(lambda gradient: gradient * 10),
            "again": y.retain_grad,
            "write": lambda: y.mul_(3),
        }[then]()
        y.square().sum().backward()
        return y.grad

    agree(scenario)
