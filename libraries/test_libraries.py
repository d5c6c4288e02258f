"""Libraries that were built on MXNet give its losses under `refold run`, within a budget.

Each program runs twice: here, and in the Python that MXNET_PYTHON names. See `make libraries`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

HERE = Path(__file__).parent
REFOLD = [sys.executable, "-m", "refold", "run", "--memory", "64MiB"]
CASES = {
    "with_gluonts.py": ["deepar", "transformer"],
    "with_sockeye.py": ["translation"],
    "with_gluonnlp.py": ["language_model", "weight_dropped", "bert"],
    "with_d2l.py": ["regression", "lenet", "language_model", "bert", "detection"],
}
# Any other result must be equal. What is drawn comes from another generator.
TOLERANCES = {"losses": 1e-4, "scores": 1e-4, "drawn": 0.15}


def result_of(python, program, case, folder):
    path = folder / "result.json"
    subprocess.run([*python, HERE / program, case, path], check=True, cwd=folder, timeout=900)
    return json.loads(path.read_text())


@pytest.mark.parametrize(("program", "case"), [(p, c) for p, cases in CASES.items() for c in cases])
def test_results_are_mxnets(program, case, tmp_path):
    found = result_of(REFOLD, program, case, tmp_path)
    expected = result_of([os.environ["MXNET_PYTHON"]], program, case, tmp_path)
    assert found.keys() == expected.keys()
    for name in expected:
        if name in TOLERANCES:
            assert_allclose(found[name], expected[name], rtol=TOLERANCES[name], err_msg=name)
        else:
            assert found[name] == expected[name]
