"""A graph, taken apart into its form, its sizes and its constants. The three say all about it."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np

import refold.extents.rules  # noqa: F401 (fills the table)
from refold.extents.rules.table import rule_of
from refold.ir.dtypes import Array
from refold.ir.graph import Graph


class Form:
    """Stands for a long description. Equal forms are one object, so they compare quickly."""

    __slots__ = ("__weakref__",)


_forms: WeakValueDictionary[object, Form] = WeakValueDictionary()
_naming = threading.Lock()


def form_of(description: object) -> Form:
    with _naming:
        return _forms.setdefault(description, Form())


@dataclass(frozen=True, eq=False, slots=True)
class Outline:
    form: Form
    sizes: Array  # of every axis of every value, and the offsets, in the order of the graph
    constants: tuple[bytes, ...]

    @classmethod
    def of_shapes(cls, shapes: Iterable[Sequence[int]]) -> Outline:
        """Outlines some inputs. Whoever joins it to others says what they are."""
        return cls(form_of(()), np.fromiter(itertools.chain(*shapes), np.int64), ())

    @classmethod
    def joined(cls, outlines: Sequence[Outline], connections: Hashable) -> Outline:
        """Outlines a program of several graphs. `connections` is all else that decides its form."""
        return cls(
            form_of((tuple([x.form for x in outlines]), connections)),
            np.concatenate([x.sizes for x in outlines]),
            tuple(itertools.chain.from_iterable([x.constants for x in outlines])),
        )

    def has_sizes_of(self, other: Outline) -> bool:
        return np.array_equal(self.sizes, other.sizes)

    def starts_with(self, other: Outline) -> bool:
        """Whether it has the other's sizes and constants, as far as those go."""
        return self is other or (
            np.array_equal(self.sizes[: len(other.sizes)], other.sizes)
            and self.constants[: len(other.constants)] == other.constants
        )


def outline_of(graph: Graph) -> Outline:
    sizes: list[int] = []
    constants: list[bytes] = []
    form = form_of(_described(graph, sizes, constants))
    return Outline(form, np.array(sizes, np.int64), tuple(constants))


def _described(graph: Graph, sizes: list[int], constants: list[bytes]) -> Hashable:
    """Returns the form, and adds to the lists. `Analysis` keeps to the same order."""
    numbers = {x: number for number, x in enumerate(graph.parameters)}
    lines: list[Hashable] = [(x.rank, x.dtype) for x in graph.parameters]
    sizes += [size for x in graph.parameters for size in x.shape]
    for node in graph.nodes:
        op, rule = node.op, rule_of(node.op)
        for y in node.outputs:
            numbers[y] = len(numbers)
            sizes += y.shape
        sizes += rule.offsets(op)
        if (constant := rule.constant(op)) is not None:
            constants.append(constant)
        body = rule.body(op)
        lines.append(
            (
                rule.form(op),
                node.origin.remat_hint,
                tuple([numbers[x] for x in node.inputs]),
                tuple([(y.rank, y.dtype) for y in node.outputs]),
                body and _described(body, sizes, constants),
            )
        )
    return tuple(lines), tuple([numbers[y] for y in graph.results])
