"""Each run of `oracle/training.py` and `oracle/gluon_two.py` against what real MXNet gave."""

import json
from pathlib import Path

import gluon_two
import numpy as np
import pytest
import training

from refold import mx

FOLDER = Path(training.__file__).parent / "answers"
ANSWERS, ANSWERS_OF_TWO = (
    json.loads((FOLDER / f"{name}.json").read_text()) for name in ("training", "gluon_two")
)
# The other layers are traced alike, and each takes a moment to compile.
HYBRIDIZED = ["own block", "BatchNorm(momentum=0.7)", "GRUCell(3)", "GRU(3, 1, 'NTC', 0, True)"]


@pytest.mark.parametrize("name", training.RUNS)
def test_answer(name):
    compare(training.observe(mx, name), ANSWERS[name])


@pytest.mark.parametrize("name", gluon_two.RUNS)
def test_answer_of_gluon_2(name):
    compare(gluon_two.observe(mx, name), ANSWERS_OF_TWO[name])


@pytest.mark.parametrize("name", HYBRIDIZED)
def test_hybridized_answer_of_gluon_2(name):
    compare(gluon_two.observe(mx, name, hybridized=True), ANSWERS_OF_TWO[name])


def compare(results, answers):
    for i, (seen, recorded) in enumerate(zip(results, answers, strict=True)):
        if isinstance(recorded, str):
            assert seen == recorded
            continue
        actual, (dtype, shape, values) = np.asarray(seen), recorded
        assert (actual.dtype, actual.shape) == (dtype, tuple(shape)), i
        rtol = 2e-3 if dtype == "float16" else 1e-4
        np.testing.assert_allclose(actual.ravel(), values, rtol, 2e-5, err_msg=f"result {i}")
