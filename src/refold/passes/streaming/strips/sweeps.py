"""Puts the maps of a graph into sweeps.

A sum over the picture, such as a normalisation's statistics, is complete only when its sweep has
ended. It is a *barrier*: whatever reads it belongs to a later sweep.
"""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass

from refold.ir.graph import Node, Stage
from refold.passes.streaming.strips.pictures import Map, Pictures

DEEP = 3  # windows in a row between two barriers, from which each may have a sweep of its own


@dataclass(frozen=True, eq=False)
class Sweeps:
    """The order of the work. A map is first made in its own sweep, but later ones may repeat it."""

    pictures: Pictures
    count: int
    own: dict[Map, int]
    waits_for: dict[Node, int]  # for each node outside, how many sweeps come before it


def sweep_choices(pictures: Pictures, pauses: bool) -> list[Sweeps]:
    """Returns the fewest sweeps and, if some are deep, those with a sweep for each window there.

    A deep sweep lags far, and keeps long histories for its gradients, but holds nothing whole.
    With `pauses`, forward and backward are separate calls, so no sweep may span both.
    """
    fewest = _in_sweeps(pictures, pauses, ())
    windows: dict[Map, int] = {}
    deepest: dict[int, int] = defaultdict(int)
    for each, own in fewest.own.items():
        before = [windows[x] for x in sources_of(pictures, each) if fewest.own[x] == own]
        windows[each] = max(before, default=0) + _has_margins(each)
        deepest[own] = max(deepest[own], windows[each])
    divided = {each for each, own in fewest.own.items() if deepest[own] >= DEEP}
    return [_in_sweeps(pictures, pauses, divided), fewest] if divided else [fewest]


def sources_of(pictures: Pictures, reader: Map) -> list[Map]:
    """The maps whose strips it reads."""
    found = (pictures.map_of(route.source) for route in reader.routes)
    return list(dict.fromkeys(filter(None, found)))


def _has_margins(reader: Map) -> bool:
    return any(reach.margin for route in reader.routes for reach in route.reaches)


def _in_sweeps(pictures: Pictures, pauses: bool, divided: Container[Map]) -> Sweeps:
    """A level counts the barriers before a node. Among the `divided` maps, the first heavy one
    after a window begins a level too."""
    levels: dict[Map, int] = {}
    ready: dict[Node, int] = defaultdict(int)  # the level from which its outputs exist whole
    past_window: set[Map] = set()
    lowest, stage = 0, Stage.FORWARD
    for node in pictures.graph.nodes:
        if node.origin.stage is not stage and pauses:
            stage, lowest = node.origin.stage, max(ready.values(), default=0)
        if node in pictures.outside:
            ready[node] = max([lowest, *[ready[x.node] for x in node.inputs]])
        if (each := pictures.maps.get(node.outputs[0])) is None:
            continue
        sources = sources_of(pictures, each)
        given = [x.source.value.node for x in each.routes if not pictures.map_of(x.source)]
        level = max([lowest, *[levels[x] for x in sources], *[ready[x] for x in given]])
        follows = any(x in past_window and levels[x] == level for x in sources)
        if follows and each.is_heavy and each in divided:
            level, follows = level + 1, False
        if follows or _has_margins(each):
            past_window.add(each)
        levels[each] = level
        if node not in pictures.outside:
            ready[node] = level + 1

    keys = sorted({(level, each.work.cut.picture) for each, level in levels.items()})
    own = {each: keys.index((level, each.work.cut.picture)) for each, level in levels.items()}
    waits_for = {node: sum(at < ready[node] for at, _ in keys) for node in pictures.outside}
    return Sweeps(pictures, len(keys), own, waits_for)
