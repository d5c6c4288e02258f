import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import refold
from refold import mx
from refold.cli import main
from refold.cli.batch import largest

SHAPE = (8, 3, 12, 12)
SHAPED = ("net", "--shape", "data=8,3,12,12")


def network():
    x = mx.sym.Variable("data")
    for layer in range(3):
        x = mx.sym.Convolution(x, kernel=(3, 3), pad=(1, 1), num_filter=8, name=f"conv{layer}")
        x = mx.sym.tanh(x, name=f"act{layer}")
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(x, num_hidden=4, name="fc"), name="softmax")


def learning(net):
    return {name: "write" for name in net.list_arguments() if name.endswith(("weight", "bias"))}


@pytest.fixture(autouse=True)
def params(tmp_path, monkeypatch):
    """A folder with two epochs of a checkpoint, and an input. Gives the later parameters."""
    monkeypatch.chdir(tmp_path)
    net, rng = network(), np.random.default_rng(0)
    shapes = dict(zip(net.list_arguments(), net.infer_shape(data=SHAPE)[0], strict=True))
    for epoch in (2, 10):
        params = {name: mx.nd.array(rng.normal(0, 0.1, shapes[name])) for name in learning(net)}
        mx.model.save_checkpoint("net", epoch, net, params, {})
    np.save("x.npy", rng.random(SHAPE))
    return params


def refold_says(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_help_imports_nothing_heavy():
    result = python("-X", "importtime", "-m", "refold", "plan", "--help")
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "Examples:" in result.stdout
    assert "click" in imported
    assert not imported & {"numpy", "rich", "llvmlite", "refold.mx"}


def test_version():
    assert refold_says("--version").startswith("refold 0.")


def test_a_gpu_is_planned_for_where_there_is_none():
    peak = json.loads(refold_says("plan", *SHAPED, "--gpu", "--json"))["peak_bytes"]
    net = network()
    assert peak != net.plan(learning(net), data=SHAPE).peak_bytes
    with mx.gpu():
        assert peak == net.plan(learning(net), data=SHAPE).peak_bytes


def test_plan_agrees_with_the_library():
    data = json.loads(refold_says("plan", *SHAPED, "--memory", "sublinear", "--json"))
    net = network()
    for row in data["settings"]:
        with refold.options(memory=row["memory"]):
            assert row["peak_bytes"] == net.plan(learning(net), data=SHAPE).peak_bytes
    assert {row["memory"] for row in data["settings"]} == {"keep", "auto", "sublinear"}
    assert sum(data["split"].values()) == data["peak_bytes"]


@pytest.mark.parametrize("model", [["."], ["net-symbol.json", "net-0002.params"]])
def test_plan_prints_plain_text_and_writes_a_page(model):
    output = refold_says("plan", *model, "-s", "8x3x12x12", "--compare", "keep", "--html", "p.html")
    assert "fc_weight" in output
    assert output.isascii()
    assert "\x1b" not in output
    assert "fc_weight" in Path("p.html").read_text()


def test_names_stay_text_on_a_terminal():
    name = "[red]:smile:\x1b[2J"
    mx.sym.FullyConnected(mx.sym.Variable("data"), num_hidden=4, name=name).save("odd.json")
    assert r"[red]:smile:\x1b[2J_weight" in refold_says("plan", "odd.json", "-s", "2,3")


def test_max_batch_fits_and_the_next_does_not():
    flags = "--memory", "300KiB", "--inference", "--compare", "keep"
    data = json.loads(refold_says("plan", *SHAPED, *flags, "--max-batch", "--json"))
    assert data["peak_bytes"] <= 300 * 1024
    larger = f"{data['max_batch'] + 1},3,12,12"
    assert "does not fit" in CliRunner().invoke(main, ["plan", "net", "-s", larger, *flags]).output


@pytest.mark.parametrize("limit", [0, 1, 37, 10**6])
@pytest.mark.parametrize("guess", [1, 37, 5000])
def test_the_search_finds_the_limit_from_any_guess(limit, guess):
    assert largest(lambda n: n <= limit, guess) == limit


def test_predict_uses_the_last_epoch(params):
    arrays = {"data": mx.nd.array(np.load("x.npy")), "softmax_label": mx.nd.zeros(8)}
    expected = network().bind(mx.cpu(), params | arrays).forward()[0].asnumpy()
    np.savez("x.npz", data=np.load("x.npy"), notes=np.zeros(1))
    refold_says("predict", "net", "-i", "x.npy", "-o", "y.npy")
    refold_says("predict", "net", "-i", "x.npz", "-o", "y.npz")
    refold_says("predict", "net", "--epoch", "2", "-i", "data=x.npy", "-o", "early.npy")
    np.testing.assert_array_equal(np.load("y.npy"), expected)
    with np.load("y.npz") as archive:
        np.testing.assert_array_equal(archive["softmax_output"], expected)
    assert not np.allclose(np.load("early.npy"), expected)


def test_export_is_checked_before_it_replaces_a_file(monkeypatch):
    assert "agrees" in refold_says("export", *SHAPED, "--dynamic-batch")
    written = Path("net.onnx").read_bytes()
    monkeypatch.setattr("refold.cli.export.TOLERANCE", -1)
    result = CliRunner().invoke(main, ["export", *SHAPED, "--epoch", "2"])
    assert "is off by" in result.output
    assert Path("net.onnx").read_bytes() == written
    assert not list(Path().glob("*.refold"))


@pytest.mark.slow
def test_bench_names_the_kernels_inside_loops():
    net, shape = network(), (64, 3, 12, 12)
    with refold.options(memory=1), pytest.raises(refold.BudgetError) as refusal:
        net.plan(learning(net), joint=True, data=shape)
    budget = refusal.value.smallest_bytes
    flags = "--steps", "2", "--joint", "--json", "--memory", str(budget)
    data = json.loads(refold_says("bench", "net", "-s", "64,3,12,12", *flags))
    assert data["steps"] == 2
    assert data["peak_bytes"] <= budget
    assert data["measured_bytes"] > 0
    assert any(kernel["slices"] > 1 and kernel["nodes"] for kernel in data["slowest"])
    assert 0 < sum(kernel["share"] for kernel in data["slowest"]) <= 1.001


def test_run_gives_a_script_its_arguments_settings_and_status(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("script.py").write_text(
        "import sys, mxnet as mx\n"
        "from refold.settings import current_options\n"
        "print(sys.argv[1:], current_options().memory, mx.nd.ones(1, mx.gpu()).context)\n"
        "sys.exit(3)\n"
    )
    result = python("-m", "refold", "run", "-m", "1MB", "--gpu-as-cpu", "script.py", "--help")
    assert (result.stdout, result.returncode) == ("['--help'] 1000000 cpu(0)\n", 3)
    assert "REFOLD_GPU_AS_CPU=1" in python("-m", "refold", "run", "script.py").stderr


@pytest.mark.slow
def test_the_demo_learns_alike_in_both_runs():
    output = refold_says("demo", "--steps", "6", "--layers", "1", "--batch", "4", "-m", "sublinear")
    rows = [line.split() for line in output.splitlines() if line.strip()[:2].strip().isdigit()]
    losses = np.array([row[1:] for row in rows if len(row) == 3], float)
    assert losses[-1, 0] < losses[0, 0]
    np.testing.assert_allclose(losses[:, 0], losses[:, 1], atol=0.01)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("plot", "No such command"),
        ("plan absent", "there is no model absent"),
        ("plan net", "give the shape of 'data'"),
        ("plan net -s dta=8,3,12,12", "did you mean 'data'"),
        ("plan net -s data=8,three", "expected sizes"),
        ("plan net -s 8,5,12,12", "conv0"),
        ("plan net -s 8,3,12,12 -m lots", "'lots'"),
        ("plan net -s 8,3,12,12 -m 1KB", "the smallest budget"),
        ("plan net -s 8,3,12,12 --max-batch", "needs a budget"),
        ("plan net -s 8,3,12,12 --dtype data=real", "real"),
        ("plan net -s 8,3,12,12 --html net-symbol.json", "reads that file"),
        ("plan net -s 8,3,12,12 --html absent/p.html", "no folder"),
        ("plan net --epoch 3", "net-0003.params"),
        ("predict net -i net-symbol.json", "not an .npy"),
        ("predict net -i x.npy -o x.npy", "reads that file"),
        ("predict net -i x.npy -o y.txt", "must end in"),
        ("bench net", "give the shape of 'data'"),
    ],
)
def test_a_mistake_is_one_line(command, cause):
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code
    assert result.output.count("\n") == 1
    assert cause in result.output


@pytest.mark.parametrize(
    ("value", "dtype"), [(2**24 + 1, "float32"), (0.5, "int32"), (1e9, "float16")]
)
def test_predict_refuses_a_value_that_the_input_cannot_hold(value, dtype):
    mx.model.save_checkpoint("copy", 0, mx.sym.identity(mx.sym.var("data")), {}, {})
    np.save("wide.npy", np.array([1, value]))
    result = CliRunner().invoke(main, ["predict", "copy", "-i", "wide.npy", "--dtype", dtype])
    assert result.exit_code == 1
    assert f"cannot hold {value}" in result.output
