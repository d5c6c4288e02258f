"""Shapes that are known in part, and NumPy's notation for them."""

import threading

import pytest
from numpy.testing import assert_array_equal

from refold import mx

S, nd = mx.sym, mx.nd


def var(*shape):
    return S.var("x", shape=shape)


def in_numpy_notation(shape):
    return tuple(size or -1 for size in shape) or None


def conv(x, **settings):
    return S.Convolution(x, kernel=(3, 3), num_filter=5, **settings)


@pytest.mark.parametrize("numpy", [False, True])
@pytest.mark.parametrize(
    ("make", "given", "expected"),
    [
        (S.sin, [()], ()),
        (S.dot, [(0, 3, 4), (4, 5)], (0, 3, 5)),
        (S.batch_dot, [(0, 3, 4), (0, 4, 5)], (0, 3, 5)),
        (S.batch_dot, [(0, 3, 4), (0, 0, 5)], ()),
        (S.broadcast_add, [(0, 3), (1, 3)], (0, 3)),
        (S.where, [(0, 2), (0, 2), (0, 2)], ()),
        (S.where, [(0,), (2, 2), (2, 2)], ()),
        (conv, [(0, 10, 8, 0)], (0, 5, 6, 0)),
        (lambda x: S.Deconvolution(x, kernel=(3, 3), num_filter=5), [(0, 2, 8, 8)], (0, 5, 10, 10)),
        (lambda x: S.Pooling(x, kernel=(2, 2), stride=(2, 2)), [(0, 3, 8, 0)], (0, 3, 4, 0)),
        (lambda x: S.Pooling(x, global_pool=True), [(2, 3, 0, 0)], (2, 3, 1, 1)),
        (lambda x: S.Embedding(x, input_dim=9, output_dim=4), [(0, 5)], (0, 5, 4)),
        (lambda x, i: S.pick(x, i, axis=1), [(0, 3, 3), (0, 3)], (0, 3)),
        (lambda x: x.transpose((0, 3, 2, 1)), [(0, 3, 5, 7)], (0, 7, 5, 3)),
        (lambda x: x.sum(axis=1), [(0, 3, 4)], (0, 4)),
        (lambda x: x.reshape((-1, 12)), [(0, 3, 4)], (0, 12)),
        (lambda x: x.split(3)[0], [(0, 6)], (0, 2)),
        (lambda x: x.slice((None, 3), (5, 10), (3, 3)), [(0, 20)], (0, 3)),
        (lambda x: x.slice_axis(0, 0, 5), [(10, 0)], (5, 0)),
        (lambda x: x.slice_axis(1, 0, 5), [(10, 0)], (10, 0)),
    ],
)
def test_known_sizes_flow_forwards(make, given, expected, numpy):
    net = make(*[S.var(f"x{number}") for number in range(len(given))])
    written = in_numpy_notation if numpy else tuple
    with mx.np_shape(numpy):
        assert net.infer_shape_partial(*map(written, given))[1] == [written(expected)]


@pytest.mark.parametrize(
    ("net", "result", "expected"),
    [
        (var().transpose((1, 2, 0)), (2, 3, 4), (4, 2, 3)),
        (var(3, 0).transpose(), (2, 0), (3, 2)),
        (var(0, 10).split(10, squeeze_axis=True)[1], (5,), (5, 10)),
        (var(0).split(3, axis=0, squeeze_axis=True)[1], (1,), (3,)),
        (var(0, 0, 0).split(3, axis=-2)[1], (3, 5, 2), (3, 15, 2)),
        (conv(var(0, 10, 0, 0), pad=(1, 1)), (4, 5, 32, 32), (4, 10, 32, 32)),
        (conv(var(0, 0, 0, 2), dilate=(1, 2), layout="NHWC"), (4, 6, 6, 5), (4, 8, 10, 2)),
        (conv(var(0, 10, 0, 0), stride=(2, 1)), (4, 5, 6, 6), (4, 10, 0, 8)),
        (S.where(S.var("c"), var(), S.var("y")), (2, 3), (2, 3)),
    ],
)
def test_known_sizes_flow_backwards(net, result, expected):
    net = net + S.var("result", shape=result)
    assert net.infer_shape_partial()[0][net.list_arguments().index("x")] == expected


@pytest.mark.parametrize("net", [conv(var()), S.FullyConnected(var(), num_hidden=4)])
def test_parameters_are_unknown_while_the_data_is(net):
    assert net.infer_shape_partial() == ([(), (), ()], [()], [])


def test_numpy_notation_has_scalars_and_empty_arrays(tmp_path):
    with mx.np_shape():
        assert S.ones(()).eval()[0].shape == nd.arange(3)[1].shape == ()
        assert nd.random.uniform(shape=()).shape == ()
        assert S.sin(S.var("x")).simple_bind(x=(0, 2)).forward()[0].shape == (0, 2)
        assert_array_equal(S.concat(S.zeros((0, 2)), S.ones((1, 2)), dim=0).eval()[0], [[1, 1]])
        scalar = nd.array(3)
        scalar[:] = 4
        nd.save(tmp_path / "arrays", [scalar, nd.ones((0, 2))])
    loaded = nd.load(tmp_path / "arrays")
    assert ([a.shape for a in loaded], loaded[0].asscalar()) == ([(), (0, 2)], 4)
    assert nd.arange(3)[1].shape == nd.random.uniform(shape=()).shape == (1,)


def test_the_notation_is_set_for_a_block_a_function_or_a_class_in_one_thread():
    @mx.use_np_shape
    class Decorated:
        called = staticmethod(mx.is_np_shape)
        read = property(lambda self: mx.is_np_shape())

    assert [Decorated.called(), Decorated().read, mx.use_np_shape(mx.is_np_shape)()] == [True] * 3
    seen = []
    with mx.np_shape():
        thread = threading.Thread(target=lambda: seen.append(mx.is_np_shape()))
        thread.start()
        thread.join()
        seen.append(mx.set_np_shape(True))
    assert (seen, mx.is_np_shape()) == ([False, True], False)
