"""Networks that MXNet 2.0 exports in NumPy mode, against the outputs that it gives for them."""

import os
import subprocess

import exports
import numpy as np
import pytest

from refold import mx


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A folder of what MXNet 2.0 exported, with its inputs and outputs."""
    if "ORACLE2_PYTHON" not in os.environ:
        pytest.skip("ORACLE2_PYTHON does not name a Python that has MXNet 2.0")
    folder = tmp_path_factory.mktemp("exported")
    subprocess.run([os.environ["ORACLE2_PYTHON"], exports.__file__, folder], check=True)
    return folder


@pytest.mark.parametrize("name", exports.NETWORKS)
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
