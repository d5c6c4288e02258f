"""`page_from_host`: a model on a GPU whose frozen weights stay in the memory of the host."""

from typing import TypeVar

import torch

from refold.errors import Error
from refold.ir.types import TensorType
from refold.support.placeholders import HostMemory
from refold.torch import memories
from refold.torch.decoding import FLOATS
from refold.torch.loading.storage import Part, Storage
from refold.torch.loading.weights import is_worth_storing, weight_at
from refold.torch.preparation import require_module

_Model = TypeVar("_Model", bound=torch.nn.Module)
_FLOATS = torch.float32, torch.bfloat16, torch.float16


def page_from_host(model: _Model, device: torch.device | str | int = "cuda") -> _Model:
    """Moves the model to a GPU, but for its large frozen weights. Returns it.

    Those become stored weights, like `load_pretrained`'s: they appear to be on the GPU, and a step
    fetches each when it needs it. So freeze what is not to learn before calling this.
    """
    require_module(model, "page_from_host")
    if not memories.is_gpu(gpu := torch.device(device)):
        raise Error(f"page_from_host moves a model to a GPU, not to {gpu}")
    torch.empty(0, device=gpu)  # if there is none, the model is left as it was
    stored: dict[torch.Tensor, torch.nn.Parameter] = {}  # so that tied weights stay tied
    for prefix, module in model.named_modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in stored and _can_stay(weight):
                stored[weight] = _on_the_host(f"{prefix}.{name}".lstrip("."), weight)
            if weight in stored:
                setattr(module, name, stored[weight])
    return model.to(gpu)


def _can_stay(weight: torch.Tensor) -> bool:
    is_plain = type(weight) is torch.nn.Parameter and weight.layout is torch.strided
    if not is_plain or weight.requires_grad or weight.is_meta or weight.dtype not in _FLOATS:
        return False
    return is_worth_storing(_type_of(weight))


def _type_of(weight: torch.Tensor) -> TensorType:
    return TensorType(tuple(weight.shape), memories.dtype_from(weight.dtype))


def _on_the_host(name: str, weight: torch.Tensor) -> torch.nn.Parameter:
    content = weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    place = Storage(name, FLOATS, (Part.at(HostMemory(content), 0, _type_of(weight)),))
    return torch.nn.Parameter(weight_at(place).to(weight.dtype), requires_grad=False)
