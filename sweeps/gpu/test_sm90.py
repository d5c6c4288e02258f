"""Every function, and the workloads at full size, compile for an H100. That takes no GPU."""

import re

import pytest
from native import inference_step, training_step
from runtime.gpu.sm90 import compiled, launches_of
from runtime.gpu.workloads import training
from samples import SAMPLES
from workloads_mx import WORKLOADS

from refold import mx
from refold.mx import binding
from refold.mx.graph.lowering import usual_step

TILED = [x for x in SAMPLES if x.name.startswith(("attention", "grouped product"))]


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_kernels_of_a_workload_compile(name):
    net, requests, shapes = training(name)
    inference = net._infer_all(shapes, None)
    step = usual_step(inference, binding.requests_for(net._net, requests), context=mx.gpu())
    ptx = compiled(launches_of([step], "auto"), most=30)
    assert "ld.global.v4" in ptx
    assert not re.findall(r"\w+\.(?:approx|full|ftz)\.\S*f32", ptx)


def test_every_function_compiles_in_every_type():
    """The samples in float32 alone differ only in shape, and the workloads cover those."""
    chosen = [x for x in SAMPLES if x.dtypes != ("float32",) and x not in TILED]
    compiled(launches_of(inference_step(x.graph(dtype)) for x in chosen for dtype in x.dtypes))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("sample", TILED, ids=lambda sample: sample.name)
def test_tiled_kernels_and_their_gradients_compile(sample, dtype):
    if launches := launches_of([training_step(sample.graph(dtype))]):
        compiled(launches)
