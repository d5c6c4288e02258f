"""What a script is told when it asks for a name that Refold lacks."""

import importlib
import pkgutil
import sys

import pytest

import refold
from refold import mx


@pytest.fixture
def installed():
    finders = list(sys.meta_path)
    mx.install()
    yield
    sys.meta_path[:] = finders
    for name in [name for name in sys.modules if name.partition(".")[0] == "mxnet"]:
        del sys.modules[name]


def assert_lacks(owner, name):
    assert not hasattr(owner, name)
    with pytest.raises(refold.Error, match=name) as caught:
        getattr(owner, name)
    assert "Refold" in str(caught.value)


def test_every_module_says_that_it_lacks_a_name():
    found = [module.name for module in pkgutil.walk_packages(mx.__path__, "refold.mx.")]
    assert "refold.mx.module.module" in found
    for name in ["refold.mx", *found]:
        assert_lacks(importlib.import_module(name), "Absent")


def test_objects_say_that_they_lack_a_name():
    net = mx.sym.var("data") + 1
    for owner in (net, mx.nd.ones(1), net.simple_bind(data=(1,)), mx.cpu()):
        assert_lacks(owner, "handle")


def test_a_subclass_keeps_its_own_attribute_errors():
    class Mine(mx.name.NameManager):
        @property
        def broken(self):
            return self.misspelt

    with pytest.raises(AttributeError, match="'Mine' object has no attribute 'misspelt'"):
        _ = Mine().broken


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("import mxnet.rtc", "Refold has no module mxnet.rtc"),
        ("import mxnet.contrib.svrg.module", "Refold has no module mxnet.contrib.svrg"),
        ("from mxnet import rtc", "Refold has no mx.rtc"),
        ("from mxnet.io import LibSVMIter", "Refold has no mx.io.LibSVMIter"),
        ("from mxnet.random import absent", "Refold has no mx.random.absent"),
    ],
)
def test_an_import_says_what_is_lacking(installed, statement, words):
    with pytest.raises(ImportError, match=words) as caught:
        exec(statement)
    assert isinstance(caught.value, refold.Error)


def test_inner_modules_go_by_mxnets_names(installed):
    assert importlib.import_module("mxnet.io.io").DataBatch is mx.io.DataBatch
    assert importlib.import_module("mxnet.contrib.ndarray") is mx.contrib.nd is mx.nd.contrib
    assert mx.sym.op.relu is mx.sym.relu


def test_a_function_keeps_the_name_that_its_module_has_too(installed):
    vision = importlib.import_module("mxnet.gluon.model_zoo.vision")
    inner = importlib.import_module("mxnet.gluon.model_zoo.vision.alexnet")
    assert vision.alexnet is inner.alexnet
