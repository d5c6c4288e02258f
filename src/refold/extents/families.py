"""Keeps the ways in which the programs of one form are compiled, and adds one when none serves.

An exact plan is the leanest, so a size that a person seems to have chosen gets one. Sizes that keep
changing share a padded plan, whose bounds grow in large steps. Where the padding is computed too,
bounds are snug instead, and each plan serves only sizes near its own.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, NamedTuple, Protocol, TypeVar

from refold.extents.analysis import Analysis
from refold.extents.axes import Axis
from refold.extents.bounds import choose_bounds, guessed, looks_ragged
from refold.extents.outlines import Outline
from refold.extents.padding import Extents, Padding
from refold.extents.values import Bounds
from refold.ir.types import Shape
from refold.support.recent import Recent

MOST_FAMILIES = 64
MOST_MEMBERS = 64  # of one family
MOST_EXACT = 2  # sets of sizes, after which those are taken to keep changing
MOST_OPEN_GUESSES = 4  # after so many that no later call has borne out, it guesses no more
MOST_COMPUTED = 1.5  # times the true sizes, where the padding is computed too
PATIENCE = 8  # calls in a row with the same sizes earn an exact plan. Each such makes it longer.


class Program(Protocol):
    """What a front end has built for one call."""

    @property
    def outline(self) -> Outline: ...

    @property
    def data_shapes(self) -> Sequence[Shape]:
        """The shapes of the inputs that `describe` adds as data."""

    @property
    def item_sizes(self) -> Mapping[int, int]:
        """By the reference of each input and result: the bytes that a call has for each element."""

    @property
    def computes_padding(self) -> bool:
        """Whether its device does the work of the padding too, as a GPU's libraries do."""

    def describe(self, analysis: Analysis) -> None: ...


_P = TypeVar("_P", bound=Program)


@dataclass(frozen=True, eq=False)
class Member(Generic[_P]):
    """What is compiled: a program, as it is or with a padding."""

    program: _P
    padding: Padding | None = None

    @cached_property
    def is_padded(self) -> bool:
        return self.padding is not None and bool(self.padding.bounds)

    @cached_property
    def padded_references(self) -> frozenset[int]:
        if self.padding is None:
            return frozenset()
        axes, bounds = self.padding.analysis.axes, self.padding.bounds
        return frozenset(reference for reference in axes if bounds.vary(*axes[reference]))

    @cached_property
    def copied_bytes(self) -> int:
        """The most that the true tensors can take, beside the padded ones that a plan counts."""
        if self.padding is None or not self.is_padded:
            return 0
        axes, bounds = self.padding.analysis.axes, self.padding.bounds
        return sum(
            math.prod(bounds.shape(axes[reference])) * size
            for reference, size in self.program.item_sizes.items()
            if reference in self.padded_references
        )

    @cached_property
    def size(self) -> float:
        """Orders the members that a call fits, with the least padded first."""
        return math.prod(map(float, self.padding.bounds.values())) if self.padding else 0

    def fit(self, outline: Outline) -> Fit[_P] | None:
        """Returns None if it cannot serve that call, whose outline may stop at the pause."""
        if self.padding is None:
            return Fit(self, None) if self.program.outline.starts_with(outline) else None
        extents = self.padding.extents_for(outline)
        return None if extents is None else Fit(self, extents)


class Fit(NamedTuple, Generic[_P]):
    member: Member[_P]
    extents: Extents | None  # if the member has a padding

    @property
    def is_wasteful(self) -> bool:
        """Whether so much padding would be computed that another plan is worth compiling."""
        if self.extents is None or not self.member.program.computes_padding:
            return False
        bounds, true = self.extents.padding.bounds, self.extents.of_factors
        return sum(bounds.values()) > MOST_COMPUTED * sum(true.get(x, bounds[x]) for x in bounds)


class Family(Generic[_P]):
    def __init__(self, open_guesses: set[object]) -> None:
        self._members: list[Member[_P]] = []  # the latest is last
        self._open_guesses, self._token = open_guesses, object()
        self._last: Outline | None = None
        self._repeats, self._patience = 0, PATIENCE
        self._lock = threading.RLock()

    def existing(self, start: Outline) -> list[Fit[_P]]:
        """Returns the members that can serve a call, latest first. It may be known only up to the
        pause."""
        fits = (member.fit(start) for member in reversed(self._members))
        return [fit for fit in fits if fit and not fit.is_wasteful]

    def fits(self, program: _P) -> Iterator[Fit[_P]]:
        """Yields ways to serve a call, each needing less memory. The last has no padded axis."""
        outline = program.outline
        with self._lock:
            is_steady = self._note(outline)
            found = min(self.existing(outline), key=lambda fit: fit.member.size, default=None)
            choices = _Choices(program, [member.program.outline for member in self._members])
            if found is None:
                found = self._added(program, self._first_padding(choices))
            elif is_steady and found.member.is_padded:
                self._patience *= PATIENCE
                found = self._added(program, choices.unpadded())
        yield found
        if found.member.is_padded and (snug := choices.padded(is_snug=True)):
            assert found.member.padding is not None
            if sum(snug.bounds.values()) < sum(found.member.padding.bounds.values()):
                yield self._added(program, snug)
        if found.member.is_padded:
            yield self._added(program, choices.unpadded())

    def _note(self, outline: Outline) -> bool:
        """Returns whether these sizes have now come so often in a row that they may last."""
        last, self._last = self._last, outline
        if last is None or last is outline or last.has_sizes_of(outline):
            self._repeats += 1
        else:
            self._repeats = 0
            self._open_guesses.discard(self._token)
        return self._repeats > self._patience

    def _first_padding(self, choices: _Choices) -> Padding | None:
        if self._members:
            padding = choices.padded(is_snug=False) if choices.keeps_changing else None
            return padding or choices.unpadded()
        sizes = [size for shape in choices.program.data_shapes for size in shape[1:]]
        if len(self._open_guesses) >= MOST_OPEN_GUESSES or not any(map(looks_ragged, sizes)):
            return None
        if padding := choices.padded(is_snug=False):
            self._open_guesses.add(self._token)
        return padding

    def _added(self, program: _P, padding: Padding | None) -> Fit[_P]:
        with self._lock:
            for member in reversed(self._members):
                is_same = (member.padding and member.padding.key) == (padding and padding.key)
                if is_same and (fit := member.fit(program.outline)):
                    return fit
            self._members = [*self._members[1 - MOST_MEMBERS :], member := Member(program, padding)]
        own_fit = member.fit(program.outline)
        assert own_fit is not None
        return own_fit


class _Choices:
    """The paddings that one program could have, given the outlines that came before it."""

    def __init__(self, program: Program, earlier: Sequence[Outline]) -> None:
        self.program = program
        self._earlier = [x for x in dict.fromkeys(earlier) if x is not program.outline]

    @cached_property
    def _analysis(self) -> Analysis:
        self.program.describe(analysis := Analysis())
        analysis.finish()
        return analysis

    @cached_property
    def _solved(self) -> dict[Outline, dict[Axis, int]]:
        """The sizes of the factors in each outline that a padding could serve too."""
        outlines = *self._earlier, self.program.outline
        found = {outline: self._analysis.solve(outline.sizes) for outline in outlines}
        return {outline: sizes for outline, sizes in found.items() if sizes is not None}

    @cached_property
    def _history(self) -> dict[Axis, list[int]]:
        return {
            x: [sizes[x] for sizes in self._solved.values()] for x in self._analysis.first_slots
        }

    @cached_property
    def _changed(self) -> list[Axis]:
        return [factor for factor, sizes in self._history.items() if len(set(sizes)) > 1]

    @cached_property
    def keeps_changing(self) -> bool:
        if all(x.has_sizes_of(self.program.outline) for x in self._earlier):
            return False
        if len({x.sizes.tobytes() for x in self._solved}) > MOST_EXACT:
            return True
        given = {
            x for axes, _ in self._analysis.inputs for axis in axes[1:] for x in axis.factors()
        }
        return any(looks_ragged(n) for x in given & {*self._changed} for n in self._history[x])

    def padded(self, is_snug: bool) -> Padding | None:
        """Returns None if no axis would vary."""
        varying, history = self._changed or guessed(self._analysis), self._history
        if self.program.computes_padding:  # longer calls have plans of their own
            history, is_snug = {x: sizes[-1:] for x, sizes in history.items()}, True
        bounds = choose_bounds(self._analysis, history, varying, is_snug)
        if not bounds and len(self._solved) <= MOST_EXACT:  # or else its offsets keep changing
            return None
        return Padding(self._analysis, bounds, list(self._solved))

    def unpadded(self) -> Padding | None:
        """Returns one in which only constants vary, or None if none has."""
        own = self.program.outline
        seen = [x for x in self._earlier if x.has_sizes_of(own) and x.constants != own.constants]
        return Padding(self._analysis, Bounds(), [*seen, own]) if seen else None


class Families(Generic[_P]):
    """The families of one model or net."""

    def __init__(self) -> None:
        self._families: Recent[Family[_P]] = Recent(MOST_FAMILIES)
        self._open_guesses: set[object] = set()
        self._lock = threading.Lock()

    def of(self, program: _P) -> Family[_P]:
        with self._lock:
            return self._families.get(program.outline.form, lambda: Family(self._open_guesses))
