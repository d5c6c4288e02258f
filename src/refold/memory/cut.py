"""Which values to store so that the rest can be recomputed: a minimum vertex cut."""

from collections.abc import Iterable, Sequence


def cheapest_cut(
    costs: Sequence[int],
    inputs: Sequence[Sequence[int]],
    recomputable: Sequence[bool],
    needed: Iterable[int],
) -> set[int]:
    """The values of least total cost from which every needed one can be had.

    Values are numbered in topological order. Among equal cuts this is the nearest to the needed
    values, so it recomputes least.
    """
    network = _Network(2 * len(costs))
    unlimited = sum(costs) + 1
    # Demand for value v enters at 2v. It passes to 2v + 1, and on to v's inputs, only if storing v
    # does not stop it; it must never get through a value that cannot be recomputed.
    for value, cost in enumerate(costs):
        network.connect(2 * value, 2 * value + 1, cost)
        if recomputable[value]:
            for source in inputs[value]:
                network.connect(2 * value + 1, 2 * source, unlimited)
        else:
            network.sinks.add(2 * value + 1)
    for value in sorted(needed):
        network.saturate(2 * value)
    blocked = network.blocked
    return {v for v in range(len(costs)) if 2 * v in blocked and 2 * v + 1 not in blocked}


class _Network:
    """A residual network. Edges come in pairs: `edge ^ 1` is the reverse of `edge`."""

    def __init__(self, vertices: int) -> None:
        self.edges_from: list[list[int]] = [[] for _ in range(vertices)]
        self.head: list[int] = []
        self.capacity: list[int] = []
        self.sinks: set[int] = set()
        # Vertices that reach no sink never will again. Skipping them keeps the searches local.
        self.blocked: set[int] = set()

    def connect(self, tail: int, head: int, capacity: int) -> None:
        self.edges_from[tail].append(len(self.head))
        self.edges_from[head].append(len(self.head) + 1)
        self.head += (head, tail)
        self.capacity += (capacity, 0)

    def saturate(self, source: int) -> None:
        """Push all the flow that can go from `source` to the sinks."""
        while source not in self.blocked:
            arrival = self._explore(source)
            reached = [vertex for vertex in arrival if vertex in self.sinks]
            if not reached:
                self.blocked.update(arrival)
            for vertex in reached:
                path = []
                while vertex != source:
                    path.append(arrival[vertex])
                    vertex = self.head[path[-1] ^ 1]
                flow = min(self.capacity[edge] for edge in path)
                for edge in path:
                    self.capacity[edge] -= flow
                    self.capacity[edge ^ 1] += flow

    def _explore(self, source: int) -> dict[int, int]:
        """The edge by which each vertex is reached, breadth first, as far as the nearest sinks."""
        arrival = {source: -1}
        level = [source]
        while level and self.sinks.isdisjoint(level):
            previous, level = level, []
            for vertex in previous:
                for edge in self.edges_from[vertex]:
                    head = self.head[edge]
                    if self.capacity[edge] and head not in arrival and head not in self.blocked:
                        arrival[head] = edge
                        level.append(head)
        return arrival
