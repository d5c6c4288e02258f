"""Runs products, convolutions and sorts in ATen, which hands the first to cuBLAS and cuDNN."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from refold.codegen.triton.stages import LibraryProduct

SORTED = {torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64}  # what ATen can sort
SORTED |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
# The most that the allocator's rounding adds to a result and a workspace.
SEGMENT_BYTES = 22 * 2**20

# Sums of 16-bit products are kept in float32.
_WIDE_SUMS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)

_settings_lock = threading.Lock()
_thread = threading.local()


@contextmanager
def _settings(wanted: Iterable[tuple[Any, str, object]]) -> Iterator[None]:
    """Sets PyTorch's global settings inside the block, given as (owner, name, value).

    They belong to the whole process, in which the user may have PyTorch models too. Some follow a
    more general one until they are first set, so only those that differ are touched.
    """
    with _settings_lock, ExitStack() as undo:
        for owner, name, value in wanted:
            if (before := getattr(owner, name)) != value:
                setattr(owner, name, value)
                undo.callback(setattr, owner, name, before)
        yield


def run_product(product: LibraryProduct, tensors: Sequence[Tensor]) -> None:
    """Runs a matrix product or a convolution on the tensors (a, b, result)."""
    a, b, result = tensors
    blas = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    owners = torch.backends, cudnn, blas if product.kind == "MatMul" else cudnn.conv
    wanted: list[tuple[Any, str, object]] = [
        (owner, "fp32_precision", "tf32" if product.tf32 else "ieee") for owner in owners
    ]
    if product.kind == "MatMul":
        if a.itemsize == 2:
            wanted += [(blas, name, False) for name in _WIDE_SUMS]
        with _settings(wanted):
            if len(result) == 1:
                torch.mm(a[0], b[0], out=result[0])
            else:
                torch.bmm(a, b, out=result)
        return
    wanted += (cudnn, "benchmark", False), (cudnn, "deterministic", True)  # for a repeat's bits
    with _settings(wanted), torch.autocast(result.device.type, enabled=False):
        _run_with_planned_workspace(
            product, result.device, partial(_convolve_in_parts, product, *tensors)
        )


def run_sort(x: Tensor, axis: int, indices: Tensor) -> None:
    torch.sort(x, stable=True, dim=axis, out=(torch.empty_like(x), indices))


def _run_with_planned_workspace(
    product: LibraryProduct, device: torch.device, run: Callable[[], None]
) -> None:
    """Runs a convolution so that cuDNN picks a method whose workspace fits the plan. cuDNN cannot
    be told a limit. But PyTorch passes over a method whose workspace it cannot allocate, and each
    thread then keeps to the one that ran. So the first run of each convolution finds the allocator
    with no more to give than was planned."""
    settled = vars(_thread).setdefault("settled", set())
    key = device, repr([product[1:], [(x.dtype, x.shape, x.strides) for x in product.places]])
    if key in settled or not _has_cudnn(device) or torch.cuda.is_current_stream_capturing():
        return run()
    settled.add(key)
    torch.cuda.empty_cache()
    before = torch.cuda.get_per_process_memory_fraction(device)
    most = torch.cuda.memory_reserved(device) + product.working_bytes + SEGMENT_BYTES
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(most / total, before), device)
    try:
        return run()
    except RuntimeError:  # that memory ran out, or that no method was left
        pass
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)
    run()
    return warnings.warn("a convolution needs more memory than was planned for it", stacklevel=2)


def _has_cudnn(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cudnn.enabled


def _convolve_in_parts(product: LibraryProduct, a: Tensor, b: Tensor, result: Tensor) -> None:
    """Convolves a few samples at a time, which bounds the memory that ATen allocates."""
    for start in range(0, len(a), product.samples):
        _convolve(product, a, b, result, slice(start, start + product.samples))


def _writes_in_place(images: Tensor) -> bool:
    """Whether cuDNN's own operator, the only one that writes to a given result, can take these
    images. With one channel or one pixel, ATen may mistake their layout."""
    has_clear_layout = images.ndim > 3 and images.shape[1] > 1 and images[0, 0].numel() > 1
    if not (has_clear_layout and _has_cudnn(images.device)):
        return False
    return images.dtype is not torch.bfloat16 or torch.cuda.is_bf16_supported(False)


def _convolve(product: LibraryProduct, a: Tensor, b: Tensor, result: Tensor, part: slice) -> None:
    """Runs a convolution, or one of its gradients, on the samples in `part`."""
    aten, no_padding = torch.ops.aten, [0] * len(product.stride)
    how = None, product.stride, product.padding, product.dilation, False, no_padding, product.groups
    if product.kind == "Conv" and _writes_in_place(a):
        window = product.padding, product.stride, product.dilation, product.groups
        method = {"benchmark": False, "deterministic": True, "allow_tf32": product.tf32}
        aten.cudnn_convolution.out(a[part], b, *window, **method, out=result[part])
    elif product.kind == "Conv":
        result[part] = aten.convolution(a[part], b, *how)
    elif product.kind == "ConvWeightGradient":
        wanted = [False, True, False]
        _, filters, _ = aten.convolution_backward(b[part], a[part], result, *how, wanted)
        if part.start == 0:
            result.copy_(filters)
        else:
            result.add_(filters)
    else:
        like = result[part]  # ATen reads only its shape and strides
        inside = [slice(None)] * 2
        shape = list(like.shape[:2])
        for size, (before, after) in zip(like.shape[2:], product.margins, strict=True):
            shape.append(before + size + after)
            inside.append(slice(before, before + size))
        like = like if shape == list(like.shape) else like.new_empty(shape)
        images, _, _ = aten.convolution_backward(a[part], like, b, *how, [True, False, False])
        result[part] = images[tuple(inside)]
