"""As much of CUDA's graphs as can be acted out on CPU tensors."""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from refold.runtime.gpu import jit
from refold.runtime.gpu.graphs import Recorder


class Tape(TorchDispatchMode):
    """Notes each write with the very memory that it is for, and does not make it."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op._schema.is_mutable:
            is_harmless = op.is_view or op is torch.ops.aten.empty.memory_format
            assert is_harmless, f"{op} reads what is not there yet"
            return op(*args, **kwargs)
        self.calls.append(partial(op, *args, **kwargs))
        return kwargs.get("out", args[0])

    def replay(self):
        for call in self.calls:
            call()

    def pool(self):
        return id(self)


def recordings(device, monkeypatch):
    """Gives a list, to which each graph is added with the pool that it was given."""
    made, recording, real = [], [], torch.cuda.graph

    @contextmanager
    def taping(tape, *_):
        recording.append(tape)
        with tape:
            yield
        recording.pop()

    def launch(interpret, *given):
        if recording:
            recording[0].calls.append(partial(interpret, *given))
        else:
            interpret(*given)

    def graph(graph, pool, *rest):
        made.append((graph, pool))
        return (real if device.device.type == "cuda" else taping)(graph, pool, *rest)

    monkeypatch.setattr(torch.cuda, "graph", graph)
    monkeypatch.setattr(device, "recorder", Recorder(device.device))
    if device.device.type != "cuda":
        monkeypatch.setattr(jit, "_interpret", partial(launch, jit._interpret))
        for name, stand_in in {
            "CUDAGraph": Tape,
            "Stream": lambda _: "side",
            "stream": nullcontext,
            "current_blas_handle": lambda: 0,
            "current_stream": lambda _: SimpleNamespace(cuda_stream=0),
            "is_current_stream_capturing": lambda: bool(recording),
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
    return made
