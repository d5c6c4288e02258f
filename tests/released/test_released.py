"""Files that a release wrote open, whole, in every later one. Each folder here holds one release's
files, with what they gave then in `expected.npz`, and is never written again."""

import hashlib
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from refold import mx

RELEASES = [path.parent for path in Path(__file__).parent.glob("*/manifest.json")]
OPTIMIZERS = {
    "sgd": {"learning_rate": 0.05, "momentum": 0.9, "wd": 0.001},
    "adam": {"learning_rate": 0.01},
}
BATCH = 4


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def expected(release):
    with np.load(release / "expected.npz") as stored:
        return dict(stored)


def assert_parameters(groups, expected, prefix, tolerance):
    found = {prefix + name: x.asnumpy() for group in groups for name, x in group.items()}
    assert found.keys() == {key for key in expected if key.startswith(prefix)}
    for key, array in found.items():
        assert_allclose(array, expected[key], tolerance, tolerance, err_msg=key, strict=True)


def test_the_files_are_untouched(release):
    for name, digest in json.loads((release / "manifest.json").read_text())["sha256"].items():
        assert hashlib.sha256((release / name).read_bytes()).hexdigest() == digest, name


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_resumes_from_a_checkpoint(release, expected, optimizer):
    net, *saved = mx.model.load_checkpoint(release / optimizer, 2)
    assert_parameters(saved, expected, f"{optimizer}.saved.", tolerance=0)
    assert net.attr_dict()["fc"]["__note__"] == "head"
    module = mx.mod.Module.load(release / optimizer, 2, load_optimizer_states=True)
    module.fit(
        mx.io.NDArrayIter(expected["images"], expected["labels"], BATCH),
        optimizer=optimizer,
        optimizer_params=OPTIMIZERS[optimizer],
        begin_epoch=2,
        num_epoch=4,
    )
    assert_parameters(module.get_params(), expected, f"{optimizer}.resumed.", tolerance=1e-4)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_updater_resumes_from_its_states(release, expected, optimizer):
    updater = mx.optimizer.get_updater(mx.optimizer.create(optimizer, **OPTIMIZERS[optimizer]))
    updater.set_states((release / f"{optimizer}-updater.states").read_bytes())
    weight = mx.nd.array(expected[f"{optimizer}.updater.saved"])
    for step in range(3, 6):
        updater(0, mx.nd.array(np.random.RandomState(step).standard_normal(weight.shape)), weight)
    assert_allclose(weight.asnumpy(), expected[f"{optimizer}.updater.unbroken"], 1e-5, 1e-5)


def test_arrays_load_and_save_to_the_same_bytes(release, tmp_path):
    named, listed = (mx.nd.load(release / f"{kind}.params") for kind in ("named", "listed"))
    assert len(named) == 7
    for (dtype, array), unnamed in zip(named.items(), listed, strict=True):
        for each in array, unnamed:
            assert_array_equal(each.asnumpy(), np.arange(6, dtype=dtype).reshape(2, 3), strict=True)
    mx.nd.save(tmp_path / "again", dict(named))
    assert (tmp_path / "again").read_bytes() == (release / "named.params").read_bytes()


def test_records_load(release):
    plain = mx.recordio.MXRecordIO(release / "plain.rec", "r")
    marker = (0xCED7230A).to_bytes(4, "little")  # begins each record, so is escaped inside one
    assert list(iter(plain.read, None)) == [
        b"first",
        b"",
        b"1234%b5678" % marker,
        bytes(range(256)),
    ]
    plain.close()
    indexed = mx.recordio.MXIndexedRecordIO(release / "indexed.idx", release / "indexed.rec", "r")
    assert list(indexed.keys) == [3, 10, 7]
    for key, label in {7: 0, 3: 1, 10: [0.5, 2, -4]}.items():
        header, content = mx.recordio.unpack(indexed.read_idx(key))
        assert (header.id, np.asarray(header.label).tolist(), content) == (key, label, b"x" * key)
    indexed.close()


@pytest.mark.parametrize("name", ["sgd", "partitioned", "absorbed"])
def test_symbols_give_the_same_scores(release, expected, name):
    _, arguments, states = mx.model.load_checkpoint(release / "sgd", 2)
    net, images = mx.sym.load(release / f"{name}-symbol.json"), expected["images"][:BATCH]
    executor = net.simple_bind(mx.cpu(), "null", data=images.shape)
    executor.copy_params_from(arguments, states, allow_extra_params=True)
    assert_allclose(executor.forward(data=images)[0].asnumpy(), expected["scores"], 1e-4, 1e-4)
    assert any(step.provider for step in executor.plan.steps) == (name != "sgd")


def test_an_export_gives_the_same_scores(release, expected):
    session = onnxruntime.InferenceSession(
        release / "model.onnx", providers=["CPUExecutionProvider"]
    )
    (scores,) = session.run(None, {"data": expected["images"][:BATCH]})
    assert_allclose(scores, expected["scores"], 1e-4, 1e-4)
