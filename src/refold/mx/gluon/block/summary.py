"""The table that `Block.summary` prints."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from refold.mx.gluon.parameter import Parameter
from refold.mx.ndarray.ndarray import NDArray

_WIDTH = 80


class Row(NamedTuple):
    """One call of a block."""

    kind: str
    shapes: str
    parameters: Sequence[Parameter]


def shapes_of(nested: Any) -> str:
    def shaped(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return list(map(shaped, item))
        return item.shape if isinstance(item, NDArray) else item

    return str(shaped(nested))[1:-1] if isinstance(nested, list | tuple) else str(shaped(nested))


def _size(parameters: Sequence[Parameter]) -> int:
    return sum(parameter._arrays[0].size for parameter in parameters)


def table(inputs: Sequence[Any], rows: Sequence[Row]) -> str:
    cells: list[tuple[str, str, object]] = [("Input", shapes_of(inputs), 0)]
    cells += [(f"{x.kind}-{n}", x.shapes, _size(x.parameters)) for n, x in enumerate(rows, 1)]
    head, *body = (
        f"{layer:>20}  {shapes:>42} {count!s:>15}"
        for layer, shapes, count in [("Layer (type)", "Output Shape", "Param #"), *cells]
    )
    uses = [parameter for row in rows for parameter in row.parameters]
    total, unique = _size(uses), _size(list(set(uses)))
    learning = _size([parameter for parameter in uses if parameter.grad_req != "null"])
    counts = [
        f"Total params: {total}",
        f"Trainable params: {learning}",
        f"Non-trainable params: {total - learning}",
        f"Shared params, counted again above: {total - unique}",
        f"Unique params: {unique}",
    ]
    thin, thick = "-" * _WIDTH, "=" * _WIDTH
    return "\n".join([thin, head, thick, *body, thick, *counts, thin])
