"""Symbol and parameter files, in every layout, whole and damaged."""

import contextlib
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from refold import mx
from refold.mx.formats.files import writing

S, nd = mx.sym, mx.nd
VALUES = np.arange(6, dtype="float32").reshape(2, 3)
HEADERS = {
    "v0": struct.pack("<III", 2, 2, 3),
    "v1": struct.pack("<IIqq", 0xF993FAC8, 2, 2, 3),
    "v2": struct.pack("<IiIqq", 0xF993FAC9, 0, 2, 2, 3),
    "v3": struct.pack("<IiIqq", 0xF993FACA, 0, 2, 2, 3),
}


def container(header, device=1, code=0):
    array = header + struct.pack("<iii", device, 0, code) + VALUES.tobytes()
    return struct.pack("<QQQ", 0x112, 0, 1) + array + struct.pack("<QQ", 1, 5) + b"arg:w"


def written(save, *args, **kwargs):
    save(file := io.BytesIO(), *args, **kwargs)
    return file.getvalue()


def archive(file, name):
    with zipfile.ZipFile(file, "w") as opened:
        opened.writestr(name, b"")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle.bin"


@pytest.mark.parametrize(
    "content",
    [
        *[container(header, device=2) for header in HEADERS.values()],
        written(np.savez, **{"arg:w": VALUES}),
        written(np.savez_compressed, **{"arg:w": np.asfortranarray(VALUES.astype(">f4"))}),
    ],
    ids=[*HEADERS, "zip", "zip by column"],
)
def test_every_layout_loads(path, content):
    path.write_bytes(content)
    ((name, array),) = nd.load(path).items()
    assert (name, array.dtype, array.context) == ("arg:w", np.float32, mx.cpu())
    assert_array_equal(array, VALUES)


def test_what_is_saved_is_the_layout_of_mxnet_1(path):
    nd.save(path, {"arg:w": nd.array(VALUES.T).T})
    assert path.read_bytes() == container(HEADERS["v2"])


def test_lists_of_any_type_come_back(path):
    arrays = [nd.array(VALUES, dtype=t)[:, ::2] for t in ("float16", "int64", "uint8", "bool")]
    nd.save(str(path), [*arrays, nd.zeros((0, 2))])
    *loaded, empty = nd.load(str(path))
    assert empty.shape == (0, 2)
    for before, after in zip(arrays, loaded, strict=True):
        assert_array_equal(after.asnumpy(), before.asnumpy(), strict=True)


def test_a_failed_save_leaves_the_old_file(path):
    path.write_bytes(b"old")
    with contextlib.suppress(KeyboardInterrupt), writing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]
    with pytest.raises(mx.MXNetError, match=r"cannot save .*No such file"):
        nd.save(path.parent / "missing" / "file", [])


NOT_PARAMETERS = {
    "empty": b"",
    "truncated": container(HEADERS["v2"])[:60],
    "more bytes are needed": container(struct.pack("<IiIqq", 0xF993FAC9, 0, 2, 2**40, 3)),
    "sparse": container(struct.pack("<Ii", 0xF993FAC9, 1)),
    "bfloat16": container(HEADERS["v2"], code=12),
    "HTML": b"\n<!DOCTYPE html><html>",
    "LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "pickle": pickle.dumps([1]),
    "PyTorch": written(archive, "model/data.pkl"),
    "not a supported dtype": written(np.save, np.array([None])),
    "JSON": b'{"nodes": []}',
}


@pytest.mark.parametrize("cause", NOT_PARAMETERS)
def test_what_is_not_parameters_is_named(path, cause):
    path.write_bytes(NOT_PARAMETERS[cause])
    with pytest.raises(mx.MXNetError, match=f"modèle.bin: .*{cause}"):
        nd.load(path)


def variable(name):
    return {"op": "null", "name": name, "inputs": []}


def document(*nodes, heads=None, **rest):
    return json.dumps({"nodes": nodes, "heads": heads or [[len(nodes) - 1, 0]], **rest})


def test_the_oldest_dialect_is_brought_up_to_date():
    dense = {
        "op": "FullyConnected",
        "name": "fc",
        "param": {"num_hidden": "3L", "no_bias": "1"},
        "attr": {"ctx_group": "a", "weight_lr_mult": "2"},
        "inputs": [[0, 0], [1, 0]],
    }
    norm = {"op": "BatchNorm", "name": "bn", "inputs": [[2, 0], [3, 0], [4, 0]]}
    search = {"op": "argmax", "name": "top", "param": {"axis": "-1"}, "inputs": [[5, 0]]}
    net = S.load_json(document(*map(variable, "xw"), dense, *map(variable, "gb"), norm, search))
    assert net.list_auxiliary_states() == ["bn_moving_mean", "bn_moving_var"]
    assert net.attr_dict()["w"]["__lr_mult__"] == "2"
    assert net.attr_dict()["fc"]["__ctx_group__"] == "a"
    assert net.infer_shape(x=(4, 2))[1] == [(1,)]


@pytest.mark.parametrize("key", ["attr", "attrs"])
def test_nodes_may_come_in_any_order_and_with_tuning_hints(key):
    attrs = {"kernel": "[2L,2L]", "layout": "None", "cudnn_off": "0", "cublas_algo_fwd": "1"}
    pool = {"op": "Pooling", "name": "pool", key: attrs, "inputs": [[1, 0, 0]]}
    net = S.load_json(document(pool, variable("x"), heads=[[0, 0, 0]]))
    assert net.infer_shape(x=(1, 1, 3, 3))[1] == [(1, 1, 2, 2)]
    assert "cublas" not in net.tojson()


def small_net():
    net = S.BatchNorm(
        S.Convolution(S.var("données"), kernel=(3,), num_filter=2, name="c"), name="b"
    )
    return S.Group([*S.split(net, num_outputs=2, name="s"), S.reshape(net, (0, -1), name="r")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_symbols_come_back_however_an_editor_saved_them(path, encoding):
    small_net().save(path)
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert S.load(path).tojson() == small_net().tojson()


def use(op, *inputs):
    return {"op": op, "name": "n", "inputs": inputs}


NOT_SYMBOLS = {
    "truncated": document(variable("x"))[:-5],
    "not valid": "{nodes}",
    "no list of 'nodes'": "[]",
    "nests too deeply": "[" * 100_000,
    "does not have: 'Other', 'Strange'": document(use("Strange"), use("Other", [0, 0])),
    "depends on itself": document(use("relu", [0, 0])),
    "has no output 1": document(variable("x"), use("relu", [0, 1])),
    "not an output of one of 1 nodes": document(use("relu", [-1, 0])),
    "has no input for 'rhs'": document(variable("x"), use("dot", [0, 0])),
    "parameter file": container(HEADERS["v2"]).decode("latin-1"),
}


@pytest.mark.parametrize("cause", NOT_SYMBOLS)
def test_what_is_not_a_symbol_is_named(path, cause):
    path.write_text(NOT_SYMBOLS[cause], "latin-1")
    with pytest.raises(mx.MXNetError, match=f"modèle.bin: .*{cause}"):
        S.load(path)


@pytest.mark.parametrize(
    ("load", "content", "alphabet"),
    [
        (nd.load, container(HEADERS["v3"]), bytes(range(256))),
        (nd.load, written(np.savez_compressed, w=VALUES), bytes(range(256))),
        (
            lambda path: S.load(path).infer_shape_partial((1, 2, 5)),
            small_net().tojson().encode(),
            b'0129-,"[] ',
        ),
    ],
    ids=["container", "zip", "symbol"],
)
def test_a_damaged_file_loads_or_is_refused(path, load, content, alphabet):
    rng = np.random.default_rng(0)
    for _ in range(400):
        damaged = bytearray(content)
        damaged[rng.integers(len(content))] = alphabet[rng.integers(len(alphabet))]
        path.write_bytes(damaged)
        with contextlib.suppress(mx.MXNetError):
            load(path)
