"""PyTorch's own database of operators, under `prepare` beside eager PyTorch: `make operators`.

Each operator gets some of its own samples, the same with values from the edges of its domain, and
the calls that it must refuse. An operator that Refold refuses for depending on data is skipped.
"""

import itertools
import random

import pytest
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as trees
from torch_outcomes import FINITE_EDGES, INFINITE_EDGES, assert_same_outcome

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLES, EDGE_SAMPLES = 10, 3  # for each operator
MOST_SAMPLES = 200  # to choose from
EDGES = {
    "finite": (torch.float32, FINITE_EDGES),
    "infinite": (torch.float32, INFINITE_EDGES),
    "integers": (torch.int64, (0, 1, -1, 2, -3, 70)),
}
# Finite differences side with Refold: at repeated indices, and through the mean and deviation.
EAGER_GRADIENT_IS_WRONG = {"native_group_norm", *(f"nn.functional.max_unpool{n}d" for n in "123")}
GRADIENT_IS_REFUSED = {"to_sparse"}
# PyTorch leaves these open at edge values: the order of ties, boundaries that are not sorted,
# indices out of range, a negative length.
UNDEFINED = {"topk", "msort", "bucketize", "_unsafe_masked_index", "polar"}
# Where PyTorch gives NaN for these follows from the order of its arithmetic, as when an infinite
# weight meets padding. At an infinite place, its `grid_sample` can end the process.
ERRATIC_AT_INFINITY = {
    *("var_mean", "std_mean", "native_group_norm", "native_layer_norm", "_softmax_backward_data"),
    *(f"nn.functional.{name}" for name in ("interpolate", "upsample_bilinear", "embedding_bag")),
    *(f"nn.functional.{name}" for name in ("scaled_dot_product_attention", "relu6", "grid_sample")),
    *(f"nn.functional.conv{kind}{n}d" for kind in ("", "_transpose") for n in "123"),
    *("grid_sampler_2d", "grid_sampler_3d", "nn.functional.softshrink"),
}

each_operator = pytest.mark.parametrize("op", database.op_db, ids=lambda op: op.full_name)


@pytest.fixture(autouse=True)
def visible_draws(monkeypatch):
    """The database would put the generator's state back, and so hide that an operator is random."""
    monkeypatch.setattr(database, "wrapper_set_seed", lambda op, *args, **named: op(*args, **named))
    torch.manual_seed(0)


def samples_of(op, dtype, count):
    if dtype not in op.supported_dtypes("cpu"):
        pytest.skip(f"takes no {dtype}")
    learns = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    learns = learns and op.full_name not in EAGER_GRADIENT_IS_WRONG | GRADIENT_IS_REFUSED
    made = op.sample_inputs("cpu", dtype, requires_grad=learns)
    samples = list(itertools.islice(made, MOST_SAMPLES))
    random.Random(op.full_name).shuffle(samples)
    return samples[:count]


def check(op, sample, change=lambda x: x, **how):
    leaves, tree = trees.tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def call(*tensors):
        given = iter(tensors)
        filled = [next(given) if torch.is_tensor(x) else x for x in leaves]
        args, named = trees.tree_unflatten(filled, tree)
        return op(*args, **named)

    assert_same_outcome(
        call,
        *[change(x) for x in leaves if torch.is_tensor(x)],
        has_values=not (op.has_nondeterministic_output or "empty" in op.name),
        ends=sample.output_process_fn_grad,
        **how,
    )


@each_operator
def test_samples(op):
    for sample in samples_of(op, torch.float32, SAMPLES):
        check(op, sample)


@each_operator
@pytest.mark.parametrize("kind", EDGES)
def test_edges(op, kind):
    dtype, values = EDGES[kind]
    if op.name in UNDEFINED or (kind == "infinite" and op.name in ERRATIC_AT_INFINITY):
        pytest.skip("PyTorch has no one answer")

    def at_edges(x):
        if x.dtype != dtype or x.layout is not torch.strided:
            return x
        edges = torch.tensor(values)[torch.randint(len(values), x.shape)]
        return edges.to(dtype).requires_grad_(x.requires_grad)

    for sample in samples_of(op, dtype, EDGE_SAMPLES):
        check(op, sample, at_edges, tolerance=2e-3)  # terms as large as 200 cancel


@each_operator
def test_errors(op):
    if op.name == "multinomial":
        pytest.skip("asked for no draws, PyTorch raises and Refold gives none")
    for error in op.error_inputs("cpu") if op.error_inputs_func else ():
        if "out" not in error.sample_input.kwargs:  # some take only one type, which is no value
            check(op, error.sample_input)
