"""Kernels compile for an H100, which takes no GPU."""

import math
import re
from types import SimpleNamespace

import pytest
from native import inference_step, kernels_of
from runtime.gpu.workloads import training
from samples import SAMPLES
from workloads_mx import WORKLOADS

from refold import mx
from refold.codegen.triton.kernels import TritonKernels
from refold.codegen.triton.stages import Launch, parse_stages
from refold.mx import binding
from refold.mx.lowering import usual_step
from refold.settings import Options

triton = pytest.importorskip("triton")


@pytest.fixture
def compiled(monkeypatch):
    """Gives the PTX of the launches of some steps, by the path that a device would take."""
    import torch
    from triton.backends.compiler import GPUTarget

    from refold.runtime.gpu import jit

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: "sm_90",
        get_current_stream=lambda device: None,
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)

    def compile_steps(steps, memory="keep", most=None):
        options, stages = Options(memory), []
        catalogue = TritonKernels(options)
        for step in steps:
            for fused in kernels_of(step, options, catalogue):
                stages += parse_stages(catalogue.emit(fused).kernel)
        launches = [stage for stage in stages if isinstance(stage, Launch)]
        if most:  # an even spread of them, since each takes most of a second
            launches = launches[:: math.ceil(len(launches) / most)]
        kernels = jit.compile_ahead(launches, torch.device("cpu"))
        assert kernels
        assert all(kernel.asm["cubin"].startswith(b"\x7fELF") for kernel in kernels)
        return "".join(kernel.asm["ptx"] for kernel in kernels)

    return compile_steps


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_kernels_of_a_workload_compile(name, compiled):
    net, requests, shapes = training(name)
    inference = net._infer_all(shapes, None)
    step = usual_step(inference, binding.requests_for(net._net, requests), context=mx.gpu())
    ptx = compiled([step], "auto", most=30)
    assert ".target sm_90" in ptx
    assert "ld.global.v4" in ptx
    assert not re.findall(r"\w+\.(?:approx|full|ftz)\.\S*f32", ptx)


def test_every_function_compiles_in_every_type(compiled):
    """The samples in float32 alone differ only in shape. Workloads cover those, and attention."""
    chosen = [x for x in SAMPLES if x.dtypes != ("float32",) and "attention" not in x.name]
    compiled([inference_step(sample.graph(dtype)) for sample in chosen for dtype in sample.dtypes])
