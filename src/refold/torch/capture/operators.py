"""What an ATen operator's schema says, and how its arguments and results nest."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

import refold.torch.aten  # noqa: F401 (fills the table)
from refold.torch import internals
from refold.torch.aten.table import TABLE, Lowering

_NEEDS_DATA = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape


class Facts(NamedTuple):
    """What an operator's schema and tags say."""

    name: str
    lowering: Lowering | None
    on_complex: Lowering | None
    defaults: tuple[Any, ...]
    outs: tuple[str, ...]
    is_view: bool
    mutates: bool
    needs_data: bool
    writes: tuple[tuple[int, str], ...]  # the position and name of each argument that it writes to


@cache
def facts_of(op: Any) -> Facts:
    schema = internals.schema_of(op)
    name, overload = schema.name.removeprefix("aten::"), schema.overload_name or "default"
    outs = tuple(x.name for x in schema.arguments if x.is_out)
    return Facts(
        name,
        None if outs else TABLE.get(f"{name}.{overload}") or TABLE.get(name),
        None if outs else TABLE.get(f"complex {name}"),
        tuple(x.default_value for x in schema.arguments if not x.kwarg_only),
        outs,
        op.is_view,
        schema.is_mutable,
        any(tag in op.tags for tag in _NEEDS_DATA),
        tuple(
            (position, x.name)
            for position, x in enumerate(schema.arguments)
            if x.alias_info and x.alias_info.is_write
        ),
    )


def leaves_of(parts: Any) -> list[Any]:
    """An operator's arguments and results nest only in lists."""
    return [
        x for part in parts for x in (leaves_of(part) if isinstance(part, list | tuple) else [part])
    ]


def tensors_among(args: Any, kwargs: Any) -> list[torch.Tensor]:
    return [x for x in leaves_of([*args, *kwargs.values()]) if isinstance(x, torch.Tensor)]


def replaced(part: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Returns an operator's arguments or results, with `function` applied to those of one kind."""
    if isinstance(part, kind):
        return function(part)
    if isinstance(part, dict):
        return {key: replaced(x, kind, function) for key, x in part.items()}
    if isinstance(part, list | tuple):
        items = [replaced(x, kind, function) for x in part]
        return items if isinstance(part, list) else tuple(items)
    return part


def mapped(part: Any, function: Callable[[Any], Any]) -> Any:
    """Returns an operator's arguments or results, with `function` applied to each tensor."""
    return replaced(part, torch.Tensor, function)


def written_by(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Returns the tensors that the operator's schema says it writes to."""
    parts = [args[at] if at < len(args) else kwargs.get(name) for at, name in facts_of(op).writes]
    return [x for x in leaves_of(parts) if isinstance(x, torch.Tensor)]


def nested_like(metas: Any, leaves: list[Any]) -> Any:
    return (
        leaves
        if isinstance(metas, list)
        else tuple(leaves)
        if isinstance(metas, tuple)
        else leaves[0]
    )


def frozen(part: Any) -> Any:
    if isinstance(part, torch.Tensor):
        return part.shape, part.stride(), part.storage_offset(), part.dtype
    return tuple(map(frozen, part)) if isinstance(part, list | tuple) else (type(part), part)
