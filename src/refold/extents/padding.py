"""A choice of bounds for one form: whether a call fits it, and what the call then passes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from refold.extents.analysis import Analysis
from refold.extents.axes import Axes, Axis, factors_of
from refold.extents.outlines import Outline
from refold.extents.sites import Piece, Site
from refold.extents.values import Bounds, Variable
from refold.ir.dtypes import INT32, INT64, Array
from refold.ir.types import Shape, TensorType
from refold.ir.views import Fill

SMALLEST_COUNT = 32  # a smaller constant is more likely a scale than a size


class Window(NamedTuple):
    """Where the valid elements lie in a padded array. It serves NumPy's arrays and PyTorch's."""

    shape: Shape  # of the true array
    padded_shape: Shape
    extents: Shape  # of its factors
    bounds: Shape

    def of(self, padded: Any) -> Any:
        """Returns a view of the valid elements, with an axis for each factor."""
        return padded.reshape(self.bounds)[tuple(map(slice, self.extents))]

    def write(self, padded: Any, true: Any) -> None:
        self.of(padded)[...] = true.reshape(self.extents)

    def read(self, padded: Any, true: Any) -> None:
        """`true` must be contiguous."""
        true.reshape(self.extents)[...] = self.of(padded)


class Padding:
    """`seen` are outlines that solve the analysis. The last is the one that was analysed.

    An offset or a constant becomes a variable if it differs among them, or looks as if it will.
    Those that have always been equal share one.
    """

    def __init__(self, analysis: Analysis, bounds: Bounds, seen: Sequence[Outline]) -> None:
        self.analysis, self.bounds, self._sample = analysis, bounds, seen[-1]
        self._factors = sorted(bounds, key=analysis.first_slots.__getitem__)
        self._offsets, self._constants = self._offset_groups(seen), self._constant_groups(seen)
        # By the kind, and then the factor or the slot.
        self.variables: dict[Hashable, Variable] = {}
        for number, factor in enumerate(self._factors):
            self.variables["extent", factor] = Variable("extent", number)
        for kind, groups in ("offset", self._offsets), ("constant", self._constants):
            for number, slots in enumerate(groups):
                self.variables |= {(kind, slot): Variable(kind, number) for slot in slots}

    @cached_property
    def key(self) -> Hashable:
        """Equal for paddings of one form that serve the same calls."""
        bounds = [(self.analysis.first_slots[x], self.bounds[x]) for x in self._factors]
        return repr((bounds, self._offsets, self._constants))

    def _offset_groups(self, seen: Sequence[Outline]) -> list[list[int]]:
        from_the_end = {
            x.start_slot
            for x in self.analysis.notes.selections
            if self.bounds.vary(x.source) and x.start > x.source.size / 2 > 2
        }
        groups = defaultdict[Hashable, list[int]](list)
        for slot in self.analysis.offset_slots:
            history = tuple([int(x.sizes[slot]) for x in seen])
            if len(set(history)) > 1 or slot in from_the_end:
                groups[history].append(slot)
        return list(groups.values())

    def _constant_groups(self, seen: Sequence[Outline]) -> list[list[int]]:
        counts = self._numbers_made_of_counts()
        groups = defaultdict[Hashable, list[int]](list)
        for slot, site in enumerate(self.analysis.constant_sites):
            history, op = tuple([x.constants[slot] for x in seen]), site.node.op
            if isinstance(op, Fill):
                # For a large count, n / (n - 1) is roughly 1.
                is_suspect, shape = op.value != 1 and _roughly(op.value) in counts, None
            else:
                is_suspect = self.bounds.vary(*site.outputs[0])
                shape = tuple([tuple(axis.factors()) for axis in site.outputs[0]])
            if len(set(history)) > 1 or is_suspect:
                groups[history, site.node.outputs[0].dtype, shape].append(slot)
        return list(groups.values())

    def _numbers_made_of_counts(self) -> set[str]:
        """Returns the constants that a mean, a variance or a range of indices may have had from
        the axes that vary."""
        shapes = {
            tuple([(axis.size, self.bounds.vary(axis)) for axis in axes])
            for site in _sites(self.analysis.pieces.values() if self.bounds else ())
            for axes in site.outputs
        }
        counts = {
            math.prod([size for size, _ in chosen])
            for shape in shapes
            for length in range(1, min(len(shape), 4) + 1)
            for chosen in itertools.combinations(shape, length)
            if any(varies for _, varies in chosen)
        }
        return {
            _roughly(number)
            for n in counts
            if n >= SMALLEST_COUNT
            for number in (n - 1, n, n + 1, -n, 1 / n, n / (n - 1))
        }

    # The variables, in the order in which a step takes them

    @cached_property
    def groups(self) -> tuple[list[Variable], list[Variable]]:
        """The variables that are known before the analysis's pause, and the others."""
        sizes, constants = self.analysis.pause
        firsts = {
            "extent": [self.analysis.first_slots[x] < sizes for x in self._factors],
            "offset": [group[0] < sizes for group in self._offsets],
            "constant": [group[0] < constants for group in self._constants],
        }
        early, late = list[Variable](), list[Variable]()
        for kind, flags in firsts.items():
            for number, is_early in enumerate(flags):
                (early if is_early else late).append(Variable(kind, number))
        return early, late

    def type_of(self, variable: Variable) -> TensorType:
        if variable.kind != "constant":
            return TensorType((), INT32 if variable.kind == "extent" else INT64)
        site = self.analysis.constant_sites[self._constants[variable.number][0]]
        shape = () if isinstance(site.node.op, Fill) else self.bounds.shape(site.outputs[0])
        return TensorType(shape, site.node.outputs[0].dtype)

    # Calls

    def extents_for(self, outline: Outline) -> Extents | None:
        """Returns None if the call does not fit. Its outline may stop at the pause."""
        sizes, constants = outline.sizes, outline.constants
        if (found := self.analysis.solve(sizes)) is None:
            return None
        for factor, extent in found.items():
            if extent > self.bounds[factor] if factor in self.bounds else extent != factor.size:
                return None
        slots = [slot for slot in self.analysis.offset_slots if slot < len(sizes)]
        offsets = _expected(self._sample.sizes[: len(sizes)].copy(), sizes, self._offsets)
        if not np.array_equal(offsets[slots], sizes[slots]):
            return None
        expected = list(self._sample.constants[: len(constants)])
        if tuple(_expected(expected, constants, self._constants)) != constants:
            return None
        return Extents(self, outline, found)

    def array_for(self, variable: Variable, extents: Extents) -> Array:
        type, outline = self.type_of(variable), extents.outline
        if variable.kind == "extent":
            return np.array(extents.of_factors[self._factors[variable.number]], type.dtype)
        if variable.kind == "offset":
            return np.array(outline.sizes[self._offsets[variable.number][0]], type.dtype)
        slot = self._constants[variable.number][0]
        data = np.frombuffer(outline.constants[slot], type.dtype)
        array = np.zeros(type.shape, type.dtype)
        if type.shape and (window := extents.window(self.analysis.constant_sites[slot].outputs[0])):
            window.write(array, data)
        else:
            array[...] = data.reshape(type.shape)
        return array


class Extents(NamedTuple):
    """The true sizes of one call, under a padding that it fits."""

    padding: Padding
    outline: Outline
    of_factors: dict[Axis, int]

    def arrays(self, variables: Sequence[Variable]) -> list[Array]:
        return [self.padding.array_for(variable, self) for variable in variables]

    def window(self, axes: Axes) -> Window | None:
        """Returns None for axes that are not padded."""
        bounds = self.padding.bounds
        if not bounds.vary(*axes):
            return None

        def extents(some: Axes) -> Shape:
            return tuple([self.of_factors.get(x, x.size) for x in factors_of(some)])

        shape = tuple([math.prod(extents([axis])) for axis in axes])
        return Window(shape, bounds.shape(axes), extents(axes), bounds.shape(factors_of(axes)))


def _expected(sample: Any, given: Any, groups: Sequence[Sequence[int]]) -> Any:
    """Writes over each group of slots in `sample` with what the first of them has in `given`."""
    for group in groups:
        for slot in group:
            if slot < len(sample):
                sample[slot] = given[group[0]]
    return sample


def _roughly(number: Any) -> str:
    """Returns a key that is the same for a number in any type that can hold it."""
    return repr(float(number)) if abs(float(number)) > 2 else f"{float(number):.5e}"


def _sites(pieces: Any) -> Iterator[Site]:
    piece: Piece
    for piece in pieces:
        for site in piece.sites:
            yield site
            if site.body:
                yield from _sites([site.body])
