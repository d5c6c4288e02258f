"""Operators at the edges of their domains, and on values that PyTorch refuses, beside PyTorch.

`make operators` does the same for all of PyTorch's database.
"""

import gc
import itertools
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_outcomes import FINITE_EDGES, assert_same_outcome
from torch_steps import Function, assert_same_call, recording_everything

import refold
import refold.torch

EDGES = (*FINITE_EDGES, math.inf, -math.inf)


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def each_on_its_own_input(functions):
    """One step for many functions, whose gradients must not be added together."""
    return lambda *inputs: [f(x) for f, x in zip(functions, inputs, strict=True)]


ONE_ELEMENT = {
    "powers": named(torch, "exp expm1 exp2 log log2 log10 log1p sqrt rsqrt reciprocal square")
    | {f"x**{n}": lambda x, n=n: x**n for n in (0, 0.5, -0.5, 1, 3, -1, -2, 1.5)}
    | {"0**x": lambda x: 0.0**x, "2**x": lambda x: 2.0**x},
    "angles": named(torch, "tanh atan asin acos sinh cosh asinh acosh atanh erf erfinv sinc"),
    "steps": named(torch, "abs neg sign sgn floor ceil trunc round frac nan_to_num logit")
    | {"clamp": lambda x: x.clamp(-1, 1), "crossed": lambda x: x.clamp(1, -1)},
    "smooth": named(F, "sigmoid silu mish gelu elu selu celu softplus softsign logsigmoid")
    | named(torch.special, "entr ndtr"),
    "bent": named(F, "relu relu6 leaky_relu hardtanh hardswish hardsigmoid hardshrink softshrink"),
}


@pytest.mark.parametrize("family", ONE_ELEMENT)
def test_functions_of_one_element(family):
    functions = ONE_ELEMENT[family].values()
    inputs = [torch.tensor(EDGES, requires_grad=True) for _ in functions]
    assert_same_outcome(each_on_its_own_input(functions), *inputs)


PAIRS = named(torch, "add mul div pow maximum minimum fmax fmin atan2 hypot remainder fmod")
PAIRS |= named(torch, "xlogy logaddexp copysign clamp_min clamp_max")
PAIRS["rounded division"] = lambda a, b: a.div(b, rounding_mode="floor")


@pytest.mark.parametrize("name", PAIRS)
def test_functions_of_two_elements(name):
    a, b = torch.tensor(list(itertools.product(EDGES, EDGES))).T.contiguous()
    assert_same_outcome(PAIRS[name], a.requires_grad_(), b.requires_grad_())


ON_ROWS = {
    "norms": [lambda x, p=p: x.norm(p, -1) for p in (0, 0.5, 1, 1.5, 2, 3, math.inf, -math.inf)],
    "moments": [lambda x: x.std(-1), lambda x: torch.std_mean(x, -1)[0], lambda x: x.var(-1)],
    "extremes": [lambda x: x.amax(-1), lambda x: x.min(), lambda x: x.max(-1).values],
    "products": [lambda x: x.prod(-1), lambda x: x.cumprod(-1), lambda x: x.logsumexp(-1)],
    "singular values": [lambda x: torch.linalg.norm(x - x.detach(), "nuc")],
    "directions": [F.normalize, lambda x: F.cosine_similarity(x, x.flip(0))],
    "distances": [lambda x: torch.cdist(x, x), lambda x: torch.cdist(*[x.repeat(5, 1)] * 2)],
    "losses": [
        lambda x: F.binary_cross_entropy(x.sigmoid(), (x.flip(1) > 0).float(), reduction="none"),
        lambda x: F.binary_cross_entropy_with_logits(x, (x.flip(1) > 0).float()),
        lambda x: F.huber_loss(x, x.flip(1)),
    ],
}


@pytest.mark.parametrize("family", ON_ROWS)
def test_rows_of_zeros_ties_and_saturation(family):
    rows = [[0, 0, 0], [1, 1, 1], [0, 2, 2], [-0.0, 0, 3], [20, -20, 1], [-120, 120, 0]]
    inputs = [torch.tensor(rows, requires_grad=True) for _ in ON_ROWS[family]]
    assert_same_outcome(each_on_its_own_input(ON_ROWS[family]), *inputs)


def grid_of(*shape):
    return torch.linspace(-1.7, 1.9, math.prod(shape)).sin().mul(1.5).reshape(shape)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.adaptive_avg_pool2d(x, (4, 3)),
        lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
        lambda x: F.conv_transpose2d(x, torch.ones(1, 2, 3, 3), stride=2),
        lambda x: F.interpolate(x[0], 10, mode="linear"),
        lambda x: F.grid_sample(x, grid_of(1, 5, 5, 2), align_corners=False),
    ],
    ids=["adaptive", "largest", "transposed", "resized", "sampled"],
)
def test_a_missing_pixel_reaches_only_its_own_windows(function):
    x = torch.arange(49.0).cos().reshape(1, 1, 7, 7)
    x[0, 0, 0, 0], x[0, 0, 5:, 5:] = math.nan, -math.inf
    torch.testing.assert_close(
        refold.torch.prepare(Function(function), "keep")(x), function(x), equal_nan=True
    )


def test_integers_at_their_edges():
    a, b = torch.tensor(list(itertools.product([0, 7, -7, 2**40], [1, -2, 3, 63, 64, 70]))).T
    assert_same_outcome(lambda a, b: (a // b, a % b, a.fmod(b), a >> b, a.pow(b)), a, b)


def test_a_long_running_sum_does_not_drift():
    assert_same_outcome(lambda x: x.cumsum(0)[-1], torch.full((2_000_000,), 0.1))


REFUSED = {
    "target": lambda x: F.binary_cross_entropy(x.sigmoid(), x * 255),
    "probability": lambda x: F.binary_cross_entropy(x + 1, x),
    "cholesky": lambda x: torch.linalg.cholesky(-x),
    "inverse": lambda x: torch.linalg.inv(x * 0),
    "quotient": lambda x: x.long() // x.long(),
    "remainder": lambda x: x.long() % x.long(),
    "assertion": lambda x: (torch._assert_async((x > 0).all(), "some are 0"), x + 1)[1],
    "bernoulli": lambda x: torch.bernoulli(x * 2),
    "deviation": lambda x: torch.normal(x, -x),
    "index": lambda x: x.index_add(0, -x[0].long(), x),
    "label": lambda x: F.multi_margin_loss(x, x[0].long() + 1),
    "offsets": lambda x: F.embedding_bag(x[0].long(), x, x[0].long()),
    "type": lambda x: x.long().mul_(0.5),
    "shape": lambda x: x[0].clone().add_(x),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_pytorch_refuses_is_refused(name):
    with pytest.raises((RuntimeError, IndexError)) as eager:
        REFUSED[name](torch.eye(2))
    with recording_everything(), pytest.raises((RuntimeError, IndexError)) as ours:
        refold.torch.prepare(Function(REFUSED[name]), "1GiB")(torch.eye(2))
    assert isinstance(ours.value, torch.linalg.LinAlgError) == (
        eager.type is torch.linalg.LinAlgError
    )


def test_a_step_that_meets_a_bad_value_changes_nothing():
    layer = nn.Linear(2, 2)
    before = layer.weight.detach().clone()

    def loss(layer, x):
        return F.binary_cross_entropy(layer(x).sigmoid(), x)

    step = refold.torch.train_step(layer, torch.optim.SGD(layer.parameters(), 1), loss=loss)
    with pytest.raises(refold.Error, match="targets of binary_cross_entropy"):
        step(torch.full((3, 2), 255.0))
    assert torch.equal(layer.weight, before)


@pytest.mark.parametrize("settings", [{"scale_grad_by_freq": True}, {"sparse": True}], ids=str)
def test_embeddings(settings):
    ids = torch.tensor([[0, 1, 1], [3, 1, 0]])
    table = torch.randn(5, 2, requires_grad=True)
    assert_same_outcome(lambda ids, x: F.embedding(ids, x, padding_idx=3, **settings), ids, table)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("has_last_offset", [False, True])
def test_bags_of_embeddings(mode, has_last_offset):
    def bags():
        torch.manual_seed(0)
        return nn.EmbeddingBag(6, 3, mode=mode, padding_idx=2, include_last_offset=has_last_offset)

    ids, offsets = torch.tensor([1, 1, 4, 2, 5, 0, 2]), torch.tensor([0, 3, 3, 4, 7])
    assert_same_call(refold.torch.prepare(bags(), "1GiB"), bags(), ids, offsets)


def test_a_write_to_an_empty_slice_changes_nothing():
    def write(x):
        y = x * 2
        y[1:1] = 5
        y[:, 3:].mul_(x[:, 3:])
        return y

    assert_same_outcome(write, torch.randn(2, 3, requires_grad=True))


def test_pytorchs_named_tuples_are_returned():
    largest = refold.torch.prepare(Function(lambda x: x.max(1)), "1GiB")(torch.eye(2))
    assert largest.indices.tolist() == [0, 1]


def written_into_16_bits(x):
    narrow = torch.zeros_like(x, dtype=torch.float16)
    narrow[:] = x
    return narrow.float()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.bfloat16().float(),
        lambda x: x.to(torch.float16).float(),
        lambda x: (x.half() * 1000).isinf(),
        written_into_16_bits,
    ],
    ids=["method", "type", "overflow", "write"],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_a_cast_to_16_bits_rounds(function, autocast):
    x = torch.linspace(-100, 100, 12)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert torch.equal(refold.torch.prepare(Function(function), "1GiB")(x), function(x))


def test_a_fraction_of_16_bits_stays_below_one():
    draw = refold.torch.prepare(Function(lambda x: torch.rand_like(x).max()), "1GiB")
    assert 0.99 < draw(torch.zeros(10_000, dtype=torch.bfloat16)) < 1


@pytest.mark.parametrize("backward", [None, "retained", "last"])
def test_a_call_lets_go_of_its_batch(backward):
    layer, batch = refold.torch.prepare(nn.Linear(4, 4)), torch.ones(3, 4)
    layer(batch.clone())
    alive, output = weakref.ref(batch), layer(batch)
    if backward:
        output.sum().backward(retain_graph=backward == "retained")
    if backward != "last":
        del output
    gc.disable()  # it must not wait for a collection
    try:
        del batch
        assert alive() is None
    finally:
        gc.enable()


def test_a_place_that_is_filled_twice_counts_once():
    x, value = torch.randn(3, 4, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    assert_same_outcome(lambda x, at, v: x.index_fill(1, at, v), x, torch.tensor([2, 2, 0]), value)
