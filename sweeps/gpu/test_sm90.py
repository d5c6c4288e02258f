"""Every function, and the workloads at full size, compile for an H100. That takes no GPU."""

import re

import pytest
from gguf_models import KINDS, write_gguf
from native import inference_step, training_step
from runtime.gpu.decoders import ragged, stored, with_adapters
from runtime.gpu.sm90 import compiled, launches_of
from runtime.gpu.workloads import training
from samples import SAMPLES
from workloads_mx import WORKLOADS

from refold import mx
from refold.codegen.triton.stages import Launch, parse_stages
from refold.mx import binding
from refold.mx.graph.lowering import usual_step
from refold.torch import prepare

TILED = [x for x in SAMPLES if x.name.startswith(("attention", "grouped product"))]


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_kernels_of_a_workload_compile(name):
    net, requests, shapes = training(name)
    inference = net._infer_all(shapes, None)
    step = usual_step(inference, binding.requests_for(net._net, requests), context=mx.gpu())
    ptx = compiled(launches_of([step], "auto"), most=30)
    assert "ld.global.v4" in ptx
    assert not re.findall(r"\w+\.(?:approx|full|ftz)\.\S*f32", ptx)


@pytest.mark.parametrize("gpu", ["interpreter"], indirect=True)
def test_adapters_on_4_bit_weights_compile_at_full_size(place, tmp_path, monkeypatch):
    """One layer of Llama 3.1 8B, and its vocabulary, in bfloat16 on ragged rows of 2,000 tokens."""

    class Compiled(Exception):
        pass

    def load(device, kernels, threads):
        stages = [stage for x in kernels.kernels.values() for stage in parse_stages(x)]
        raise Compiled(compiled([x for x in stages if isinstance(x, Launch)]))

    sizes = {"words": 128256, "width": 4096, "inner": 14336, "heads": 32, "key_heads": 8}
    path = write_gguf(tmp_path / "a.gguf", kind=KINDS.Q4_K, sizes=sizes)
    model = prepare(with_adapters(stored(path), rank=16).to(place), "2GiB")
    monkeypatch.setattr("refold.runtime.gpu.device.GpuDevice.load", load)
    with pytest.raises(Compiled, match=r"wgmma\.mma_async"):
        model(**ragged((2001, 700), place)).loss.backward()
    path.unlink()


def test_every_function_compiles_in_every_type():
    """The samples in float32 alone differ only in shape, and the workloads cover those."""
    chosen = [x for x in SAMPLES if x.dtypes != ("float32",) and x not in TILED]
    compiled(launches_of(inference_step(x.graph(dtype)) for x in chosen for dtype in x.dtypes))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("sample", TILED, ids=lambda sample: sample.name)
def test_tiled_kernels_and_their_gradients_compile(sample, dtype):
    if launches := launches_of([training_step(sample.graph(dtype))]):
        compiled(launches)
