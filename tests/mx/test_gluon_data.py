"""Gluon's data sets, samplers, loader and transforms."""

import gc
import gzip
import io
import multiprocessing
import os
import pickle
import signal
import struct
import tarfile
import threading
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx, system
from refold.mx.gluon import data
from refold.mx.gluon.data.dataloader import _MultiWorkerIter
from refold.mx.gluon.data.vision import transforms

# Python 3.12 warns of any fork beside threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

PICTURE = np.random.RandomState(0).randint(0, 256, (9, 12, 3)).astype("uint8")
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "thread_pool": True}]


def numbers(count=7):
    return data.SimpleDataset(list(range(count)))


def listed(loader):
    return [batch.asnumpy().tolist() for batch in loader]


def test_views_of_a_data_set():
    assert [list(numbers().shard(3, part)) for part in range(3)] == [[0, 1, 2], [3, 4], [5, 6]]
    assert list(numbers().filter(lambda n: n % 2).take(2)) == [1, 3]
    assert len(numbers().take(None)) == len(numbers().take(99)) == 7
    pairs = data.ArrayDataset([1, 2], "ab")
    assert list(pairs.transform_first(lambda n: -n)) == [(-1, "a"), (-2, "b")]
    assert list(pairs.transform(lambda n, letter: letter * n, lazy=False)) == ["a", "bb"]


@pytest.mark.parametrize(
    ("ending", "passes"),
    [
        ("keep", [[[0, 1, 2], [3, 4]]] * 2),
        ("discard", [[[0, 1, 2]]] * 2),
        ("rollover", [[[0, 1, 2]], [[3, 4, 0], [1, 2, 3]]]),
    ],
)
def test_the_last_batch(ending, passes):
    loader = data.DataLoader(numbers(5), 3, last_batch=ending)
    for expected in passes:
        assert len(loader) == len(expected)
        assert listed(loader) == expected


def test_interval_sampler():
    sampler = mx.gluon.contrib.data.IntervalSampler
    assert list(sampler(7, 3)) == [0, 3, 6, 1, 4, 2, 5]
    assert list(once := sampler(7, 3, rollover=False)) == [0, 3, 6]
    assert len(once) == 3


@pytest.mark.parametrize("workers", WORKERS)
def test_batches_keep_their_order_and_types(workers):
    pictures, labels = mx.nd.arange(14).reshape((7, 2)), np.arange(7, dtype="int32")
    samples = data.ArrayDataset(pictures, labels).transform_first(lambda x: x * 2)
    loader = data.DataLoader(samples, 3, pin_memory=True, **workers)
    next(iter(loader))  # a pass that is dropped leaves nothing for the next
    xs, ys = zip(*loader, strict=True)
    assert_array_equal(np.concatenate(xs), pictures.asnumpy() * 2)
    assert [y.asnumpy().tolist() for y in ys] == [[0, 1, 2], [3, 4, 5], [6]]
    assert (ys[0].dtype, xs[0].context) == (np.int32, mx.cpu_pinned())


@pytest.mark.skipif(not system.forks(), reason="workers are threads")
def test_workers_draw_their_own_repeatable_random_numbers():
    def draws():
        mx.random.seed(1)
        noisy = numbers(4).transform(lambda _: [np.random.rand(), mx.nd.uniform().asscalar()])
        loader = data.DataLoader(noisy, 1, num_workers=2)
        return np.ravel(listed(loader) + listed(loader)).tolist()

    first = draws()
    assert len(set(first)) == 16
    assert draws() == first


def test_a_forked_worker_runs_compiled_kernels():
    net = mx.gluon.nn.Dense(64, in_units=128)
    net.initialize()
    net.hybridize()
    x = mx.nd.ones((128, 128))
    expected = net(x).sum().asscalar()  # which starts this process's threads
    loader = data.DataLoader(numbers(2).transform(lambda _: net(x).sum()), 2, num_workers=1)
    assert listed(loader) == [[[expected]] * 2]


@pytest.mark.parametrize("workers", WORKERS)
def test_an_error_in_reading_reaches_the_loop(workers):
    with pytest.raises(ZeroDivisionError):
        list(data.DataLoader(numbers().transform(lambda n: 1 / (n - 4)), 2, **workers))


def test_workers_are_threads_where_a_process_cannot_fork(monkeypatch):
    monkeypatch.setattr(system, "forks", lambda: False)
    loader = data.DataLoader(numbers(2).transform(lambda _: os.getpid()), 2, num_workers=2)
    assert listed(loader) == [[os.getpid()] * 2]


@pytest.mark.skipif(not system.forks(), reason="workers are threads")
def test_a_killed_worker_is_reported():
    doomed = numbers().transform(lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(refold.Error, match="killed by SIGKILL, as when memory runs out"):
        list(data.DataLoader(doomed, 2, num_workers=1))


def test_a_stuck_worker_is_reported():
    release = threading.Event()
    stuck = numbers(1).transform(lambda _: release.wait())
    with pytest.raises(refold.Error, match="pass a longer timeout"):
        list(data.DataLoader(stuck, 1, num_workers=1, thread_pool=True, timeout=0.01))
    release.set()


@pytest.mark.skipif(not system.forks(), reason="workers are threads")
def test_workers_end_with_the_last_pass():
    others = set(multiprocessing.active_children())
    batches = iter(data.DataLoader(numbers(4), 2, num_workers=2))
    assert len(set(multiprocessing.active_children()) - others) == 2
    assert listed(batches) == [[0, 1], [2, 3]]
    del batches
    gc.collect()
    assert not set(multiprocessing.active_children()) - others


def test_an_iterator_on_a_pool_of_the_callers_own():
    """As GluonCV's loader of random sizes makes one."""
    with multiprocessing.pool.ThreadPool(1) as pool:
        read = lambda samples, batchify, _: pickle.dumps(batchify(samples))  # noqa: E731
        assert list(_MultiWorkerIter(pool, sum, [[1, 2], [3, 4]], worker_fn=read)) == [3, 7]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: data.DataLoader(numbers()), "needs a batch_size"),
        (lambda: data.DataLoader(numbers(), 0), "at least 1"),
        (lambda: data.DataLoader(numbers(), 2, True, data.RandomSampler(7)), "shuffle must be"),
        (lambda: data.DataLoader(numbers(), 2, batch_sampler=[[0]]), "omit them"),
        (lambda: data.DataLoader(numbers(), 2, last_batch="pad"), "keep, discard, rollover"),
        (lambda: list(data.DataLoader([[1], [1, 2]], 2)), r"shapes \(1,\), \(2,\)"),
        (lambda: data.ArrayDataset([1], [1, 2]), "one length, but got 1, 2"),
        (lambda: numbers().shard(2, 2), "no shard 2"),
        (lambda: data.vision.MNIST("absent"), "needs train-images-idx3-ubyte.gz or"),
        (lambda: data.vision.ImageFolderDataset("absent"), "no such folder"),
        (lambda: transforms.Resize(-3)(mx.nd.array(PICTURE)), "above 0"),
        (lambda: transforms.CropResize(8, 0, 5, 5)(mx.nd.array(PICTURE)), "not inside 12 x 9"),
        (lambda: transforms.ToTensor()(mx.nd.ones((2, 2))), "needs an image or a batch"),
        (lambda: transforms.Normalize((0, 1, 2))(mx.nd.ones((4, 2, 2))), "3 numbers for 4 chan"),
        (lambda: transforms.Rotate(5)(mx.nd.array(PICTURE, dtype="uint8")), "takes float32"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(refold.Error, match=cause):
        call()


def test_mnist_from_compressed_files(tmp_path, monkeypatch):
    monkeypatch.setenv("MXNET_HOME", str(tmp_path))
    (folder := tmp_path / "datasets/fashion-mnist").mkdir(parents=True)
    pictures = struct.pack(">4I", 0x803, 9, 12, 3) + PICTURE.tobytes()
    (folder / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(pictures))
    (folder / "t10k-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 9) + bytes(range(9)))
    picture, label = data.vision.FashionMNIST(train=False)[4]
    assert_array_equal(picture.asnumpy(), PICTURE[4, ..., None], strict=True)
    assert (label, label.dtype) == (4, np.int32)


def test_cifar_from_its_archive(tmp_path):
    planes = np.resize(PICTURE, (3, 32, 32))
    member, content = tarfile.TarInfo("cifar-100-binary/test.bin"), b"\x05\x40" + planes.tobytes()
    member.size = len(content)
    with tarfile.open(tmp_path / "cifar-100-binary.tar.gz", "w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    for fine, expected in ((False, 5), (True, 64)):
        ((picture, label),) = data.vision.CIFAR100(tmp_path, fine, train=False)
        assert_array_equal(picture.asnumpy(), planes.transpose(1, 2, 0))
        assert label == expected
    with pytest.raises(refold.Error, match=r"not a whole archive with cifar-100-binary/train\.bin"):
        data.vision.CIFAR100(tmp_path)


def test_wikitext_from_its_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "wikitext-2-v1.zip", "w") as archive:
        archive.writestr("wikitext-2/wiki.valid.tokens", " b a b \n\n c b \n")
    text = mx.gluon.contrib.data.text.WikiText2(tmp_path, "validation", seq_len=3)
    found = [" ".join(text.vocabulary.to_tokens(x.asnumpy().tolist())) for row in text for x in row]
    assert found == ["b a b", "a b <eos>", "<eos> c b", "c b <eos>"]


@pytest.mark.parametrize("workers", WORKERS)
def test_pictures_from_records(tmp_path, workers):
    records = mx.recordio.MXIndexedRecordIO(tmp_path / "a.idx", tmp_path / "a.rec", "w")
    for n in range(12):
        header = mx.recordio.IRHeader(0, n, n, 0)
        records.write_idx(n * 2, mx.recordio.pack_img(header, PICTURE // (n + 1), img_fmt=".png"))
    records.close()
    for x, y in data.DataLoader(data.vision.ImageRecordDataset(tmp_path / "a.rec"), 1, **workers):
        assert_array_equal(x.asnumpy()[0], PICTURE[..., ::-1] // int(y.asscalar() + 1))
    assert y.asscalar() == 11


def test_pictures_from_folders(tmp_path):
    from PIL import Image

    for name in ("dog/b.PNG", "cat/a.png"):
        (tmp_path / name).parent.mkdir()
        Image.fromarray(PICTURE).save(tmp_path / name)
    (tmp_path / "cat/notes.txt").touch()
    with pytest.warns(UserWarning, match="notes.txt"):
        pictures = data.vision.ImageFolderDataset(tmp_path)
    assert (pictures.synsets, len(pictures), pictures[1][1]) == (["cat", "dog"], 2, 1)
    assert_array_equal(pictures[1][0].asnumpy(), PICTURE)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "float64"])
@pytest.mark.parametrize("method", range(5))
def test_both_ways_to_resize_agree(dtype, method):
    picture = mx.nd.array(PICTURE, dtype=dtype)
    resized = transforms.Resize((6, 18), interpolation=method)(picture).asnumpy()
    assert_array_equal(resized, mx.image.imresize(picture, 6, 18, method).asnumpy(), strict=True)


def test_a_picture_of_a_new_size_compiles_nothing(monkeypatch):
    monkeypatch.setattr(mx.imperative.evaluation, "compile_step", None)
    steps = [transforms.RandomColorJitter(0.1, 0.1, 0.1, 0.1), transforms.RandomLighting(0.1)]
    steps += [transforms.Resize(256, True), transforms.RandomResizedCrop(224)]
    steps += [transforms.RandomFlipLeftRight(), transforms.ToTensor(), transforms.Normalize(0.5, 2)]
    assert transforms.Compose(steps)(mx.nd.ones((300, 401, 3), dtype="uint8")).shape == (
        3,
        224,
        224,
    )


@pytest.mark.parametrize(("p", "expected"), [(0, [0, 1]), (1, [1, 0])])
def test_a_random_flip_takes_its_probability(p, expected):
    picture = mx.nd.arange(2).reshape((1, 2, 1))
    for _ in range(10):
        flipped = mx.nd.image.random_flip_left_right(picture, p=p)
        assert flipped.asnumpy().ravel().tolist() == expected


def test_random_flips_go_both_ways():
    mx.random.seed(0)
    picture = mx.nd.array(PICTURE, dtype="uint8")
    for flip, axis in (
        (transforms.RandomFlipLeftRight(), 1),
        (transforms.RandomFlipTopBottom(), 0),
    ):
        seen = {flip(picture).asnumpy().tobytes() for _ in range(20)}
        assert seen == {PICTURE.tobytes(), np.flip(PICTURE, axis).tobytes()}


def test_saturation_moves_towards_grey():
    grey = PICTURE @ [[0.299], [0.587], [0.114]]
    changed = mx.nd.image.random_saturation(mx.nd.array(PICTURE), 0.25, 0.25)
    assert_allclose(changed.asnumpy(), 0.25 * PICTURE + 0.75 * grey, rtol=1e-5)
