"""Which operators may run twice, and which in place. Asks their schemas and tags where it can."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from refold.torch.internals import OpOverload, schema_of
from refold.torch.rescheduling import kernels
from refold.torch.rescheduling.values import leaves_of, value_of

aten = torch.ops.aten

# These write to their running statistics, though their schemas do not say so.
_QUIET_UPDATERS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)
_UNTAGGED_POINTWISE = (aten.hardtanh_backward, aten.leaky_relu_backward, aten.hardswish)
# On the CPU and along the last axis, these write an element only after their last read of it.
_ROW_BY_ROW = (
    aten._softmax,
    aten._log_softmax,
    aten._softmax_backward_data,
    aten._log_softmax_backward_data,
)


class AtenCall(NamedTuple):
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_builtin(node: Node) -> bool:
    """Whether it is an operator of PyTorch's own, whose schema and tags can be trusted."""
    return isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "prims")


def family_of(node: Node) -> Any:
    """Returns the node's operator, whichever overload of it is called."""
    return getattr(node.target, "overloadpacket", node.target)


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return isinstance(node.target, OpOverload) and tag in node.target.tags


def arguments_of(node: Node) -> dict[str, Any]:
    """Returns the node's arguments by their names in the schema, with the defaults filled in."""
    if not isinstance(node.target, OpOverload):
        return {}
    defaults = {x.name: x.default_value for x in schema_of(node.target).arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def mutated_by(node: Node) -> list[Node]:
    if not isinstance(node.target, OpOverload) or not schema_of(node.target).is_mutable:
        return []
    given = arguments_of(node)
    written = [given[x.name] for x in schema_of(node.target).arguments if x.is_write]
    return [leaf for leaf in leaves_of(written) if isinstance(leaf, Node)]


def has_effects(node: Node) -> bool:
    """Whether it must run once, and in its turn among the others that must.

    Custom and higher-order operators count, since nothing says that they draw no random numbers.
    """
    if not is_builtin(node):
        return node.target is kernels.draw_mask or node.target not in kernels.ALL
    given = arguments_of(node)
    if family_of(node) in _QUIET_UPDATERS:
        return bool(given["training"]) and given["running_mean"] is not None
    draws = has_tag(node, torch.Tag.nondeterministic_seeded) and given.get("dropout_p") != 0
    return draws or bool(mutated_by(node))


def is_pointwise(node: Node) -> bool:
    return has_tag(node, torch.Tag.pointwise) or family_of(node) in _UNTAGGED_POINTWISE


def in_place(node: Node, operand: Node) -> AtenCall | None:
    """The call that leaves the node's result in an operand of the same layout, if there is one."""
    target, args, kwargs = node.target, node.args, dict(node.kwargs)
    if callable(target) and target in kernels.OVERWRITING:
        return AtenCall(target, args, kwargs | {"overwrite": True}) if operand is args[0] else None
    if not is_builtin(node) or not (is_pointwise(node) or _goes_row_by_row(node)):
        return None
    assert isinstance(target, OpOverload)
    if operand is args[0] and (twin := _underscored(target)):
        return AtenCall(twin, args, kwargs)
    if twin := _with_out(target):
        return AtenCall(twin, args, kwargs | {schema_of(twin).arguments[-1].name: operand})
    return None


def _goes_row_by_row(node: Node) -> bool:
    result = value_of(node)
    return (
        family_of(node) in _ROW_BY_ROW
        and result.device.type == "cpu"
        and arguments_of(node)["dim"] in (-1, result.ndim - 1)
    )


@cache
def _underscored(op: OpOverload) -> OpOverload | None:
    family = getattr(aten, f"{op.overloadpacket.__name__}_", None)
    return _overload(family, _signature(op)) if family else None


@cache
def _with_out(op: OpOverload) -> OpOverload | None:
    return _overload(op.overloadpacket, _signature(op), outs=1)


def _overload(family: Any, signature: list[tuple[str, str]], outs: int = 0) -> OpOverload | None:
    """Finds the overload with that signature, and that many `out` arguments.

    A generated one is passed over: it computes into a new tensor and then copies, saving nothing.
    """
    overloads: Iterable[OpOverload] = [getattr(family, name) for name in family.overloads()]
    for op in overloads:
        fits = (
            _signature(op) == signature and sum(x.is_out for x in schema_of(op).arguments) == outs
        )
        if fits and torch.Tag.generated not in op.tags:
            return op
    return None


def _signature(op: OpOverload) -> list[tuple[str, str]]:
    return [(x.name, str(x.type)) for x in schema_of(op).arguments if not x.is_out]
