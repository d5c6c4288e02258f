"""Symbol and parameter files, in every layout, whole and damaged."""

import contextlib
import copy
import io
import json
import pickle
import struct
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from refold import mx
from refold.mx.formats import limits
from refold.mx.formats.files import writing

S, nd = mx.sym, mx.nd
VALUES = np.arange(6, dtype="float32").reshape(2, 3)
TRIALS = 400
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
    "33 dimensions": container(struct.pack("<IiI", 0xF993FAC9, 0, 33)),
    r"claims the shape \(-2, -3\)": container(struct.pack("<IiIqq", 0xF993FAC9, 0, 2, -2, -3)),
    "1,000,001 arrays": struct.pack("<QQQ", 0x112, 0, 10**6 + 1) + bytes(5 * 10**6),
    "more than one array is named 'w'": (
        struct.pack("<QQQIIQ", 0x112, 0, 2, 0, 0, 2) + (struct.pack("<Q", 1) + b"w") * 2
    ),
    "nothing but zeros": bytes(4096),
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
    "limit is 64 levels": document(
        variable("x") | {"attrs": {"a": json.loads("[" * 70 + "]" * 70)}}
    ),
    "outputs at node 'n'": document(
        variable("x"), use("split", [0, 0]) | {"attrs": {"num_outputs": "9" * 12}}
    ),
    "1,000,000,001 outputs": document(use("Strange"), heads=[[0, 10**9]]),
    "surrogate": document(variable("\ud800")),
    "stored value of 'x' is damaged": document(
        variable("x") | {"attrs": {"__value__": "float32 2 AAAA"}}
    ),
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


def test_too_many_nodes_or_dimensions_are_refused(monkeypatch):
    with pytest.raises(mx.MXNetError, match="'x': has 33 dimensions"):
        S.load_json(S.var("x", shape=(1,) * 33).tojson()).infer_shape()
    monkeypatch.setattr(limits, "MOST_NODES", 2)
    with pytest.raises(mx.MXNetError, match="3 nodes, and the limit is 2"):
        S.load_json(document(*map(variable, "xyz")))


def with_foreign_head():
    inner = [{"nodes": [variable("y")], "heads": [[0, 0]]}]
    return document(
        variable("x"),
        use("relu", [0, 0]) | {"name": "body"},
        variable("label"),
        use("WarpCTC", [1, 0], [2, 0]) | {"name": "ctc", "attrs": {"length": "4"}},
        use("_sg_conv", [3, 1]) | {"name": "fused", "subgraphs": inner},
        use("Custom", [4, 0]) | {"name": "one", "attrs": {"op_type": "unheard"}},
        use("Custom", [5, 0]) | {"name": "two", "attrs": {"op_type": "unseen"}},
        heads=[[6, 2]],
    )


def test_a_head_of_unknown_operators_can_be_cut_off():
    net = S.load_json(S.load_json(with_foreign_head()).tojson())
    assert net.list_arguments() == ["x", "label"]
    assert json.loads(net.tojson())["nodes"][4]["subgraphs"][0]["heads"] == [[0, 0]]
    (y,) = net.get_internals()["body_output"].eval(x=nd.array([-1, 2]))
    assert_array_equal(y, [0, 2])


def test_binding_lists_every_unknown_operator():
    net = S.load_json(with_foreign_head())
    listed = r"'unheard' \(at 'one'\).*'unseen'.*WarpCTC \(at 'ctc'\); _sg_conv \(at 'fused'\)"
    for attempt in (lambda: net.simple_bind(mx.cpu(), x=(2,)), lambda: net.bind(mx.cpu(), {})):
        with pytest.raises(mx.MXNetError, match=listed):
            attempt()


def test_a_numpy_mode_export_and_an_old_checkpoint_run_side_by_side(tmp_path):
    def dense(key, **declared):
        layer = {"op": "FullyConnected", "name": "fc", key: {"num_hidden": "2", "no_bias": "1"}}
        return [variable("x"), variable("w") | declared, layer | {"inputs": [[0, 0], [1, 0]]}]

    flat = use("_npx_reshape", [2, 0]) | {"attrs": {"newshape": "[-5]"}}
    modern = {"is_np_shape": ["int", 1], "mxnet_version": ["int", 20000]}
    models = [
        (document(*dense("attrs", attrs={"__shape__": "(2, -1)"}), flat, attrs=modern), "v3"),
        (document(*dense("param")), "v0"),
    ]
    executors = []
    for text, layout in models:
        (tmp_path / layout).write_bytes(container(HEADERS[layout]))
        arrays = {"x": nd.ones((1, 3)), "w": nd.load(tmp_path / layout)["arg:w"]}
        executors.append(S.load_json(text).bind(mx.cpu(), arrays))
    assert [e.forward()[0].asnumpy().tolist() for e in executors] == [[3, 12], [[3, 12]]]


def test_every_truncation_is_refused_whole(path):
    for content in (container(HEADERS["v2"]), written(np.savez, w=VALUES)):
        for length in range(2, len(content)):
            path.write_bytes(content[:length])
            with pytest.raises(mx.MXNetError, match=r"modèle.bin: .*truncated"):
                nd.load(path)


def mutated(rng, content, alphabet):
    """With a few runs of bytes overwritten, removed, repeated or set to an extreme."""
    damaged = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(len(damaged))
        run = slice(start, start + rng.choice([1, 1, 2, 4, 8]))
        noise = bytes(rng.choice(list(alphabet), len(damaged[run])).tolist())
        extreme = alphabet[-1:] * len(noise)
        damaged[run] = [noise, noise, extreme, b"", damaged[run] * 2][rng.integers(5)]
    return damaged


BYTES = bytes(range(256))


@pytest.mark.parametrize(
    ("load", "content", "alphabet"),
    [
        *[(nd.load, container(header), BYTES) for header in HEADERS.values()],
        (nd.load, written(np.save, VALUES), BYTES),
        (nd.load, written(np.savez, w=VALUES), BYTES),
        (nd.load, written(np.savez_compressed, w=VALUES), BYTES),
        (
            lambda path: S.load(path).infer_shape_partial((1, 2, 5)),
            small_net().tojson().encode(),
            b'012-,"[] 9',
        ),
    ],
    ids=[*HEADERS, "npy", "zip", "deflated zip", "symbol"],
)
def test_a_damaged_file_loads_or_is_refused(path, load, content, alphabet):
    rng, refusals = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        path.write_bytes(mutated(rng, content, alphabet))
        try:
            load(path)
        except mx.MXNetError:
            refusals += 1
    assert 0 < refusals < TRIALS


ODD_VALUES = [
    *(None, True, -1, 0, 1, 3, 2**70, 1.5, [], {}, [[]], [[0, 0]], {"a": 1}),
    *("", "null", "None", "-1", "0", "1e400", "nan", "9" * 18, "(0,)", "(-1, -1)", "(" * 9),
    *("relu", "Concat", "Custom", "RNN", "BatchNorm", "__import__('os')"),
]


def test_valid_json_with_odd_fields_loads_or_is_refused():
    rng, whole, refusals = np.random.default_rng(0), json.loads(small_net().tojson()), 0
    for _ in range(4 * TRIALS):
        places = [(root := [copy.deepcopy(whole)], 0)]
        for holder, key in places:
            if isinstance(inner := holder[key], dict | list):
                places += [
                    (inner, k) for k in (inner if isinstance(inner, dict) else range(len(inner)))
                ]
        for number in rng.integers(len(places), size=2):
            holder, key = places[number]
            holder[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
        try:
            net = S.load_json(json.dumps(root[0]))
            assert S.load_json(net.tojson()).list_inputs() == net.list_inputs()
            net.infer_shape_partial((1, 2, 5))
        except mx.MXNetError:
            refusals += 1
    assert 0 < refusals < 4 * TRIALS
