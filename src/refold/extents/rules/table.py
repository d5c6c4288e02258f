"""The base class of rules, and the table of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

from refold.extents.axes import Axes, Axis, equate, fix
from refold.extents.sites import Notes, Piece, Site
from refold.extents.values import Bounds, Padded
from refold.ir.graph import Graph, Primitive, Value


class Padder(Protocol):
    """What a rule needs of the padder. `values.Builder` describes most of it."""

    bounds: Bounds

    def variable(self, kind: str, key: Hashable) -> Value | None: ...

    def extent(self, *axes: Axis) -> Value: ...

    def valid(self, axes: Axes) -> Value: ...

    def masked(self, x: Value, axes: Axes, filler: float = 0) -> Value: ...

    def positions(self, axis: Axis) -> Value: ...

    def compacted(self, x: Value, at: int, axis: Axis) -> Value: ...

    def spread(self, y: Value, at: int, axes: Axes, filler: float = 0) -> Value: ...

    def body(self, piece: Piece, learning: Sequence[bool]) -> tuple[Graph, list[Value]]: ...


class Rule:
    """This base serves any primitive, by fixing all its axes."""

    def form(self, op: Any) -> object:
        """Returns a key for its attributes, but for its sizes, offsets, constant and body."""
        return op

    def offsets(self, op: Any) -> Sequence[int]:
        """Returns positions and distances along an axis, which may differ between calls."""
        return ()

    def constant(self, op: Any) -> bytes | None:
        """Returns the data that it holds, which may differ between calls."""
        return None

    def body(self, op: Any) -> Graph | None:
        """Returns the graph inside it."""
        return None

    def relate(self, op: Any, site: Site, notes: Notes) -> None:
        """Equates and fixes the axes of its inputs, its outputs and its body."""
        for axes in (*site.inputs, *site.outputs):
            fix(axes)

    def pad(self, op: Any, site: Site, padder: Padder, *inputs: Any, **_: Any) -> Any:
        """Builds the padded output, or a sequence of them. Each input is `Padded`."""
        return op.apply(*[x.value for x in inputs])


_TABLE: dict[type[Primitive], Rule] = {}
_FIXING = Rule()
_R = TypeVar("_R", bound=type[Rule])


def rule_for(*kinds: type[Primitive]) -> Callable[[_R], _R]:
    """Declares the rule of exactly these classes, since a subclass may do something else."""

    def declare(rule: _R) -> _R:
        _TABLE.update(dict.fromkeys(kinds, rule()))
        return rule

    return declare


def rule_of(op: Primitive) -> Rule:
    return _TABLE.get(type(op), _FIXING)


def equate_around(at: int | Sequence[int], first: Axes, *others: Axes) -> None:
    """Equates the axes of some values, but for those at these positions."""
    apart = {at} if isinstance(at, int) else set(at)
    for other in others:
        equate(*[[x for n, x in enumerate(axes) if n not in apart] for axes in (first, other)])


def masked(padder: Padder, x: Padded, filler: float = 0) -> Value:
    return padder.masked(x.value, x.axes, filler)


def guarded(padder: Padder, y: Value, axes: Axes, *inputs: Padded) -> Value:
    """Masks an output whose padding reads valid elements, if a gradient could go back to those."""
    return padder.masked(y, axes) if any(x.learns for x in inputs) else y
