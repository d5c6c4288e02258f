"""Options, refusals and plans."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed, FailOnRecompileLimitHit
from torch_memory import compiled, floor_of, peak_of

import refold
import refold.torch
from refold.report.findings import Findings


def network(width=32, layers=6):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)]
    return nn.Sequential(*blocks, nn.Linear(width, 1))


@pytest.fixture
def x():
    return torch.randn(256, 32)


def refusal(model, *inputs):
    with pytest.raises(BackendCompilerFailed) as failure:
        model(*inputs)
    assert isinstance(failure.value.inner_exception, refold.Error)
    return str(failure.value.inner_exception)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"options": {"memory": "1GiB"}}, "needs fullgraph=True"),
        ({"options": {"memory": "1GiB"}, "fullgraph": True, "dynamic": True}, "dynamic=False"),
        ({"options": {"memory": "plenty"}}, "not 'plenty'"),
        ({"options": {"memory": 0}}, "not 0"),
        ({"options": {"budget": "1GiB"}}, "no option 'budget'"),
        ({"mode": "max-autotune"}, "no mode 'max-autotune'"),
    ],
)
def test_bad_settings_are_named(x, settings, cause):
    assert cause in refusal(torch.compile(network(layers=1), backend="refold", **settings), x)


def test_a_second_shape_is_planned_or_refused_as_symbolic(x):
    fixed = compiled(network(layers=1), "1GiB")
    assert refold.torch.plan(fixed, x[:9]).peak_bytes < refold.torch.plan(fixed, x).peak_bytes
    with torch._dynamo.config.patch(recompile_limit=2), pytest.raises(FailOnRecompileLimitHit):
        fixed(x[:5])
    torch.compiler.reset()
    automatic = compiled(network(layers=1), "1GiB", dynamic=None)
    automatic(x)
    assert "symbolic shape" in refusal(automatic, x[:9])


def test_a_shape_that_depends_on_data_is_refused(x):
    assert "depends on the data" in refusal(compiled(lambda x: x[x > 0].sum(), "1GiB"), x)


def test_a_sparse_gradient_is_refused():
    assert "sparse" in refusal(compiled(nn.Embedding(9, 4, sparse=True), "auto"), torch.arange(3))


def test_the_floor_is_explained_and_accepted(x):
    model = network(layers=3)
    with pytest.raises(refold.BudgetError, match=r"Parameters.*pass of '\d\.\d/.*float32\[256, 32"):
        refold.torch.plan(compiled(model, "1kB"), x)
    floor = floor_of(model, x)
    assert "does not fit" in refusal(compiled(model, floor - 1), x)
    assert refold.torch.plan(compiled(model, floor), x).peak_bytes == floor


def test_settings_rank_as_elsewhere(x, monkeypatch):
    def recomputes(**settings):
        model = torch.compile(network(), backend="refold", fullgraph=True, **settings)
        return bool(refold.torch.plan(model, x).recomputed)

    monkeypatch.setenv("REFOLD_MEMORY", "sublinear")
    assert recomputes()
    with refold.options(memory="keep"):
        assert not recomputes()
        assert recomputes(options={"memory": "sublinear"})


def test_a_setting_outlasts_its_block_unless_it_was_refused(x):
    model = torch.compile(network(layers=3), backend="refold", fullgraph=True)
    with refold.options(memory="sublinear"):
        lean = refold.torch.plan(model, x)
    with refold.options(memory=1), pytest.raises(refold.BudgetError):
        model(x)
    assert refold.torch.plan(model, x) == lean


def test_a_plan_runs_nothing_and_shows_the_models_names(x):
    model = nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(), network())
    state = torch.get_rng_state()
    plan = refold.torch.plan(compiled(model, "sublinear"), x)
    assert model[0].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), state)
    assert "2.0.0/addmm" in plan.recomputed
    assert f"{plan.extra_time:+.1%}" in str(plan)
    assert "2.0.0.weight" in plan._repr_html_()
    assert Findings(plan).split["padding"] == 0


def test_a_plan_needs_a_whole_graph_of_ours(x):
    with pytest.raises(refold.Error, match="without reaching a graph"):
        refold.torch.plan(network(), x)
    with pytest.raises(refold.Error, match="fullgraph=True"):
        refold.torch.plan(compiled(network(layers=1), "auto", fullgraph=False), x)


def test_a_model_far_larger_than_the_machine_is_planned_on_the_meta_device():
    with torch.device("meta"):
        model, x = network(width=2**15), torch.empty(2**20, 2**15)
    assert refold.torch.plan(compiled(model, "700GiB"), x).recomputed


def test_compiling_inside_a_profiler_leaves_its_records_alone(x):
    model = network()
    ours = compiled(model, "keep")
    peak = peak_of(lambda: ours(x).sum().backward(), model, x)
    model.zero_grad()
    assert peak == pytest.approx(refold.torch.plan(ours, x).peak_bytes, rel=0.03)


def test_importing_the_backend_leaves_the_rest_of_refold_alone():
    code = "import sys, refold.torch; assert not {'llvmlite', 'refold.mx'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
