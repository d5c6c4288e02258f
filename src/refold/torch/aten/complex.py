"""As much of complex arithmetic as rotary embeddings use. Of an operator with a complex argument,
the entry is that of "complex" and its name."""

from typing import Any

from refold.ir.graph import Value
from refold.ir.views import broadcast, concat, reshape, slice_axis
from refold.ops import complex
from refold.ops.shapes import expand_dims
from refold.torch.aten.table import Call, Scalar, lowers

_SAME_ELEMENTS = "view_as_real", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "clone"
lowers("view_as_complex", *[f"complex {name}" for name in _SAME_ELEMENTS])(lambda call, x, *_: x)
lowers("polar")(lambda call, *parts: complex.from_polar(*[expand_dims(x, -1) for x in parts]))


@lowers("complex view")
def view(call: Call, x: Value, sizes: Any) -> Any:
    return reshape(x, call.shape) if isinstance(sizes, list) else NotImplemented


@lowers("complex slice")
def sliced(call: Call, x: Value, dim: int, *bounds: Any) -> Value:
    return slice_axis(x, dim % (x.rank - 1), *bounds)


@lowers("complex")
def from_parts(call: Call, *parts: Value) -> Value:
    return concat([expand_dims(broadcast(x, call.shape[:-1]), -1) for x in parts], -1)


@lowers("complex mul")
def multiply(call: Call, a: Scalar, b: Scalar) -> Any:
    if not all(hasattr(x, "is_complex") for x in call.operands):
        return a * b if isinstance(b, int | float) else NotImplemented
    x, y = (
        call.typed(z) if meta.is_complex() else expand_dims(call.typed(z), -1)
        for z, meta in zip((a, b), call.operands, strict=True)
    )
    return complex.multiply(x, y) if x.shape[-1] == y.shape[-1] else x * y
