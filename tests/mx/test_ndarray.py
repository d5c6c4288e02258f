"""Arrays, their views and their memory."""

import os
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from refold import mx

nd = mx.nd


def test_arrays_are_float32_copies():
    source = np.arange(3)
    array = nd.array(source)
    source[0] = 9
    assert (array.dtype, array.context) == (np.float32, mx.cpu())
    assert_array_equal(array.asnumpy(), [0, 1, 2])
    assert nd.array(array.astype("int8")).dtype == np.int8
    assert_array_equal(nd.arange(1, 4, 2, repeat=2).asnumpy(), [1, 1, 3, 3])
    assert repr(nd.full((1, 2), 7)) == "\n[[7. 7.]]\n<NDArray 1x2 @cpu(0)>"


def test_views_write_through_and_share_a_version():
    array = nd.zeros((2, 3))
    row, run, element = array[1], array[0, 2:], array.reshape(-1)[0]
    for view in (row, run, element):
        before = array._version
        view += 1
        assert array._version == row._version > before
    assert_array_equal(array.asnumpy(), [[1, 0, 1], [1, 1, 1]])
    assert element.shape == (1,)


# Which of these share memory is as in MXNet 1.9.1.
VIEWS = np.s_[0:1, 0], np.s_[0, 1:3], np.s_[::5], np.s_[2:1:-1], None, ..., (), np.s_[:, :], (0, 0)
COPIES = np.s_[:, 0], np.s_[::2], np.s_[::-1], np.s_[1, ::-1], np.s_[1:2, ::2], np.s_[:, :2], [0]


@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize("key", [*VIEWS, *COPIES], ids=str)
def test_only_adjacent_elements_in_order_are_a_view(key, recording):
    array = nd.ones((3, 4))
    array.attach_grad()
    with mx.autograd.record() if recording else mx.autograd.pause():
        part = array[key]
    array[:] = 0
    assert_array_equal(part, 0 if key in VIEWS else 1)


def test_a_split_along_a_later_axis_copies():
    array = nd.ones((1, 4))
    mx.gluon.utils.split_data(array, 2, batch_axis=1)[0][:] = 0
    assert_array_equal(array, 1)


def test_indexing_with_arrays_copies():
    array = nd.arange(4)
    chosen = array[nd.array([3, 0])]
    assert_array_equal(chosen.asnumpy(), [3, 0])
    chosen[:] = 9
    array[[1, 2]] = 5
    assert [element.asscalar() for element in array] == [0, 5, 5, 3]


def test_numpy_cannot_write_unseen():
    array = nd.ones(2)
    assert not np.asarray(array).flags.writeable
    np.array(array)[0] = array.asnumpy()[1] = 5
    assert_array_equal(array, [1, 1])
    assert isinstance(np.float32(2) * array, nd.NDArray)


def test_results_can_go_to_given_arrays():
    x, out = nd.array([-1, 2]), nd.zeros(2)
    assert nd.relu(x, out=out) is out
    assert_array_equal(out, [0, 2])
    assert_array_equal(x.copyto(out), x)
    assert_array_equal(pickle.loads(pickle.dumps(x[::-1])), [2, -1])


def test_filling_needs_no_temporary_and_memory_is_aligned():
    source = np.ones(2**20, "float64")
    tracemalloc.start()
    array = nd.array(source)
    array[:] = source
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * 4 * source.size
    assert array._array.ctypes.data % 64 == 0


def test_a_context_block_sets_the_default():
    with mx.Context("cpu", 1):
        assert nd.zeros(1).context == mx.cpu(1)
    assert mx.current_context() == mx.cpu()
    assert mx.context.num_gpus() == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: nd.zeros(2, mx.gpu()), r"gpu\(0\) is not available"),
        (lambda: nd.arange(2, ctx=mx.gpu()), r"gpu\(0\) is not available"),
        (lambda: nd.zeros((2, -1)), "negative size"),
        (lambda: nd.zeros((2**40, 2**40)), "cannot allocate"),
        (lambda: nd.zeros(2.5), "whole numbers"),
        (lambda: nd.zeros(2, dtype="complex64"), "not a supported dtype"),
        (lambda: nd.array([[1], [2, 3]]), "cannot make an NDArray"),
        (lambda: nd.zeros(2)[2], "out of bounds"),
        (lambda: nd.zeros(2).copyto(nd.zeros((3, 2))), "cannot write shape"),
        (lambda: nd.zeros(2).asscalar(), "not a single number"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(mx.MXNetError, match=cause):
        call()


def test_helpers_for_tests():
    mx.test_utils.assert_almost_equal(nd.ones(2), np.full(2, 1.00001))
    with pytest.raises(AssertionError):
        mx.test_utils.assert_almost_equal(nd.ones(2), np.full(2, 1.1))
    with mx.test_utils.environment("REFOLD_TEST_VARIABLE", "1"):
        assert os.environ["REFOLD_TEST_VARIABLE"] == "1"
    assert "REFOLD_TEST_VARIABLE" not in os.environ


def test_every_way_of_writing_changes_the_version():
    array = nd.ones((2, 2))
    for write in (
        lambda: array.__iadd__(1),
        lambda: array.__setitem__(np.array([0.0]), 3),
        lambda: nd.sqrt(array, out=array),
        lambda: nd.ones((2, 2), out=array),
        lambda: nd.zeros((2, 2)).copyto(array),
        lambda: array.expand_dims(0, inplace=True).__imul__(2),
        lambda: array.detach().__setitem__(0, 1),
    ):
        version = array._version
        write()
        assert array._version > version


def test_dlpack_shares_memory_whose_writes_cannot_be_seen():
    array = nd.zeros((2, 3))
    outside = np.from_dlpack(array[1])
    twin = nd.from_dlpack(array.to_dlpack_for_write())
    twin[1] = 5
    assert array._version is twin._version is None
    assert_array_equal(array.asnumpy(), [[0, 0, 0], [5, 5, 5]])
    del array, twin
    assert_array_equal(outside, [5, 5, 5])

    source = np.arange(3, dtype="int32")
    for adopted in (nd.from_dlpack(source), nd.from_numpy(source)):
        adopted += 1
    assert_array_equal(source, [2, 3, 4])
    with pytest.raises(mx.MXNetError, match="from_dlpack cannot take this str"):
        nd.from_dlpack("text")


def test_an_executor_sees_writes_through_dlpack():
    net = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=32, no_bias=True, name="fc")
    executor = net.simple_bind(mx.cpu(), "null", data=(16, 32))
    weight = nd.from_dlpack(executor.arg_dict["fc_weight"])
    for value in (1, 2):
        weight[:] = value
        assert_array_equal(
            executor.forward(data=nd.ones((16, 32)))[0], np.full((16, 32), 32 * value)
        )


def test_shapes_change_as_in_numpy():
    array = nd.arange(6).reshape(1, 2, 3)
    assert_array_equal(nd.moveaxis(array, 0, -1), np.moveaxis(array.asnumpy(), 0, -1))
    assert_array_equal(array[0, 0].broadcast_to((2, 3)), [[0, 1, 2]] * 2)
    assert_array_equal(nd.concatenate([array, array], axis=2).shape, (1, 2, 6))
    assert_array_equal(nd.linspace(0, 1, 2, endpoint=False), [0, 0.5])


@pytest.mark.parametrize(
    ("touch", "advice"),
    [
        (lambda: nd.ones(1).attach_grad(stype="csr"), "sparse storage"),
        (lambda: nd.sparse.csr_matrix, "dense arrays"),
        (lambda: nd.ones(1).tostype("csr"), "sparse storage"),
        (lambda: nd.zeros(1, stype="row_sparse"), "sparse storage"),
    ],
)
def test_what_is_out_of_scope_says_what_to_do(touch, advice):
    with pytest.raises(mx.MXNetError, match=advice):
        touch()
