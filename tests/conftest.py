import os
import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from refold import mx
from refold.mx.context import device_of
from refold.runtime.devices import count_gpus, has_gpu_libraries

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def isolated_environment(tmp_path_factory):
    """A cold cache, two threads on any machine, the graph verified after every pass, and no
    setting from outside but the width of vectors."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - {"REFOLD_VECTOR_BITS"}:
            if name.startswith(("REFOLD_", "MXNET_")):
                patch.delenv(name)
        patch.setenv("REFOLD_THREADS", "2")
        patch.setenv("REFOLD_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.setenv("REFOLD_VERIFY", "1")
        yield


GPUS = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not count_gpus():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def no_gpu_unless_marked(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(mx.context, "count_gpus", lambda: 0)


def forbid_stray_accesses(monkeypatch):
    """A load whose value goes unused shows in no result, but would stop a device."""
    from triton.runtime.interpreter import InterpreterBuilder

    from refold.runtime.gpu import jit

    spans, interpret = [], jit._interpret

    def noting_spans(start, tensors):
        spans[:] = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]
        interpret(start, tensors)

    def checking(name, mask_at):
        def access(builder, *arguments):
            pointers, mask = np.broadcast_arrays(arguments[0].data, arguments[mask_at].data)
            if (used := pointers[mask.astype(bool)]).size:
                low, high = int(used.min()), int(used.max())
                assert any(start <= low and high < stop for start, stop in spans), "out of bounds"
            return real(builder, *arguments)

        real = getattr(InterpreterBuilder, name)
        monkeypatch.setattr(InterpreterBuilder, name, access)

    monkeypatch.setattr(jit, "_interpret", noting_spans)
    checking("create_masked_load", mask_at=1)
    checking("create_masked_store", mask_at=2)


def context_named(name, monkeypatch):
    if name == "interpreter":
        if not has_gpu_libraries():
            pytest.skip("needs Triton, which is for Linux")
        monkeypatch.setenv("REFOLD_GPU_AS_CPU", "triton")
        forbid_stray_accesses(monkeypatch)
    return mx.cpu() if name == "cpu" else mx.gpu()


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    """A context of the GPU runtime: under Triton's interpreter, and on a GPU if there is one."""
    return context_named(request.param, monkeypatch)


@pytest.fixture
def place(gpu, monkeypatch):
    """PyTorch's name for that device. Under the interpreter, CPU tensors count as a GPU's."""
    from refold.torch import layouts, memories
    from refold.torch.recording import operations

    if (device := device_of(gpu).device).type == "cpu":
        monkeypatch.setattr(memories, "is_gpu", lambda _: True)
        for module, name in (layouts, "_known"), (operations, "known"), (operations, "_older"):
            monkeypatch.setattr(module, name, {})  # which hold types that a CPU's steps widen
    return device


@pytest.fixture
def note_peak(request):
    """Gives a function that puts a measured peak, beside its plan's, in `make gpu`'s report."""

    def note(measured, plan):
        request.node.user_properties.append(("peak", f"{measured} {plan.peak_bytes}"))

    return note


@pytest.fixture(params=["cpu", *GPUS])
def device(request, monkeypatch):
    return device_of(context_named(request.param, monkeypatch))
