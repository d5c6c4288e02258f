"""What scripts written for MXNet count on beyond its operators."""

import multiprocessing
import subprocess
import sys
from operator import attrgetter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx
from refold.mx.compat import private

X = mx.sym.var("x")


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        (IndexError, lambda: mx.nd.zeros(3)[3]),
        (ValueError, lambda: mx.nd.zeros(3).asscalar()),
        (ValueError, lambda: bool(mx.nd.zeros(3))),
        (ValueError, lambda: X.bind(mx.cpu(), {})),
        (TypeError, lambda: X.bind(mx.cpu(), {"x": 1})),
        (AssertionError, lambda: mx.metric.create("unheard of")),
        (RuntimeError, lambda: mx.nd.depth_to_space(mx.nd.zeros((1, 3, 2, 2)), block_size=2)),
        (mx.base.NotImplementedForSymbol, lambda: bool(X)),
    ],
)
def test_errors_are_of_mxnets_kind_too(kind, mistake):
    with pytest.raises(kind) as caught:
        mistake()
    assert isinstance(caught.value, refold.Error)


def test_run_restores_numpys_old_names(tmp_path):
    (script := tmp_path / "old.py").write_text(
        "import numpy as np\n"
        "print(np.float is float, np.int is int, np.bool is np.bool_, np.product([2, 3]))"
    )
    command = [sys.executable, "-m", "refold", "run", script]
    assert subprocess.check_output(command, text=True) == "True True True 6\n"


def test_run_gives_libraries_what_they_reach_for(tmp_path):
    (script := tmp_path / "library.py").write_text(
        "import pickle, threading, multiprocessing, numpy as np, mxnet as mx, refold.settings\n"
        "from mxnet.contrib.amp import amp\n"
        "from mxnet.metric import ndarray\n"
        "assert ndarray is mx.nd and multiprocessing.pool.Pool\n"
        "assert float(mx.nd.full(1, 2.5).asnumpy()) == 2.5 and int(np.ones((1, 1))) == 1\n"
        "try: float(np.ones(2))\n"
        "except TypeError: print('refused')\n"
        "assert mx.Context.__module__ == 'mxnet.context'\n"
        "assert b'mxnet' not in pickle.dumps(mx.cpu())\n"
        "assert not amp._amp_initialized\n"
        "amp.init()\n"
        "show = lambda: print(refold.settings.current_options().precision)\n"
        "threading.Thread(target=show).start()"
    )
    command = [sys.executable, "-m", "refold", "run", script]
    assert subprocess.check_output(command, text=True) == "refused\nhalf\n"


def test_every_private_name_is_found():
    for path in private.NAMES:
        assert attrgetter(path)(mx) is not None


def test_a_library_keeps_a_registry_of_its_own():
    class Base:
        def __init__(self, size=0):
            self.size = size

    mine = mx.registry.get_register_func(Base, "thing")(type("Mine", (Base,), {}))
    create = mx.registry.get_create_func(Base, "thing")
    assert mx.registry.get_registry(Base) == {"mine": mine}
    assert (create("MINE", 2).size, create(thing="mine", size=3).size) == (2, 3)
    assert mx.registry.get_registry(mx.optimizer.Optimizer)["sgd"] is mx.optimizer.SGD


@pytest.mark.parametrize("first", ["pass", "import mxnet"])
def test_gluoncv_s_check_of_pytorch_does_not_stop_it(first, tmp_path):
    """A package of that name, which goes about it in the same order."""
    (package := tmp_path / "gluoncv").mkdir()
    (package / "data.py").touch()
    (package / "check.py").write_text("def _require_pytorch_version(*_): raise RuntimeError")
    (package / "__init__.py").write_text(
        "from .check import _require_pytorch_version\nimport mxnet\nfrom . import data\n"
        "try: _require_pytorch_version('1.4.0', '2.0.0')\nexcept ImportError: print('alone')"
    )
    (script := tmp_path / "train.py").write_text(f"{first}\nimport gluoncv")
    command = [sys.executable, "-m", "refold", "run", script]
    assert subprocess.check_output(command, text=True) == "alone\n"


def test_an_array_iterator_shows_its_arrays():
    batches = mx.io.NDArrayIter(np.eye(2), np.arange(2), 1)
    (data,), (label,) = batches.data, batches.label
    assert (data[0], label[0]) == ("data", "softmax_label")
    assert_array_equal(data[1].asnumpy(), np.eye(2))
    assert_array_equal(label[1].asnumpy(), [0, 1])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_goes_on_with_prefetched_batches():
    batches = mx.io.PrefetchingIter(mx.io.NDArrayIter(np.arange(4), batch_size=1))
    batches.next()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int(sum(batch.data[0].asscalar() for batch in batches)))
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 1 + 2 + 3


def test_a_reshaped_executor_shares_its_outputs():
    exe = (X + 1).simple_bind(mx.cpu(), x=(3, 2))
    exe.reshape(x=(1, 2)).forward()
    assert_array_equal(exe.outputs[0], [[1, 1], [0, 0], [0, 0]])


def test_a_symbol_block_is_cast_saved_and_exported(tmp_path):
    net = mx.sym.FullyConnected(X, mx.sym.var("w", dtype="float32"), num_hidden=2, no_bias=True)
    module = mx.mod.Module(mx.sym.BatchNorm(net, name="bn"), ["x"], None)
    module.bind([("x", (1, 3))])
    module.init_params(arg_params={"w": mx.nd.full((2, 3), 0.5)}, allow_missing=True)
    module.save_checkpoint(tmp_path / "a", 0)
    block = mx.gluon.SymbolBlock.imports(
        tmp_path / "a-symbol.json", "x", tmp_path / "a-0000.params"
    )
    expected = block(mx.nd.ones((1, 3)))
    block.cast("float16")
    block.export(tmp_path / "b", 3)
    block.save_parameters(tmp_path / "plain")
    saved = mx.nd.load(tmp_path / "plain")
    assert (saved["w"].dtype, saved["bn_gamma"].dtype) == (np.float16, np.float32)
    assert set(mx.model.load_params(tmp_path / "b", 3)[1]) == {"bn_moving_mean", "bn_moving_var"}
    again = mx.gluon.SymbolBlock.imports(
        tmp_path / "b-symbol.json", "x", tmp_path / "b-0003.params"
    )
    found = again(mx.nd.ones((1, 3), dtype="float16"))
    assert found.dtype == np.float16
    assert_allclose(found, expected, rtol=1e-3)
