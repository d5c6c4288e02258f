"""The table from ATen to `ops`, beside PyTorch, on seeded shapes, strides and types."""

import random
import zlib

import pytest
import torch
from torch.nn import functional as F
from torch_steps import Function, assert_same_call

import refold.torch
from refold.torch.aten.table import TABLE

FLOATS = torch.float32, torch.float64
NUMBERS = (*FLOATS, torch.int64, torch.int32, torch.int8)
ANY = (*NUMBERS, torch.bool)


def tensor(rng, shape, dtype, low=-2, high=2):
    """Its memory may be in any order, and may have gaps."""
    order, step = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 1, 2])
    stored = torch.rand([*[shape[axis] for axis in order], step], dtype=torch.float64)
    stored = stored * (high - low) + low
    stored = stored > 0 if dtype == torch.bool else stored * (1 if dtype in FLOATS else 4)
    x = stored.to(dtype)[..., 0].permute([order.index(axis) for axis in range(len(shape))])
    return x.detach().requires_grad_(dtype in FLOATS)


def check(name, function, inputs, draws=2):
    for draw in range(draws):
        rng = random.Random(seed := zlib.crc32(f"{name}{draw}".encode()))
        torch.manual_seed(seed)
        model, given = refold.torch.prepare(Function(function), "keep"), inputs(rng)
        assert_same_call(model, Function(function), *given)
        assert not refold.torch.plan(model, *given).fallbacks


def sizes(rng, rank, least=1):
    return [rng.randint(least, 6) for _ in range(rank)]


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


ON_FLOATS = named(torch, "exp expm1 exp2 sin cos tanh erf atan sinh cosh asinh sigmoid round")
ON_FLOATS |= named(F, "silu mish gelu elu selu softplus softsign logsigmoid hardswish hardsigmoid")
ON_FLOATS |= named(F, "hardtanh relu6 leaky_relu tanhshrink softshrink")
ON_FRACTIONS = named(torch, "log log2 log10 log1p sqrt rsqrt asin acos atanh erfinv lgamma logit")
ON_NUMBERS = named(torch, "abs neg sign floor ceil trunc relu square logical_not isnan isfinite")
PAIRS = named(torch, "add mul maximum minimum fmax eq ne lt le gt ge logical_and logical_xor")
PAIRS_OF_NUMBERS = named(torch, "sub rsub div remainder fmod atan2")
PAIRS_OF_NUMBERS["floor_divide"] = lambda a, b: a.detach() // b.detach()


@pytest.mark.parametrize(
    ("functions", "dtypes", "bounds"),
    [(ON_FLOATS, FLOATS, (-3, 3)), (ON_FRACTIONS, FLOATS, (0.1, 0.9)), (ON_NUMBERS, NUMBERS, ())],
)
def test_functions_of_one_element(functions, dtypes, bounds):
    def inputs(rng):
        return [tensor(rng, sizes(rng, rng.randint(0, 3)), rng.choice(dtypes), *bounds)]

    for name, function in functions.items():
        check(name, function, inputs, draws=1)


@pytest.mark.parametrize("name", PAIRS | PAIRS_OF_NUMBERS)
def test_pairs_broadcast_and_promote(name):
    def inputs(rng):
        shape, dtypes = sizes(rng, 3), ANY if name in PAIRS else NUMBERS
        other = [rng.choice([1, size]) for size in shape[rng.randint(0, 3) :]]
        first = tensor(rng, shape, rng.choice(dtypes))
        return first, tensor(rng, other, rng.choice(dtypes), 0.5, 2)

    check(name, (PAIRS | PAIRS_OF_NUMBERS)[name], inputs, draws=3)


def written(x):
    y = x.clone()
    row = y[1]
    y[:, 1:].mul_(2)
    y.transpose(0, 2)[0] += x[..., 1].T
    row.add_(y[0].clone())
    y.view(-1)[::3] = 1 if y.is_contiguous() else 2
    return y, row


def rotated(x):
    angles = torch.arange(x.shape[1], dtype=x.dtype)[:, None]
    pairs = torch.view_as_complex(x[..., :2].contiguous()[..., None, :].clone())
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles)[None] * 2)


def places(x, axis):
    return (torch.arange(x.numel()).reshape(x.shape) * 7 + 3) % x.shape[axis]


# Each takes a tensor of three axes, of at least two elements each.
ON_ANY = {
    "views": lambda x: (x.flatten(1).T, x[None, :, -1, ::2], x.permute(2, 0, 1).squeeze()),
    "expand": lambda x: x[:, :1].expand(2, -1, 3, -1),
    "split": lambda x: (*x.split(2, 1), *x.unbind(-1), *x.chunk(2)),
    "join": lambda x: (torch.cat([x, x[:, :1]], 1), torch.stack([x, x], -1), x.repeat(2, 1, 2)),
    "move": lambda x: (x.flip(0, -1), x.roll((1, -2), (0, 2)), x.tril(1), x.triu()),
    "diagonal": lambda x: (x.diagonal(1, 0, 2), x[0].diag_embed(), x.unfold(1, 2, 1)),
    "pad": lambda x: F.pad(x, (1, 2, -1, 1)),
    "casts": lambda x: (x.double(), x.long(), x.bool(), x.new_ones(2), torch.full_like(x, 1)),
    "sum": lambda x: (x.sum(), x.sum((0, 2), keepdim=True), x.cumsum(1), x.any(1), x.all()),
    "where": lambda x: (torch.where(x != 0, x, 3), x.masked_fill(x[0] == 0, 1)),
    "gather": lambda x: (x.gather(1, places(x, 1)), x.index_select(2, places(x, 2)[0, 0])),
    "index": lambda x: (x[places(x, 0)[0], :, -1], x[:, places(x, 1)[0, 0]], x.take(places(x, 0))),
    "repeats": lambda x: x.repeat_interleave(2, 1),
}
ON_NUMERIC = {
    "writes": lambda x: written(x.contiguous()),
    "extremes": lambda x: (x.amax((0, 1)), x.min(), x.clamp(-1, 1), x.prod(1)),
    "scatter": lambda x: (x.scatter_add(1, places(x, 1), x), x.scatter(2, places(x, 2), 5)),
    "put": lambda x: x.index_put((places(x, 0)[:, 0, 0],), x, accumulate=True),
    "add at": lambda x: x.index_add(1, places(x, 1)[0, :, 0], x),
    "masked scatter": lambda x: x.masked_scatter(x > 0, x),
    "powers": lambda x: (x**2, x**3, 2.0**x, x.detach() // 2, x % 3),
    "search": lambda x: (
        torch.isin(x, x[0].contiguous()),
        torch.bucketize(x.contiguous(), torch.arange(3)),
    ),
}
ON_REAL = {
    "moments": lambda x: (x.mean(1), x.var((0, 2)), x.std(correction=0), x.norm(dim=-1)),
    "order": lambda x: (*x.max(1), x.argmin(), *x.sort(-1, descending=True), *x.topk(2, 0)),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(-1), x.logsumexp(0), F.normalize(x)),
    "products": lambda x: (x @ x.mT, x[0] @ x[0, 0], torch.einsum("abc,abd->cd", x, x)),
    "linear": lambda x: (F.linear(x, x[0], x[0, :, 0]), torch.baddbmm(x[..., :1], x, x.mT, beta=2)),
    "norms": lambda x: (
        F.layer_norm(x, x.shape[1:], x[0], x[1]),
        F.rms_norm(x, x.shape[-1:], x[0, 0]),
        F.group_norm(x, 1, x[0, :, 0]),
        F.instance_norm(x, eps=0.1),
    ),
    "edges": lambda x: (F.pad(x, (1, 1), "reflect"), F.pad(x, (2, 0), "replicate")),
    "losses": lambda x: (
        F.cross_entropy(x, places(x, 1)[:, 0], ignore_index=1, label_smoothing=0.1),
        F.cross_entropy(x, places(x, 1)[:, 0], x[0, :, 0].detach().exp(), reduction="none"),
        F.cross_entropy(x, x.softmax(1)),
        F.binary_cross_entropy_with_logits(x, x.detach().sigmoid()),
        F.kl_div(x.log_softmax(1), x.flip(0).softmax(1), reduction="batchmean"),
        F.mse_loss(x, x.flip(1)) + F.smooth_l1_loss(x, x.flip(2)),
    ),
    "embedding": lambda x: F.embedding(places(x, 1), x[0], padding_idx=1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x.flip(1), x, is_causal=True),
    "distances": lambda x: (torch.cdist(x, x.flip(0) + 1), torch.cdist(x, x * 2 + 1, p=1)),
    "mean at": lambda x: x.scatter_reduce(1, places(x, 1), x * 2, "mean", include_self=False),
    "complex": rotated,
}


@pytest.mark.parametrize("name", ON_ANY | ON_NUMERIC | ON_REAL)
def test_operators_on_three_axes(name):
    dtypes = ANY if name in ON_ANY else NUMBERS if name in ON_NUMERIC else FLOATS
    function = (ON_ANY | ON_NUMERIC | ON_REAL)[name]
    check(name, function, lambda rng: [tensor(rng, sizes(rng, 3, 2), rng.choice(dtypes))])


ON_IMAGES = {
    "convolution": lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], (2, 1), (1, 2), (1, 2), groups=2),
    "transposed": lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1),
    "one and three axes": lambda x, w: (
        F.conv1d(x[:, :2, 0], w[:, :, 0], padding="same"),
        F.conv3d(x[:, None], w[:, None], padding=1),
    ),
    "pooling": lambda x, w: (
        *F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (2, 3)),
        F.adaptive_max_pool2d(x, 1),
    ),
    "resizing": lambda x, w: [
        F.interpolate(x, size, mode=mode)
        for size, mode in [((9, 7), "nearest"), ((11, 4), "bilinear"), ((4, 8), "bicubic")]
    ],
    "patches": lambda x, w: (
        F.fold(F.unfold(x, 2, padding=1), x.shape[2:], 2, padding=1),
        F.pixel_shuffle(x, 2),
    ),
    "sampling": lambda x, w: F.grid_sample(x, w[: len(x), ..., :2] / 2, align_corners=False),
}


@pytest.mark.parametrize("name", ON_IMAGES)
def test_operators_on_images(name):
    def inputs(rng):
        shape, dtype = [rng.randint(1, 3), 4, *sizes(rng, 2, 4)], rng.choice(FLOATS)
        return tensor(rng, shape, dtype), tensor(rng, [4, 2, 3, 3], dtype)

    check(name, ON_IMAGES[name], inputs)


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
def test_recurrent_layers(kind):
    def layer():
        torch.manual_seed(0)
        return kind(3, 5, num_layers=2, bidirectional=True, batch_first=True)

    x = torch.randn(2, 4, 3, requires_grad=True)
    assert_same_call(refold.torch.prepare(layer(), "keep"), layer(), x)


def test_packed_sequences():
    class Packing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.LSTM(3, 5, bidirectional=True, bias=False)

        def forward(self, x):
            packed = torch.nn.utils.rnn.pack_padded_sequence(x, [2, 6, 1, 4], enforce_sorted=False)
            y, last = self.layer(packed)
            return y.data, last

    x = torch.randn(6, 4, 3, requires_grad=True)
    assert_same_call(refold.torch.prepare(Packing(), "keep"), Packing(), x)


def test_a_small_recurrent_layer_with_learnt_states():
    """Streaming finds sums over the slices in it, whose readers must wait for the loop's end."""

    def layer():
        torch.manual_seed(0)
        return torch.nn.LSTM(2, 3, num_layers=2, bidirectional=True)

    x, *states = (torch.randn(shape, requires_grad=True) for shape in [(3, 2), (4, 3), (4, 3)])
    ours, eager = refold.torch.prepare(layer(), "1GiB"), layer()
    given = x, *states
    torch.testing.assert_close(
        *[torch.autograd.grad(f(x, tuple(states))[0].square().sum(), given) for f in (ours, eager)]
    )


def test_draws_have_their_distributions():
    def draw(x):
        return torch.rand_like(x), torch.randn_like(x), torch.bernoulli(x), F.dropout(x, 0.25)

    drawn = refold.torch.prepare(Function(draw), "keep")(torch.full((100_000,), 0.3))
    assert [x.mean().item() for x in drawn] == pytest.approx([0.5, 0, 0.3, 0.3], abs=0.01)
    assert [x.var().item() for x in drawn] == pytest.approx([1 / 12, 1, 0.21, 0.03], abs=0.02)


def test_every_entry_names_an_operator():
    for entry in TABLE:
        name, _, overload = entry.removeprefix("complex ").partition(".")
        space, _, name = name.rpartition("::")
        if space not in ("", "refold"):  # it exists only where its library is installed
            continue
        operator = getattr(getattr(torch.ops, space or "aten"), name)
        assert (overload or "default") in [*operator.overloads(), "default"]
