"""Masks: sets of a value's elements that are known only at run time.

A mask is a formula over *flags*, which are small arrays of bools. It speaks of elements by their
row-major offsets, so a reshape leaves it as it is. Where a formula cannot be kept small and exact,
these functions give a larger set. Every user of a mask must be right with that.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import NamedTuple, TypeAlias

from refold.ir.graph import Node, Value
from refold.ir.reductions import Reduce
from refold.ir.types import Shape
from refold.ir.views import Reshape

MOST_CLAUSES = 4
LARGEST_MASK = 2**20  # elements of the array that holds it


class Digit(NamedTuple):
    """The number `offset // stride % size`, which places an element on an axis or a part of one."""

    stride: int
    size: int


class Flag(NamedTuple):
    """The elements for which an array of bools equals `holds`. The digits of an element's offset,
    most significant first, make up its place in that array."""

    array: Value
    digits: tuple[Digit, ...]
    holds: bool = True

    @property
    def opposite(self) -> "Flag":
        return self._replace(holds=not self.holds)


Clause: TypeAlias = frozenset[Flag]  # the elements that have all of these flags
Mask: TypeAlias = frozenset[Clause]  # the elements in any of these clauses

ALL: Mask = frozenset([frozenset()])
NONE: Mask = frozenset()


def flag_of(array: Value) -> Flag:
    """The true elements of an array."""
    return Flag(array, (Digit(1, array.size),) if array.size > 1 else ())


def only(flag: Flag | None) -> Mask:
    return ALL if flag is None else frozenset([frozenset([flag])])


def implies(a: Mask, b: Mask) -> bool:
    """Whether the formulas show that `a` lies within `b`."""
    return all(any(wide <= narrow for wide in b) for narrow in a)


def both(a: Mask, b: Mask) -> Mask:
    if implies(a, b):
        return a
    if implies(b, a):
        return b
    found = _simplified(x | y for x in a for y in b)
    return found if _is_small(found) else a


def either(a: Mask, b: Mask) -> Mask:
    if implies(b, a):
        return a
    if implies(a, b):
        return b
    if _is_small(found := _simplified(a | b)):
        return found
    # Flags of one element, as for layers that may be dropped, are the first to go.
    found = _simplified(frozenset(flag for flag in clause if flag.digits) for clause in found)
    return found if _is_small(found) else frozenset([reduce(frozenset.intersection, found)])


def _simplified(clauses: Iterable[Clause]) -> Mask:
    """Drops the clauses that never hold or that another covers, and joins `x & f | x & ~f`."""
    found = {clause for clause in clauses if not any(flag.opposite in clause for flag in clause)}
    found |= {x - {flag} for x in found for flag in x if x - {flag} | {flag.opposite} in found}
    return frozenset(x for x in found if not any(other < x for other in found))


def _is_small(mask: Mask) -> bool:
    """Whether the formula is short, and one small array can hold it."""
    edges = _edges(mask)
    nested = all(high % low == 0 for low, high in itertools.pairwise(edges))
    size = math.prod(digit.size for digit in digits_of(mask)) if nested else math.inf
    return len(mask) <= MOST_CLAUSES and size <= LARGEST_MASK


def _all_digits(mask: Mask) -> set[Digit]:
    return {digit for clause in mask for flag in clause for digit in flag.digits}


def _edges(mask: Mask) -> list[int]:
    return sorted({edge for stride, size in _all_digits(mask) for edge in (stride, stride * size)})


def digits_of(mask: Mask) -> list[Digit]:
    """The digits that a mask depends on, most significant first, cut so that none overlap."""
    own = _all_digits(mask)
    return [
        Digit(low, high // low)
        for low, high in reversed(list(itertools.pairwise(_edges(mask))))
        if any(stride <= low < stride * size for stride, size in own)
    ]


def axes_of(mask: Mask, shape: Shape) -> set[int]:
    """The axes along which a mask of a value of that shape varies."""
    return {
        axis
        for stride, size in _all_digits(mask)
        for axis, step in enumerate(_strides(shape))
        if max(stride, step) < min(stride * size, step * shape[axis])
    }


# From one value to another


def moved(mask: Mask, old: Shape, new: Shape, axes: Mapping[int, int]) -> Mask:
    """The mask of another value, given where some of the old axes lie in it.

    A flag that varies along any other axis is dropped.
    """
    if mask == ALL:
        return mask
    flags = ([moved_flag(flag, old, new, axes) for flag in clause] for clause in mask)
    return _simplified(frozenset(filter(None, clause)) for clause in flags)


def moved_flag(flag: Flag, old: Shape, new: Shape, axes: Mapping[int, int]) -> Flag | None:
    digits: list[Digit] = []
    new_strides = _strides(new)
    for stride, size in flag.digits:
        for axis, step in enumerate(_strides(old)):
            low, high = max(stride, step), min(stride * size, step * old[axis])
            if low >= high:
                continue
            misfits = low % step, low % stride, high % low, step * old[axis] % high
            if axis not in axes or any(misfits) or stride * size % high:
                return None
            digit = Digit(low // step * new_strides[axes[axis]], high // low)
            if digits and digits[-1].stride == digit.stride * digit.size:
                digit = Digit(digit.stride, digit.size * digits.pop().size)
            digits.append(digit)
    return flag._replace(digits=tuple(digits))


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def same_axes(axes: Iterable[int]) -> dict[int, int]:
    return {axis: axis for axis in axes}


def carried_axes(node: Node, position: int) -> dict[int, int]:
    """Maps axes of an input to those of the first output, where each place on the output's axis
    reads only the same place on the input's."""
    assert not isinstance(node.op, Reshape), "it keeps offsets, and so masks, as they are"
    if isinstance(node.op, Reduce):  # its axis maps leave out what would change a sum's bits
        return same_axes(set(range(node.outputs[0].rank)) - set(node.op.axes))
    pairs = [
        (x.axes[position], x.axes[len(node.inputs)]) for x in node.op.axis_maps(node) if not x.unit
    ]
    return {old: new for old, new in pairs if old is not None and new is not None}


def to_output(mask: Mask, node: Node, position: int) -> Mask:
    """Covers the elements of a node's output that read the masked ones of an input."""
    if mask == ALL:
        return mask
    return moved(
        mask, node.inputs[position].shape, node.outputs[0].shape, carried_axes(node, position)
    )


def to_input(mask: Mask, node: Node, position: int) -> Mask:
    """Covers the elements of an input that the masked ones of a node's output read."""
    if mask == ALL:
        return mask
    axes = {new: old for old, new in carried_axes(node, position).items()}
    return moved(mask, node.outputs[0].shape, node.inputs[position].shape, axes)


def along(mask: Mask, shape: Shape, axes: Iterable[int]) -> Mask:
    """Keeps the flags that vary along no other axes."""
    return moved(mask, shape, shape, same_axes(axes))
