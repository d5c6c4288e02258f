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
    command = [python, str(HERE / script), str(target)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """What MXNet 1.9.1 gave for each case."""
    if "ORACLE_PYTHON" not in os.environ:
        pytest.exit("ORACLE_PYTHON must name a Python that has MXNet 1.9.1; use `make oracle`", 4)
    folder, written = tmp_path_factory.mktemp("real"), 0
    while (done := run_script(os.environ["ORACLE_PYTHON"], "probe.py", folder)).returncode:
        before, written = written, len(list(folder.iterdir()))
        assert written > before, done.stderr
    return {path.name: json.loads(path.read_text()) for path in folder.iterdir()}


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A folder of what MXNet 2.0 exported, with its inputs and outputs."""
    if "ORACLE2_PYTHON" not in os.environ:
        pytest.skip("ORACLE2_PYTHON does not name a Python that has MXNet 2.0")
    folder = tmp_path_factory.mktemp("exported")
    done = run_script(os.environ["ORACLE2_PYTHON"], "exports.py", folder)
    assert done.returncode == 0, done.stderr
    return folder
