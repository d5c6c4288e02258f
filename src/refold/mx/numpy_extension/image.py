"""`mx.npx.image`: the operators on images, and all of `mx.image`."""

from typing import Any as _Any

from refold.mx import image as _image
from refold.mx.numpy_extension.layers import operator_function as _function
from refold.mx.ops.registry import OPERATORS as _OPERATORS

_names = {op.removeprefix("_image_"): op for op in _OPERATORS if op.startswith("_image_")}
globals().update({name: _function(name, op) for name, op in _names.items()})
__all__ = list(_names)


def __getattr__(name: str) -> _Any:
    return getattr(_image, name)
