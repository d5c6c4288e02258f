"""Every primitive's sample, translated and run by ONNX Runtime, against the reference."""

import numpy as np
import onnx
import onnxruntime
import pytest
from native import draw
from samples import SAMPLES

from refold.onnx.exporter.graph import translate
from refold.onnx.exporter.proto import to_model
from refold.runtime.reference import evaluate

# The primitives that ONNX has no form for.
REFUSED = {
    "AverageRegions",
    "Cholesky",
    "Draw",
    "FactorLQ",
    "Inverse",
    "Reinterpret",
    "LogDeterminant",
    "SingularFactors",
    "SolveTriangular",
    "SymmetricEigen",
    "LocateMaxima",
    "Match",
    "SpreadRegions",
    "NonMaxSuppression",
    "CTC",
    "lgamma",
    "tgamma",
    "shift_right",  # of signed numbers
}
TOLERANCE = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-7}


@pytest.mark.parametrize(
    ("sample", "dtype"),
    [
        pytest.param(s, dtype, id=f"{s.name}-{dtype}")
        for s in SAMPLES
        for dtype in s.dtypes
        if dtype != "bfloat16"
    ],
)
def test_a_sample_is_valid_onnx_and_gives_the_reference_values(sample, dtype):
    graph = sample.graph(dtype)
    names = [f"x{number}" for number in range(len(graph.parameters))]
    draft, refused = translate(graph, names, ["y"] * len(graph.results), {})
    if refused:
        assert {refusal.primitive for refusal in refused.values()} <= REFUSED
        return
    model = to_model(draft)
    onnx.checker.check_model(model, full_check=True)
    rng = np.random.default_rng(0)
    arguments = [draw(rng, value.type, sample.low, 1.5) for value in graph.parameters]
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feeds = {port.name: np.asarray(arguments[names.index(port.name)]) for port in draft.inputs}
    for actual, expected in zip(session.run(None, feeds), evaluate(graph, arguments), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "f":
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            error = TOLERANCE[expected.dtype.name]
            np.testing.assert_allclose(actual, expected, rtol=error, atol=error * scale)
        else:
            np.testing.assert_array_equal(actual, expected)
