"""Runs products and convolutions in ATen, which hands them to cuBLAS and cuDNN."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from refold.codegen.triton.stages import LibraryProduct

_settings_lock = threading.Lock()


@contextmanager
def _settings(wanted: Iterable[tuple[Any, str, object]]) -> Iterator[None]:
    """They belong to the whole process, in which the user may have PyTorch models too. Some follow
    a more general one until they are first set, so only those that still differ are touched."""
    with _settings_lock, ExitStack() as undo:
        for owner, name, value in wanted:
            if (before := getattr(owner, name)) != value:
                setattr(owner, name, value)
                undo.callback(setattr, owner, name, before)
        yield


def run_product(product: LibraryProduct, tensors: Sequence[Tensor]) -> None:
    a, b, result = tensors
    blas = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    owners = torch.backends, cudnn, blas if product.kind == "MatMul" else cudnn.conv
    wanted: list[tuple[Any, str, object]] = [
        (owner, "fp32_precision", "tf32" if product.tf32 else "ieee") for owner in owners
    ]
    if product.kind == "MatMul":
        with _settings([*wanted, (blas, "allow_fp16_reduced_precision_reduction", False)]):
            if len(result) == 1:
                torch.mm(a[0], b[0], out=result[0])
            else:
                torch.bmm(a, b, out=result)
        return
    wanted += (cudnn, "benchmark", False), (cudnn, "deterministic", True)  # for a repeat's bits
    with _settings(wanted), torch.autocast(result.device.type, enabled=False):
        for start in range(0, len(a), product.samples):
            _convolve(product, a, b, result, slice(start, start + product.samples))


def _convolve(product: LibraryProduct, a: Tensor, b: Tensor, result: Tensor, part: slice) -> None:
    aten, no_padding = torch.ops.aten, [0] * len(product.stride)
    how = None, product.stride, product.padding, product.dilation, False, no_padding, product.groups
    if product.kind == "Conv":
        result[part] = aten.convolution(a[part], b, *how)
    elif product.kind == "ConvWeightGradient":
        wanted = [False, True, False]
        _, filters, _ = aten.convolution_backward(b[part], a[part], result, *how, wanted)
        (result.add_ if part.start else result.copy_)(filters)
    else:
        like, inside = result[part], [slice(None)] * 2  # ATen reads only its shape and strides
        shape = list(like.shape[:2])
        for size, (before, after) in zip(like.shape[2:], product.margins, strict=True):
            shape.append(before + size + after)
            inside.append(slice(before, before + size))
        like = like if shape == list(like.shape) else like.new_empty(shape)
        images, _, _ = aten.convolution_backward(a[part], like, b, *how, [True, False, False])
        result[part] = images[tuple(inside)]
