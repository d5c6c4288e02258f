"""Refold's names, values, gradients and states against real MXNet's."""

import numpy as np
import probe
import pytest
from cases import CASES, UNCOMPARED
from exports import NETWORKS

from refold import mx
from refold.mx.ops.registry import OPERATORS


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_operator(case, real):
    expected = real[case.name]
    if "error" in expected:
        pytest.fail(f"MXNet refuses the case: {expected['error']}")
    actual = probe.observe(mx, case)
    assert list(actual["arrays"]) == list(expected["arrays"])
    for what, (dtype, values) in expected["arrays"].items():
        own_dtype, own = actual["arrays"][what]
        assert (own_dtype, np.shape(own)) == (dtype, np.shape(values)), what
        np.testing.assert_allclose(own, values, rtol=2e-4, atol=2e-5, err_msg=what)
    assert actual["names"] == expected["names"]


def test_every_operator_of_mxnet_1_has_a_case(real):
    shared = {OPERATORS[name].name for name in real["operators"] if name in OPERATORS}
    left = shared - {OPERATORS[case.op].name for case in CASES}
    assert not {name for name in left if not name.startswith(UNCOMPARED)}


@pytest.mark.parametrize("name", NETWORKS)
def test_export_of_mxnet_2(name, exported):
    net, recorded = mx.sym.load(exported / f"{name}-symbol.json"), np.load(exported / f"{name}.npz")
    path = exported / f"{name}-0000.params"
    saved = dict(mx.nd.load(path)) if path.exists() else {}
    arrays = {key.split(":", 1)[1]: array for key, array in saved.items()}
    arrays["data"] = mx.nd.array(recorded["data"])
    outputs = net.bind(mx.cpu(), arrays, aux_states=arrays).forward()
    assert len(outputs) == len(recorded) - 1
    for number, output in enumerate(outputs):
        expected, what = recorded[f"arr_{number}"], net.list_outputs()[number]
        assert (output.dtype, output.shape) == (expected.dtype, expected.shape), what
        np.testing.assert_allclose(output.asnumpy(), expected, 2e-4, 2e-5, err_msg=what)
