"""CSV files, lists of pictures and indexes, as people save them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import refold
from refold import mx
from refold.mx.formats import lists


def read(tmp_path, text, labels=None, width=2, **settings):
    (tmp_path / "data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    if labels is not None:
        (tmp_path / "labels.csv").write_text(labels)
        settings["label_csv"] = tmp_path / "labels.csv"
    batches = mx.io.CSVIter(
        data_csv=tmp_path / "data.csv", data_shape=width, batch_size=1, **settings
    )
    return np.concatenate([batch.data[0].asnumpy() for batch in batches])


@pytest.mark.parametrize(
    "text",
    [
        "1,0.5\n3,-4\n",
        "\ufeff1,0.5\r\n3,-4",
        "1,0.5\r3,-4\r",
        "1;0,5\n3;-4\n",
        "1\t0.5\n3\t\N{MINUS SIGN}4\n",
        "1  0.5\n 3 -4\n",
        '"1","0.5"\n"3","-4"\n',
        "Measurements\n\nx,y\n1,0.5\n,\n3,-4\n\n",
        "# a note\n1, 0.5,,\n3, -4 # another\n",
    ],
)
def test_a_table_gives_the_clean_files_rows(tmp_path, text):
    assert_array_equal(read(tmp_path, text), [[1, 0.5], [3, -4]])


@pytest.mark.parametrize(
    ("text", "dtype", "cause"),
    [
        ("1,2\n#N/A,4\n", "float32", "line 2: '#N/A' is not a number"),
        ("#DIV/0!,2\n3,4\n", "float32", "line 1: '#DIV/0!' is not a number"),
        ("1,2\n,4\n", "float32", "line 2: a cell is empty"),
        ("1,2\nx,y\n", "float32", "line 2: 'x' is not a number"),
        ("1,2\n3\n", "float32", "line 2 has 1 values"),
        ("1;1,234\n", "float32", "line 1: '1,234' has a comma"),
        ("1,1e39\n", "float32", "line 1: 1e39 is out of the range"),
        ("1,2\n3,300\n", "uint8", "line 2: 300 is out of the range"),
        ("1,2.5\n", "int32", "line 1: 2.5 is not a whole number"),
        (b"1,2\n\xff,4\n", "float32", "line 2 is not UTF-8"),
    ],
)
def test_a_bad_row_is_named(tmp_path, text, dtype, cause):
    with pytest.raises(refold.Error, match=rf"data\.csv: {cause}"):
        read(tmp_path, text, dtype=dtype)


def test_wide_integers_keep_every_digit(tmp_path):
    assert read(tmp_path, f"{2**53 + 1},3.0\n", dtype="int64").tolist() == [[2**53 + 1, 3]]


def test_labels_never_shift(tmp_path):
    with pytest.raises(refold.Error, match=r"3 samples, but .* has 2; line 2 of .* is empty"):
        read(tmp_path, "1\n2\n3\n", "1\n\n3\n", width=1)
    with pytest.raises(refold.Error, match="samples and labels may not match"):
        read(tmp_path, "1\n\n3\n4\n", "1\n2\n\n4\n", width=1)


@pytest.mark.parametrize(
    "text",
    [
        "0\t1.5\ta b.png\n0\t2\t#2.png\n",
        "id,label,file\r\n0,1.5,a b.png\r\n\r\n0,2,#2.png",
        "0 1.5 a b.png\n0 2 #2.png\n",
        "0;1,5;a b.png\n0;2;#2.png\n",
    ],
)
def test_a_list_keeps_every_picture(tmp_path, text):
    (path := tmp_path / "a.lst").write_text(text)
    for name, level in (("a b.png", 1), ("#2.png", 2)):
        (tmp_path / name).write_bytes(b"P6 1 1 255 " + bytes([level] * 3))
    batch = mx.image.ImageIter(2, (3, 1, 1), path_imglist=path, path_root=tmp_path).next()
    assert_array_equal(batch.label[0], [1.5, 2])
    assert_array_equal(batch.data[0][:, 0, 0, 0], [1, 2])
    with pytest.raises(refold.Error, match="give the id 0 different labels"):
        lists.labels_by_id(lists.read_list(path), path)


def test_an_index_with_a_repeated_key_keeps_every_record(tmp_path):
    paths = {"path_imgidx": tmp_path / "a.idx", "path_imgrec": tmp_path / "a.rec"}
    writer = mx.recordio.MXIndexedRecordIO(*paths.values(), "w")
    for label in (1, 2):
        writer.write_idx(7, mx.recordio.pack((0, label, 7, 0), b"P6 1 1 255 abc"))
    writer.close()
    batch = mx.io.ImageRecordIter(**paths, data_shape=(3, 1, 1), batch_size=2).next()
    assert_array_equal(batch.label[0], [1, 2])
    with pytest.raises(refold.Error, match="repeats the key 7, on lines 1, 2"):
        mx.recordio.MXIndexedRecordIO(*paths.values(), "r").read_idx(7)
