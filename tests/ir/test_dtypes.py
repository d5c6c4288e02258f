"""Element types, and above all bfloat16."""

import pickle

import numpy as np
import pytest
from native import inference_step, run_step, training_step

from refold.ir.contractions import matmul
from refold.ir.dtypes import BFLOAT16, DTYPES, FLOAT32, DType, converted
from refold.ir.elementwise import cast
from refold.ir.graph import trace
from refold.ir.types import TensorType


def test_each_type_is_one_object_with_a_name_of_its_own():
    assert len({repr(TensorType((), dtype)) for dtype in DTYPES}) == len(DTYPES)
    for dtype in DTYPES:
        assert DType.of(np.zeros(1, dtype).dtype) is pickle.loads(pickle.dumps(dtype)) is dtype
        ends = np.array([dtype.lowest, dtype.highest], dtype)
        assert ends.tolist() == [dtype.lowest, dtype.highest]
    with pytest.raises(TypeError, match="complex64 is not a supported"):
        DType.of("complex64")


def test_bfloat16_rounds_to_the_nearest_and_keeps_nan(device):
    upper = np.r_[0 : 2**16 : 127, 0x7F7F, 0x7F80, 0x7FFF].astype("u4") << 16
    x = (upper[:, None] | np.array([0, 1, 0x7FFF, 0x8000, 0x8001], "u4")).view("f4")
    graph = trace(lambda x: cast(cast(x, BFLOAT16), FLOAT32), TensorType(x.shape, FLOAT32))
    (y,), _, _ = run_step(inference_step(graph), [x], device=device)
    np.testing.assert_array_equal(y, converted(converted(x, BFLOAT16), FLOAT32))


def test_bfloat16_weights_get_their_gradients(device):
    types = [TensorType(shape, BFLOAT16) for shape in [(4, 300), (300, 5)]]
    x, w, dy = (np.ones(shape, BFLOAT16) for shape in [(4, 300), (300, 5), (4, 5)])
    (y,), (_, dw), _ = run_step(training_step(trace(matmul, *types)), [x, w], [dy], device)
    assert (y == 300).all(), "a sum in bfloat16 would stop at 256"
    assert (dw == 4).all()
