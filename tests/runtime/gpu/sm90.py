"""Compiles kernels for an H100, which takes no GPU."""

import math
from unittest.mock import patch

import pytest
from native import kernels_of

from refold.codegen.triton.kernels import TritonKernels
from refold.codegen.triton.stages import Launch, parse_stages
from refold.settings import Options

triton = pytest.importorskip("triton")

SHARED_BYTES = 99 * 1024  # that a program may have on the smallest cards since Ampere


def as_on_an_h100():
    from triton.backends.compiler import GPUTarget

    from refold.runtime.gpu import jit

    driver = jit.without_a_device(GPUTarget("cuda", 90, 32))
    return patch.object(triton.runtime.driver, "_active", driver)


def stages_of(steps, memory="keep", **others):
    kernels = TritonKernels(options := Options(memory, **others))
    fused = [x for step in steps for x in kernels_of(step, options, kernels)]
    return [stage for x in fused for stage in parse_stages(kernels.emit(x).kernel)]


def launches_of(steps, memory="keep"):
    return [stage for stage in stages_of(steps, memory) if isinstance(stage, Launch)]


def compiled(launches, most=None):
    """Returns their PTX, by the path that a device would take. Each takes most of a second, so
    `most` picks an even spread of them."""
    import torch

    from refold.runtime.gpu import jit

    launches = launches[:: math.ceil(len(launches) / most)] if most else launches
    with as_on_an_h100():
        kernels = jit.compile_ahead(launches, torch.device("cpu"))
    assert kernels
    assert all(kernel.asm["cubin"].startswith(b"\x7fELF") for kernel in kernels)
    assert max(kernel.metadata.shared for kernel in kernels) <= SHARED_BYTES
    return "".join(kernel.asm["ptx"] for kernel in kernels)
