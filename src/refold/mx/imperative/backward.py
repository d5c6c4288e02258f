"""Walks the tape from some arrays back to the leaves."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from refold.compiler.ledger import Claim, Ledger, footprint
from refold.errors import Error
from refold.ir.dtypes import Array
from refold.ir.graph import trace
from refold.ir.step import Step
from refold.ir.types import TensorType
from refold.mx.graph.nodes import post_order
from refold.mx.imperative.modes import ModeScope
from refold.mx.imperative.routines import Routine
from refold.mx.imperative.sparse_rows import NO_ROWS, RowSparse, looked_up, note_lookups
from refold.mx.imperative.tape import Entry, Home, Leaf, Port, Source, Tracked, preserve_saved


class Head(NamedTuple):
    array: Tracked
    seed: Tracked | None  # its gradient; None for ones


def fill_gradients(heads: Sequence[Head], retain: bool, training: bool) -> None:
    """Writes or adds to the gradient of each leaf that the heads depend on."""
    entries, reached = _reach(heads)
    leaves = [source for source in reached if isinstance(source, Leaf) and source.is_live]
    if not leaves:
        raise Error("backward finds no array with a gradient attached behind these heads")
    for leaf in leaves:
        preserve_saved(leaf.gradient.storage)
    written = {leaf.gradient.storage for leaf in leaves}
    heads = [
        Head(y, Tracked.holding(dy.memory, dy.context) if dy and dy.storage in written else dy)
        for y, dy in heads
    ]
    sums = _Sums(set(leaves))
    sums.totals.update((leaf, leaf.gradient) for leaf in leaves if leaf.request == "add")
    sparse = [leaf for leaf in leaves if isinstance(leaf.gradient.storage, RowSparse)]
    lookups = {leaf: _lookups(leaf, entries) for leaf in sparse}
    with ModeScope(recording=False, training=training):
        _walk(heads, entries, sums, retain)
    for leaf in leaves:
        if leaf not in sums.totals:
            leaf.gradient.write(0)
        leaf.is_fresh = True
    for leaf, rows in lookups.items():
        note_lookups(leaf.gradient.storage, *rows)


def _lookups(leaf: Leaf, entries: Sequence[Entry]) -> list[Array]:
    """Returns the rows looked up for a row-sparse gradient. As in MXNet, there are none if any
    term of it is dense."""
    rows = [looked_up(leaf.gradient.storage) if leaf.request == "add" else NO_ROWS]
    for entry in entries:
        for at, source in entry.sources.items():
            if source is leaf:
                if at not in entry.lookups:
                    return []
                rows.append(entry.lookups[at])
    return rows


def find_gradients(
    heads: Sequence[Head], variables: Sequence[Tracked], retain: bool, record: bool, training: bool
) -> list[Tracked]:
    """New arrays with the gradients of `variables`. No leaf's own gradient changes."""
    entries, reached = _reach(heads)
    for number, variable in enumerate(variables):
        if variable.source not in reached:
            raise Error(
                f"the heads do not depend on variable {number}; "
                "call attach_grad on it before recording"
            )
    sums = _Sums(asked={variable.source for variable in variables})
    with ModeScope(recording=record, training=training):
        _walk(heads, entries, sums, retain)
    totals = [sums.totals.get(x.source) or Tracked.zeros(x.type, x.context) for x in variables]
    return [
        Tracked.holding(total.memory, x.context)._replace(source=total.source if record else None)
        for x, total in zip(variables, totals, strict=True)
    ]


def entries_behind(sources: Sequence[Source | None]) -> list[Entry]:
    """Each comes after those that made its inputs."""

    def makers(of: Collection[Source | None]) -> list[Entry]:
        return [source.entry for source in of if isinstance(source, Port) and source.is_live]

    return post_order(makers(sources), lambda entry: makers(entry.sources.values()))


def _reach(heads: Sequence[Head]) -> tuple[list[Entry], dict[Source | None, None]]:
    roots = [array.source for array, _ in heads]
    if not all(root and root.is_live for root in roots):
        raise Error(
            "cannot differentiate an array that is not on the tape. Compute it inside "
            "autograd.record() from an array with a gradient attached, and to differentiate it "
            "twice, pass retain_graph=True the first time"
        )
    entries = entries_behind(roots)
    reached = dict.fromkeys([*roots, *[x for e in entries for x in e.sources.values()]])
    if any(isinstance(source, Port) and not source.is_live for source in reached):
        raise Error(
            "an earlier backward has freed a part of the tape that these heads depend on. Give "
            "that one retain_graph=True, pass all the heads to one call, or detach the shared array"
        )
    return entries, reached


class _Sums:
    """The gradient of each source so far. That of a `housed` leaf is summed in its own array, and
    those `asked` for outlast their entries."""

    def __init__(
        self, housed: Collection[Leaf] = (), asked: Collection[Source | None] = ()
    ) -> None:
        self.totals: dict[Source | None, Tracked] = {}
        self._housed, self._asked = housed, asked
        self._claims: dict[Source | None, Claim] = {}

    def take(self, port: Port) -> Tracked | None:
        return self.totals.get(port) if port in self._asked else self.totals.pop(port, None)

    def count(self, source: Source | None, ledger: Ledger) -> None:
        """Counts a source's gradient against a size, while it waits for its entry."""
        if source not in self._housed and (total := self.totals.get(source)):
            self._claims[source] = ledger.claim(footprint([total.memory]))

    def forget(self, entry: Entry) -> None:
        """Stops counting the gradients that an entry has used up."""
        for number in range(len(entry.types) if self._claims else 0):
            if (port := Port(entry, number)) not in self._asked:
                self._claims.pop(port, None)

    def homes(self, entry: Entry) -> dict[int, Home]:
        homes, seen = {}, set()
        for position, leaf in entry.sources.items():
            if isinstance(leaf, Leaf) and leaf in self._housed and leaf not in seen:
                seen.add(leaf)
                if leaf.gradient.suits(entry.context):
                    homes[position] = Home(leaf.gradient, leaf in self.totals)
        return homes

    def add(self, source: Source | None, term: Tracked) -> None:
        home = source.gradient if isinstance(source, Leaf) and source in self._housed else None
        if term is not home and (total := self.totals.get(source)):
            if total is home and isinstance(home.memory, np.ndarray) and term.suits(home.context):
                _add_in_place(home, term)
                return
            (term,) = _adder(total.type)([total, term], total.context)
        if home and term is not home:
            home.write(term.memory)
        self.totals[source] = home or term


@lru_cache(maxsize=1024)
def _adder(type: TensorType) -> Routine:
    return Routine(Step.forward(trace(lambda total, term: total + term, type, type)))


@np.errstate(all="ignore")
def _add_in_place(total: Tracked, term: Tracked) -> None:
    """Adds without a third array, which for a shared weight could be the largest of the step."""
    memory = np.asarray(total.memory)
    memory += np.asarray(term.memory)
    total.storage.version += 1


def _walk(heads: Sequence[Head], entries: Sequence[Entry], sums: _Sums, retain: bool) -> None:
    for array, seed in heads:
        if seed is None:
            (seed := Tracked.empty(array.type, array.context)).write(1)
        sums.add(array.source, seed)
    for entry in reversed(entries):
        _pull_back(entry, sums)
        if not retain:
            entry.release()


def _pull_back(entry: Entry, sums: _Sums) -> None:
    """Passes the gradients of an entry's outputs on to its inputs, and keeps none of them."""
    arriving = [sums.take(Port(entry, number)) for number in range(len(entry.types))]
    if entry.is_loss or any(arriving):
        # A gradient in its home goes first, since the same leaf may get another.
        for position, term in sorted(entry.pull_back(arriving, sums.homes(entry)).items()):
            sums.add(entry.sources[position], term)
            if entry.ledger:
                sums.count(entry.sources[position], entry.ledger)
    sums.forget(entry)
