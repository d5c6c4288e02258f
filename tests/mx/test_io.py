"""Iterators, RecordIO and pictures."""

import pickle
import struct
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import refold
from refold import mx
from refold.mx.pictures.colour import shift_hls

MAGIC = bytes.fromhex("0a23d7ce")
FIVE = np.arange(5)


def epochs(batches, count=2):
    """The labels and the pad of each batch of each epoch."""
    found = []
    for _ in range(count):
        found.append([(batch.label[0].asnumpy().tolist(), batch.pad) for batch in batches])
        batches.reset()
    return found


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("pad", [[([0, 1, 2], 0), ([3, 4, 0], 1)]] * 2),
        ("discard", [[([0, 1, 2], 0)]] * 2),
        ("roll_over", [[([0, 1, 2], 0)], [([3, 4, 0], 2), ([1, 2, 3], 0)]]),
    ],
)
def test_the_last_batch(ending, expected):
    assert epochs(mx.io.NDArrayIter(FIVE, FIVE, 3, last_batch_handle=ending)) == expected


def test_arrays_are_named_and_shuffled_together():
    np.random.seed(0)
    batches = mx.io.NDArrayIter({"z": FIVE, "a": mx.nd.array(-FIVE, dtype="int8")}, FIVE, 5, True)
    assert [(d.name, d.dtype) for d in batches.provide_data] == [("a", np.int8), ("z", np.float32)]
    (batch,) = batches
    assert_array_equal(-batch.data[0], batch.label[0])
    assert sorted(batch.data[1].asnumpy()) == list(FIVE) != list(batch.data[1].asnumpy())
    with pytest.raises(refold.Error, match="'softmax_label' has 4 samples, but 'data' has 5"):
        mx.io.NDArrayIter(FIVE, FIVE[:4])


def test_wrappers():
    def source():
        return mx.io.NDArrayIter(FIVE, FIVE, 3)

    first, second = epochs(source(), 1)[0]
    assert epochs(mx.io.ResizeIter(source(), 3, False)) == [
        [first, second, first],
        [second, first, second],
    ]
    joined = mx.io.PrefetchingIter([source(), source()], [{"data": "a"}, {"data": "b"}])
    assert [name for name, _ in joined.provide_data] == ["a", "b"]
    assert epochs(joined) == epochs(source())

    failing = source()
    failing.next = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        mx.io.PrefetchingIter(failing).next()


def test_csv(tmp_path):
    data, label = tmp_path / "data.csv", tmp_path / "label.csv"
    data.write_bytes(b"\xef\xbb\xbf1,2\r\n3,4\r\n5,6\r\n")
    label.write_text("0\n1\n2")
    batches = mx.io.CSVIter(data_csv=data, data_shape=(2, 1), label_csv=label, batch_size=2)
    assert epochs(batches) == [[([0, 1], 0), ([2, 0], 1)], [([1, 2], 0)]]
    assert_array_equal(batches.next().data[0], [[[1], [2]], [[3], [4]]])
    for text, cause in {"1,2,3": "3 values", "a,b": "no row of numbers", "": "empty"}.items():
        data.write_text(text)
        with pytest.raises(refold.Error, match=rf"data\.csv.*{cause}"):
            mx.io.CSVIter(data_csv=data, data_shape=2, batch_size=1)


def test_mnist(tmp_path):
    files = {"image": tmp_path / "images", "label": tmp_path / "labels"}
    files["image"].write_bytes(struct.pack(">4I", 0x803, 3, 1, 2) + bytes([0, 64, 128, 192, 0, 0]))
    files["label"].write_bytes(struct.pack(">2I", 0x801, 3) + bytes([7, 8, 9]))
    (batch,) = mx.io.MNISTIter(**files, batch_size=2, shuffle=False, flat=True)
    assert_array_equal(batch.data[0], [[0, 0.25], [0.5, 0.75]])
    assert_array_equal(batch.label[0], [7, 8])


def write_records(folder, records):
    writer = mx.recordio.MXIndexedRecordIO(folder / "a.idx", folder / "a.rec", "w")
    for key, record in enumerate(records):
        writer.write_idx(key, record)
    writer.close()
    return folder / "a.rec"


@given(
    st.lists(st.lists(st.just(MAGIC) | st.binary(max_size=4), max_size=6).map(b"".join), max_size=4)
)
def test_records_come_back_in_order_and_by_key(tmp_path, records):
    reader = mx.recordio.MXIndexedRecordIO(
        tmp_path / "a.idx", write_records(tmp_path, records), "r"
    )
    assert list(iter(reader.read, None)) == records
    twin = pickle.loads(pickle.dumps(reader))
    assert [twin.read_idx(key) for key in reversed(twin.keys)] == records[::-1]


def test_the_bytes_of_a_record_and_damage_to_them(tmp_path):
    path = write_records(tmp_path, [b"abcd" + MAGIC + b"e"])
    whole = MAGIC + b"\4\0\0\x20abcd" + MAGIC + b"\1\0\0\x60e\0\0\0"
    assert path.read_bytes() == whole
    for content, cause in {
        whole[:12]: "cut short",
        whole[:20]: "cut short",
        whole[1:]: "no RecordIO",
    }.items():
        path.write_bytes(content)
        with pytest.raises(refold.Error, match=rf"a\.rec.*{cause}"):
            mx.recordio.MXRecordIO(path, "r").read()
    header, rest = mx.recordio.unpack(mx.recordio.pack((0, [1, 2], 7, 0), b"xy"))
    assert (header.flag, header.label.tolist(), header.id, rest) == (2, [1, 2], 7, b"xy")
    with pytest.raises(refold.Error, match="too short"):
        mx.recordio.unpack(struct.pack("<IfQQ", 2**31, 0, 0, 0))


PICTURES = np.random.default_rng(0).integers(0, 256, (5, 10, 12, 3), np.uint8)  # red first


@pytest.fixture
def records(tmp_path):
    packed = [
        mx.recordio.pack_img((0, i, i, 0), x[..., ::-1], 3, ".png") for i, x in enumerate(PICTURES)
    ]
    return {"path_imgrec": write_records(tmp_path, packed), "data_shape": (3, 6, 8)}


def test_image_records_are_cropped_and_normalised(records, tmp_path):
    crops = PICTURES[:, 2:8, 2:10].transpose(0, 3, 1, 2).astype(float)
    batches = mx.io.ImageRecordIter(**records, batch_size=3, mean_r=10, std_b=2, mirror=True)
    expected = (crops[:3, ..., ::-1] - [[[10]], [[0]], [[0]]]) / [[[1]], [[1]], [[2]]]
    assert_array_equal(batches.next().data[0], expected)
    assert epochs(batches) == [[([3, 4, 0], 1)], [([1, 2, 3], 0), ([4, 0, 1], 2)]]
    centred = mx.io.ImageRecordIter(**records, batch_size=5, mean_img=tmp_path / "mean", scale=2)
    assert_allclose(centred.next().data[0], 2 * (crops - crops.mean(0)), atol=1e-4)
    part = mx.io.ImageRecordIter(
        **records, batch_size=2, num_parts=2, part_index=1, path_imgidx=tmp_path / "a.idx"
    )
    assert epochs(part, 1) == [[([3, 4], 0)]]


@pytest.mark.parametrize(
    "augmentation",
    [
        {"shuffle": True},
        {"rand_crop": True, "pad": 2},
        {"rand_mirror": True},
        {"random_resized_crop": True, "min_random_area": 0.3, "max_aspect_ratio": 0.2},
        {"max_rotate_angle": 20, "max_shear_ratio": 0.1, "min_random_scale": 0.5},
        {"brightness": 0.3, "contrast": 0.3, "saturation": 0.3, "pca_noise": 0.1},
        {"random_h": 30, "random_s": 30, "random_l": 30},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_augmentation_depends_on_the_seed_alone(records, augmentation):
    def batch(**settings):
        return (
            mx.io.ImageRecordIter(**records, batch_size=5, **augmentation, **settings)
            .next()
            .data[0]
            .asnumpy()
        )

    assert_array_equal(batch(preprocess_threads=1), batch(preprocess_threads=3))
    assert not np.array_equal(batch(), batch(seed=1))


def test_shifts_of_hue():
    assert_allclose(shift_hls(PICTURES[0], 0, 0, 0), PICTURES[0], atol=0.01)
    assert_allclose(shift_hls(np.array([[[255, 0, 0]]]), 60, 0, 0), [[[0, 255, 0]]], atol=0.01)


def test_image_errors_name_their_cause(records, tmp_path, monkeypatch):
    with pytest.raises(refold.Error, match="did you mean 'rand_mirror'"):
        mx.io.ImageRecordIter(**records, batch_size=1, rand_miror=True)
    with pytest.raises(refold.Error, match="1 labels, but label_width is 2"):
        mx.io.ImageRecordIter(**records, batch_size=1, label_width=2).next()
    write_records(tmp_path, [mx.recordio.pack((0, 0, 0, 0), b"not a picture")])
    with pytest.raises(refold.Error, match=r"record 0 of .*a\.rec: cannot decode"):
        mx.io.ImageRecordIter(**records, batch_size=1).next()
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(refold.Error, match=r"refold\[image\]"):
        mx.image.imdecode(b"")


def test_image_functions(records, tmp_path):
    record = mx.recordio.MXRecordIO(records["path_imgrec"], "r").read()
    assert_array_equal(mx.recordio.unpack_img(record)[1], PICTURES[0, ..., ::-1])
    (tmp_path / "a.png").write_bytes(mx.recordio.unpack(record)[1])
    picture = mx.image.imread(tmp_path / "a.png")
    assert_array_equal(picture, PICTURES[0])
    assert mx.image.resize_short(picture, 5).shape == (5, 6, 3)
    assert mx.image.center_crop(picture, (20, 10))[1] == (0, 2, 12, 6)
    row = mx.nd.array([[0, 8, 16, 40]])
    for interp, expected in {0: [0], 1: [12], 2: [10.5], 3: [16]}.items():
        assert_allclose(mx.image.imresize(row, 1, 1, interp), [expected])

    listed = mx.image.ImageIter(1, (3, 6, 8), imglist=[[4, "a.png"]], path_root=tmp_path, mean=True)
    packed = mx.image.ImageIter(1, **records, mean=True)
    expected = (PICTURES[0, 2:8, 2:10] - [123.68, 116.28, 103.53]).transpose(2, 0, 1)
    for batches, label in ((listed, 4), (packed, 0)):
        batch = batches.next()
        assert_allclose(batch.data[0][0], expected, atol=1e-4)
        assert batch.label[0].asscalar() == label
