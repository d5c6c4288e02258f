"""One kernel of each kind compiles for an H100. `sweeps/gpu` has every function, and full sizes."""

import pickle
import re
import subprocess
import sys
from functools import partial

import pytest
from native import graph_of, inference_step
from runtime.gpu.sm90 import as_on_an_h100, compiled, launches_of, triton
from samples import SAMPLES

from refold.ir.composites import Softmax
from refold.ir.elementwise import sqrt, tanh


def test_loop_kernels_load_vectors_and_approximate_nothing():
    graph = graph_of(lambda x: Softmax(1)(tanh(x) / sqrt(x)), (512, 256))
    ptx = compiled(launches_of([inference_step(graph)]))
    assert ".target sm_90" in ptx
    assert "ld.global.v4" in ptx
    assert not re.findall(r"\w+\.(?:approx|full|ftz)\.\S*f32", ptx)


def test_masked_attention_runs_on_tensor_cores():
    (sample,) = [x for x in SAMPLES if x.name == "attention window"]
    assert "mma" in compiled(launches_of([inference_step(sample.graph("bfloat16"))]))


@pytest.mark.slow
def test_what_a_worker_compiles_is_found_in_triton_s_cache(monkeypatch, tmp_path):
    from refold.runtime.gpu import jit

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    launches = launches_of([inference_step(graph_of(lambda x: x * 3 + 11, (123,)))])
    with as_on_an_h100():
        work = partial(jit._compile_for, triton.runtime.driver.active.get_current_target(), 0)
    script = "import pickle, sys; work, launches = pickle.load(sys.stdin.buffer)\n"
    script += "list(map(work, launches))"
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps((work, launches)), check=True)
    entries = set(tmp_path.iterdir())
    assert "sm_90" in compiled(launches)
    assert entries == set(tmp_path.iterdir()) != set()
