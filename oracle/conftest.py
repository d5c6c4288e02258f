import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))


@pytest.fixture(scope="session", autouse=True)
def cold_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REFOLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("REFOLD_VERIFY", "1")
        yield


def run_script(python, script, target):
    # MXNet's own kernels are the reference, and not those that it borrows from oneDNN.
    environment = os.environ | {"MXNET_MKLDNN_ENABLED": "0", "MXNET_ENGINE_TYPE": "NaiveEngine"}
    command = [python, str(HERE / script), str(target)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-300:] + done.stderr[-2000:]


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """What MXNet 1.9.1 gave for each case."""
    if "ORACLE_PYTHON" not in os.environ:
        pytest.exit("ORACLE_PYTHON must name a Python that has MXNet 1.9.1; use `make oracle`", 4)
    path = tmp_path_factory.mktemp("real") / "results.json"
    run_script(os.environ["ORACLE_PYTHON"], "probe.py", path)
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A folder of what MXNet 2.0 exported, with its inputs and outputs."""
    if "ORACLE2_PYTHON" not in os.environ:
        pytest.skip("ORACLE2_PYTHON does not name a Python that has MXNet 2.0")
    folder = tmp_path_factory.mktemp("exported")
    run_script(os.environ["ORACLE2_PYTHON"], "exports.py", folder)
    return folder
