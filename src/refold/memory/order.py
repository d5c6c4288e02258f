"""Orders in which every node runs once, chosen for their peak."""

from heapq import heappop, heappush

from refold.memory.graph import Datum, Vertex, least_peak, total_size
from refold.memory.lifetimes import peak


def low_peak_order(graph: list[Vertex]) -> list[Vertex]:
    """The given order, unless one that departs from it peaks lower."""
    if peak(graph) <= least_peak(graph):
        return graph
    return min(graph, free_early(graph), free_early(allocate_late(graph)), key=peak)


def free_early(order: list[Vertex]) -> list[Vertex]:
    """Run a node ahead of its turn as soon as it would free more than it allocates."""
    position = {node: index for index, node in enumerate(order)}
    waiting = {node: len(node.follows) for node in order}
    unread = {value: len(value.readers) for node in order for value in node.writes}
    growth = {node: sum(value.size for value in node.writes if value.readers) for node in order}
    done: dict[Vertex, None] = {}
    ready: list[tuple[bool, int]] = []

    def offer(node: Vertex) -> None:
        if not waiting[node]:
            heappush(ready, (growth[node] >= 0, position[node]))

    def credit_last_reader(value: Datum) -> None:
        if unread[value] == 1:
            last = next(reader for reader in value.readers if reader not in done)
            growth[last] -= value.size
            offer(last)

    for node in order:
        offer(node)
    while ready:
        node = order[heappop(ready)[1]]
        if node in done:
            continue
        done[node] = None
        for value in node.reads:
            unread[value] -= 1
        for value in node.touches:
            credit_last_reader(value)
        for follower in node.followers:
            waiting[follower] -= 1
            offer(follower)
    return list(done)


def allocate_late(order: list[Vertex]) -> list[Vertex]:
    """Put off each node that writes more than it reads until another needs it."""
    done: dict[Vertex, None] = {}
    for goal in order:
        if goal.followers and total_size(goal.writes) > total_size(goal.reads):
            continue
        path = [(goal, iter(goal.follows))]
        while path:
            node, earlier = path[-1]
            missing = next((other for other in earlier if other not in done), None)
            if missing:
                path.append((missing, iter(missing.follows)))
            else:
                done[node] = None
                path.pop()
    return list(done)
