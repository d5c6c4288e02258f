"""Kernels compile for an H100, which takes no GPU."""

import math
import pickle
import re
import subprocess
import sys
from functools import partial

import pytest
from native import graph_of, inference_step, kernels_of
from runtime.gpu.workloads import training
from samples import SAMPLES
from workloads_mx import WORKLOADS

from refold import mx
from refold.codegen.triton.kernels import TritonKernels
from refold.codegen.triton.stages import Launch, parse_stages
from refold.mx import binding
from refold.mx.graph.lowering import usual_step
from refold.settings import Options

triton = pytest.importorskip("triton")


@pytest.fixture
def compiled(monkeypatch):
    """Gives the PTX of the launches of some steps, by the path that a device would take."""
    import torch
    from triton.backends.compiler import GPUTarget

    from refold.runtime.gpu import jit

    driver = jit.without_a_device(GPUTarget("cuda", 90, 32))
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


def test_what_a_worker_compiles_is_found_in_triton_s_cache(compiled, monkeypatch, tmp_path):
    from refold.runtime.gpu import jit

    def as_in_a_worker(launches, device):
        work = partial(jit._compile_for, triton.runtime.driver.active.get_current_target(), 0)
        script = "import pickle, sys; work, launches = pickle.load(sys.stdin.buffer)\n"
        script += "list(map(work, launches))"
        given = pickle.dumps((work, launches))
        subprocess.run([sys.executable, "-c", script], input=given, check=True)
        entries = set(tmp_path.iterdir())
        kernels = real(launches, device)
        assert entries == set(tmp_path.iterdir()) != set()
        return kernels

    real = jit.compile_ahead
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "compile_ahead", as_in_a_worker)
    assert "sm_90" in compiled([inference_step(graph_of(lambda x: x * 3 + 11, (123,)))])


def test_every_function_compiles_in_every_type(compiled):
    """The samples in float32 alone differ only in shape. Workloads cover those, and attention."""
    chosen = [x for x in SAMPLES if x.dtypes != ("float32",) and "attention" not in x.name]
    compiled([inference_step(sample.graph(dtype)) for sample in chosen for dtype in sample.dtypes])
