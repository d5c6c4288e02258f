"""NDArrays on a GPU behave as those on the CPU do."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import refold
from refold import mx
from refold.mx import context, nd
from refold.mx.compat.dtypes import CODED

VALUES = np.arange(24, dtype="float32").reshape(2, 3, 4)
KEYS = [
    1, -1, np.int64(0), (0, 1, 2), (..., slice(1, None, 2)), (slice(None), None), slice(5, 9),
    (slice(None), slice(None, None, -1)), [1, 0, 1], VALUES > 10, (0, np.array([2, 0])),
]  # fmt: skip


def test_arrays_move_between_devices(gpu):
    there = nd.array(VALUES).as_in_context(gpu)
    assert there.context == gpu
    assert isinstance(there._array.tensor, torch.Tensor)
    assert there.as_in_context(gpu) is there
    back = there.copyto(nd.zeros(VALUES.shape, dtype="float16"))
    there += 1
    there.wait_to_read()
    assert (back.context, back.dtype) == (mx.cpu(), np.float16)
    assert_array_equal(back.asnumpy(), VALUES)
    assert_array_equal(there.copyto(mx.cpu()).asnumpy(), VALUES + 1)
    assert repr(there[0, 0]).endswith("[1. 2. 3. 4.]\n<NDArray 4 @gpu(0)>")
    with gpu:
        assert [x.context for x in (nd.ones(2), nd.arange(3), nd.dot(there, there.T))] == [gpu] * 3


@pytest.mark.parametrize("dtype", sorted(map(str, CODED)))
def test_every_type_is_kept(dtype, gpu):
    array = nd.zeros((2, 3), gpu, dtype)
    array[1] = nd.array([0, 1, 2], gpu)
    assert array.dtype == np.dtype(dtype).type
    assert_array_equal(array.copy().asnumpy(), np.array([[0, 0, 0], [0, 1, 2]], dtype), strict=True)
    assert nd.zeros((0, 3), gpu, dtype).asnumpy().shape == (0, 3)


@pytest.mark.parametrize("key", KEYS, ids=lambda key: type(key).__name__)
def test_indexing_reads_and_writes_as_on_the_cpu(key, gpu):
    here, there = nd.array(VALUES), nd.array(VALUES, gpu)
    assert there[key].context == gpu
    assert_array_equal(there[key].asnumpy(), here[key].asnumpy(), strict=True)
    for array in here, there:
        array[key] = -1
    assert_array_equal(there.asnumpy(), here.asnumpy())


def test_views_share_memory_and_count_writes(gpu):
    array = nd.array(VALUES, gpu)
    version = array._version
    array.reshape(6, 4)[1:3][:] = nd.array([9, 8, 7, 6])
    flat = array.reshape(-1)
    flat[1:] = flat[:-1]  # overlapping
    assert array._version != version
    assert_array_equal(array.asnumpy().ravel()[:10], [0, 0, 1, 2, 3, 9, 8, 7, 6, 9])
    torch.from_dlpack(array).zero_()
    assert (array.sum().asscalar(), array._version) == (0, None)


def test_parts_that_lie_apart_are_copied_directly(gpu, monkeypatch):
    array = nd.array(VALUES, gpu)
    monkeypatch.setattr(torch.Tensor, "clone", None)
    array[0] = array[1]
    array[1:] = VALUES[::-1][1:]
    assert_array_equal(array.asnumpy(), VALUES[::-1])


@pytest.mark.gpu
def test_dlpack_shares_a_device_s_memory():
    array = nd.array(VALUES, mx.gpu())
    for exported in torch.from_dlpack(array), array.to_dlpack_for_write():
        shared = nd.from_dlpack(exported)
        shared += 1
        assert shared.context == mx.gpu()
    assert_array_equal(array.asnumpy(), VALUES + 2)


def test_mistakes_are_named(gpu):
    array = nd.array(VALUES, gpu)
    with pytest.raises(IndexError):
        array[2]
    with pytest.raises(refold.Error, match=r"shape \(2, 3, 4\).*\(5,\)"):
        array[:] = nd.ones(5, gpu)
    with pytest.raises(refold.Error, match="negative size"):
        nd.zeros((-2, 3), gpu)
    with pytest.raises(refold.Error, match=r"cannot allocate 4.*TiB"):
        nd.zeros((2**20, 2**20), gpu)
    assert_array_equal(array.asnumpy(), VALUES)


def test_what_is_saved_loads_with_no_gpu(gpu, tmp_path, monkeypatch):
    array = nd.array(VALUES, gpu)
    nd.save(tmp_path / "a.params", {"a": array})
    pickled = pickle.dumps(array)
    assert pickle.loads(pickled).context == gpu
    monkeypatch.setenv("REFOLD_GPU_AS_CPU", "1")
    for loaded in nd.load(tmp_path / "a.params")["a"], pickle.loads(pickled):
        assert loaded.context == mx.cpu()
        assert_array_equal(loaded.asnumpy(), VALUES)


@pytest.mark.parametrize(
    ("count", "installed", "cause"),
    [(0, False, r"refold\[gpu\]"), (0, True, "no CUDA device"), (2, True, r"gpu\(0\), gpu\(1\)")],
)
def test_a_missing_gpu_is_named_with_the_way_out(count, installed, cause, monkeypatch):
    monkeypatch.setattr(context, "count_gpus", lambda: count)
    monkeypatch.setattr(context, "has_gpu_libraries", lambda: installed)
    assert context.num_gpus() == count
    with pytest.raises(refold.Error, match=rf"gpu\(2\).*{cause}.*REFOLD_GPU_AS_CPU=1"):
        nd.ones(1, mx.gpu(2))


STEP = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[2:]))  # importing one of these fails
from refold import mx

net = mx.sym.FullyConnected(mx.sym.Variable("data"), num_hidden=4).tanh()
if sys.argv[1] == "run":
    net.simple_bind(mx.gpu(), data=(2, 3)).forward_backward()
else:
    with mx.gpu():
        assert net.plan(data=(2, 3)).peak_bytes > 32 * 2**20  # cuBLAS's workspace
"""


def test_the_runtime_needs_no_llvmlite(gpu):
    subprocess.run([sys.executable, "-c", STEP, "run", "llvmlite"], check=True)


def test_planning_for_a_gpu_needs_none_of_its_libraries():
    subprocess.run([sys.executable, "-c", STEP, "plan", "llvmlite", "torch", "triton"], check=True)
