"""Each line of `oracle/arrays.txt` against the answer that MXNet 2.0 gave to `make oracle`."""

import builtins
import json

import arrays
import numpy as onp
import pytest
from numpy.testing import assert_allclose

from refold import mx

ANSWERS = json.loads(arrays.ANSWERS.read_text())

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(autouse=True, scope="module")
def numpy_mode():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("arrays")


def lines(*notes):
    return [pytest.param(line, id=line.code) for line in arrays.LINES if line.note in notes]


def assert_alike(found, wanted, has_form=True):
    if isinstance(wanted, list):
        for ours, theirs in zip(found, wanted, strict=True):
            assert_alike(ours, theirs, has_form)
    elif isinstance(wanted, dict):
        first = 0 if has_form else 2  # after the class and the dtype comes the shape
        ours, theirs = (x["form"].replace("number", "a number ()") for x in (found, wanted))
        assert ours.split()[first:] == theirs.split()[first:]
        rtol = 2e-3 if "float16" in ours else 2e-4
        assert_allclose(found["values"], wanted["values"], rtol, 2e-5)
    else:
        assert found == wanted


@pytest.mark.parametrize("line", lines("", "by differences", "no gradient"))
def test_answer(line, folder):
    wanted, names = ANSWERS[line.code], arrays.namespace(mx, folder)
    if "raises" in wanted:
        with pytest.raises(getattr(builtins, wanted["raises"])):
            line(names)
        return
    assert_alike(arrays.described(line(names)), wanted["result"])
    if "gradients" in wanted:
        assert_alike(arrays.described(arrays.gradients(mx, line)), wanted["gradients"])


@pytest.mark.parametrize("line", lines("as NumPy"))
def test_what_mxnet_refuses_is_as_in_numpy(line):
    wanted = line(arrays.values() | {"np": onp, "onp": onp})
    assert_alike(*map(arrays.described, [line(arrays.namespace(mx)), wanted]), has_form=False)


@pytest.mark.parametrize("line", lines("by differences"))
def test_a_gradient_that_mxnet_lacks_or_gets_wrong(line):
    rng, step = onp.random.default_rng(0), 1e-6
    wide = {name: arrays.values()[name].astype("float64") for name in line.leaves}

    def total(**moved):
        pairs = arrays.weighted(mx, line(arrays.namespace(mx, **wide | moved)))
        return sum(onp.vdot(y.asnumpy(), head.asnumpy()) for y, head in pairs)

    for (name, x), gradient in zip(wide.items(), arrays.gradients(mx, line), strict=True):
        way = rng.normal(size=x.shape)
        above, below = (total(**{name: onp.asarray(x + by * way)}) for by in (step, -step))
        assert_allclose(onp.vdot(gradient.asnumpy(), way), (above - below) / 2 / step, 1e-3, 1e-4)
