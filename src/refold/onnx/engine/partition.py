"""Groups the nodes of an acyclic graph into maximal regions, and keeps it acyclic.

Nodes are merged along edges, in one pass. An edge can be contracted unless another path joins its
ends. The groups are kept in a topological order, which confines the search for such a path to what
lies between the ends; it runs from both at once, so a group with many edges costs little.
"""

import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

_Node = TypeVar("_Node", bound=Hashable)

_FORWARD, _BACKWARD = 1, -1


def partition(
    nodes: Sequence[_Node],
    producers: Callable[[_Node], Iterable[_Node]],
    label: Callable[[_Node], Hashable],
) -> list[list[_Node]]:
    """Puts every node in one group.

    Neighbours with one label may share a group, and a node with a false label is alone.

    `nodes` must be in topological order. The groups and their members are too.
    """
    numbers = {node: number for number, node in enumerate(nodes)}
    sources = [{numbers[p] for p in producers(node) if p in numbers} for node in nodes]
    labels = [label(node) for node in nodes]
    groups = _Groups(sources)
    for reader, own in enumerate(labels):
        alike = {groups.find(source) for source in sources[reader] if own and labels[source] == own}
        # The latest first: once merged, it is no longer a way round for the earlier ones.
        for source in sorted(alike, key=groups.rank.__getitem__, reverse=True):
            groups.contract(source, groups.find(reader))
    members: dict[int, list[_Node]] = {}
    for number, node in enumerate(nodes):
        members.setdefault(groups.find(number), []).append(node)
    return [members[group] for group in sorted(members, key=groups.rank.__getitem__)]


class _Groups:
    """A union-find forest, with the edges between its roots and their topological ranks."""

    def __init__(self, sources: Sequence[set[int]]) -> None:
        self.rank = list(range(len(sources)))
        self._parent = list(range(len(sources)))
        readers: list[set[int]] = [set() for _ in sources]
        for reader, own in enumerate(sources):
            for source in own:
                readers[source].add(reader)
        self._edges = {_FORWARD: readers, _BACKWARD: [set(own) for own in sources]}

    def find(self, node: int) -> int:
        while (parent := self._parent[node]) != node:
            self._parent[node] = self._parent[parent]
            node = parent
        return node

    def contract(self, source: int, reader: int) -> None:
        """Merges the ends of an edge, unless another path joins them."""
        below: set[int] = set()
        above: set[int] = set()
        searches = [
            (self._search(source, reader, _FORWARD, below), below, reader),
            (self._search(reader, source, _BACKWARD, above), above, source),
        ]
        while searches:
            search, found, goal = searches.pop(0)
            arrived = next(search, None)
            if arrived:
                return
            if arrived is not None:
                searches.append((search, found, goal))
            elif not found:  # nothing is in the way, so the start can move to the goal
                self._merge(source, reader, self.rank[goal])
                return
        # What the reader needs goes before the merged group, and what needs the source after it.
        ranks = sorted(self.rank[group] for group in (*above, source, reader, *below))
        early, late = (sorted(side, key=self.rank.__getitem__) for side in (above, below))
        for group, rank in zip((*early, source, reader, *late), ranks, strict=True):
            self.rank[group] = rank
        self._merge(source, reader, self.rank[source])

    def _search(self, start: int, goal: int, direction: int, found: set[int]) -> Iterator[bool]:
        """Collects what `start` reaches before the rank of `goal`, the nearest to that first.
        For each edge, yields whether it has found another way to the goal."""
        edges, pending = self._edges[direction], [(0, start)]
        while pending:
            for group in edges[heapq.heappop(pending)[1]]:
                distance = (self.rank[goal] - self.rank[group]) * direction
                between = distance > 0 and group not in found
                if between:
                    found.add(group)
                    heapq.heappush(pending, (distance, group))
                yield between and goal in edges[group]

    def _merge(self, a: int, b: int, rank: int) -> None:
        small, large = sorted((a, b), key=lambda g: sum(len(e[g]) for e in self._edges.values()))
        for direction, edges in self._edges.items():
            opposite = self._edges[-direction]
            for neighbour in edges[small] - {large}:
                opposite[neighbour].remove(small)
                opposite[neighbour].add(large)
                edges[large].add(neighbour)
            edges[large].discard(small)
            edges[small].clear()
        self._parent[small], self.rank[large] = large, rank
