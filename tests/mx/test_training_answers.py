"""Each run of `oracle/training.py` against what real MXNet gave to `make oracle`."""

import json
from pathlib import Path

import numpy as np
import pytest
import training

from refold import mx

ANSWERS = json.loads((Path(training.__file__).parent / "answers/training.json").read_text())


@pytest.mark.parametrize("name", training.RUNS)
def test_answer(name):
    pairs = zip(training.observe(mx, name), ANSWERS[name], strict=True)
    for i, (seen, recorded) in enumerate(pairs):
        if isinstance(recorded, str):
            assert seen == recorded
            continue
        actual, (dtype, shape, values) = np.asarray(seen), recorded
        assert (actual.dtype, actual.shape) == (dtype, tuple(shape)), i
        rtol = 2e-3 if dtype == "float16" else 1e-4
        np.testing.assert_allclose(actual.ravel(), values, rtol, 2e-5, err_msg=f"result {i}")
