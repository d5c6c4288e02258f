"""A problem with its rules reduced to two kinds of edge, which is all that the search must obey."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from refold.errors import Error
from refold.memory.problem import ALIGNMENT, Problem, Repeat, Task


@dataclass(slots=True, eq=False)
class Datum:
    """A buffer, or the second copy of one that a task with `Repeat.ALWAYS` makes."""

    buffer: int
    size: int  # in the arena, so aligned, and 0 if it has a home
    home: int | None
    writer: "Vertex" = field(default_factory=lambda: CALLER, repr=False)
    readers: list["Vertex"] = field(default_factory=list, repr=False)


@dataclass(slots=True, eq=False, repr=False)
class Vertex:
    """A task, its forced repeat, or (with no `task`) the pause before a stage."""

    task: int | None
    stage: int
    cost: float = 0.0
    scratch: int = 0
    repeatable: bool = False
    arguments: Sequence[Datum] = ()  # as the task lists them
    results: Sequence[Datum] = ()
    overwrites: Sequence[tuple[Datum, Datum]] = ()
    reads: Sequence[Datum] = ()  # the arguments that lie in the arena, once each
    writes: Sequence[Datum] = ()
    touches: Sequence[Datum] = ()  # its reads and its writes
    index: int = 0  # in the graph
    # Its first run comes after the first run of those it follows, and every run of those it closes.
    follows: list["Vertex"] = field(default_factory=list)
    followers: list["Vertex"] = field(default_factory=list)
    closes: list["Vertex"] = field(default_factory=list)
    closers: list["Vertex"] = field(default_factory=list)

    def follow(self, earlier: "Vertex") -> None:
        self.follows.append(earlier)
        earlier.followers.append(self)

    def close(self, earlier: Iterable["Vertex"]) -> None:
        for node in earlier:
            if node is not self:
                self.follow(node)
                self.closes.append(node)
                node.closers.append(self)


CALLER: Vertex = Vertex(None, stage=0, index=-1)  # the writer of inputs, which is in no graph


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def total_size(values: Iterable[Datum]) -> int:
    return sum(value.size for value in values)


def least_peak(graph: Iterable[Vertex]) -> int:
    """What the largest task needs by itself, which no plan can go below."""

    def need(node: Vertex) -> int:
        shared = total_size({written for written, _ in node.overwrites})
        return node.scratch + total_size(node.touches) - shared

    return max(map(need, graph), default=0)


def build_graph(problem: Problem) -> list[Vertex]:
    """Returns a vertex for each task, pause and forced repeat, in the order of the problem."""
    values = [
        Datum(number, aligned(buffer.size) if buffer.home is None else 0, buffer.home)
        for number, buffer in enumerate(problem.buffers)
    ]
    nodes = [_node(number, task, values) for number, task in enumerate(problem.tasks)]
    for node, task in zip(nodes, problem.tasks, strict=True):
        node.close(nodes[earlier] for earlier in task.after)
    inputs = _inputs_by_home(values)
    for node in nodes:
        for result in node.results:
            if result.home in inputs:
                node.repeatable = False
                node.close(inputs[result.home].readers)
        for closed in node.closes:
            if closed.index > node.index:
                raise Error(f"task {node.task} comes before task {closed.task}, but must follow it")

    graph = _with_pauses(nodes) if problem.pauses else nodes
    forced = [node for node in nodes if problem.tasks[node.index].repeat is Repeat.ALWAYS]
    graph = _with_forced_repeats(graph, [node for node in forced if node.repeatable])
    for index, node in enumerate(graph):
        node.index = index
    for result in [
        value for value in values if value.home is not None and value.writer is not CALLER
    ]:
        _accumulate_at_home(result, inputs.get(result.home), problem)
    for node in graph:
        _connect(node)
    return graph


def _node(number: int, task: Task, values: list[Datum]) -> Vertex:
    node = Vertex(
        number,
        task.stage,
        task.cost,
        aligned(task.scratch),
        repeatable=task.repeat is not Repeat.NEVER,
        arguments=[values[buffer] for buffer in task.reads],
        results=[values[buffer] for buffer in task.writes],
        overwrites=[(values[written], values[read]) for written, read in task.overwrites],
        index=number,
    )
    for value in dict.fromkeys(node.arguments):
        value.readers.append(node)
    for value in node.results:
        if value.writer is not CALLER or value.readers:
            raise Error(f"task {number} writes buffer {value.buffer}, which is already in use")
        value.writer = node
    return node


def _inputs_by_home(values: list[Datum]) -> dict[int | None, Datum]:
    inputs: dict[int | None, Datum] = {}
    for value in values:
        if value.writer is CALLER and value.home is not None:
            inputs[value.home] = value
        elif value.writer is CALLER and value.readers:
            raise Error(f"buffer {value.buffer} is read, but has no home and is never written")
    return inputs


def _with_pauses(nodes: list[Vertex]) -> list[Vertex]:
    graph: list[Vertex] = []
    opened = 0  # where the current stage starts, its pause included
    for node in nodes:
        if graph and node.stage != graph[-1].stage:
            if node.stage < graph[-1].stage:
                raise Error(f"task {node.task} of stage {node.stage} comes after a later stage")
            pause = Vertex(None, node.stage)
            for earlier in graph[opened:]:
                pause.follow(earlier)
            opened = len(graph)
            graph.append(pause)
        if opened:
            node.follow(graph[opened])
        graph.append(node)
    return graph


def _with_forced_repeats(graph: list[Vertex], forced: list[Vertex]) -> list[Vertex]:
    """Give each forced node a twin, as late as can be, that serves the later stages."""
    if not forced:
        return graph
    rank = {node: (index, len(graph)) for index, node in enumerate(graph)}
    twins: set[Vertex] = set()
    for node in reversed(forced):
        clients = {
            reader: None
            for value in node.results
            for reader in value.readers
            if value.size and (reader.stage > node.stage or reader in twins)
        }
        if clients:
            twin = _twin(node, list(clients))
            twins.add(twin)
            due = min(rank[later][0] for later in (*clients, *node.closers))
            rank[twin] = (due, rank[node][0])
    return sorted(rank, key=rank.__getitem__)


def _twin(node: Vertex, clients: list[Vertex]) -> Vertex:
    twin = Vertex(node.task, node.stage, node.cost, node.scratch, True, node.arguments)
    copies = {v: Datum(v.buffer, v.size, None, twin) for v in node.results if v.size}
    twin.results = [copies.get(value, value) for value in node.results]
    twin.overwrites = [(copies.get(written, written), read) for written, read in node.overwrites]
    twin.follow(node)
    for closer in node.closers:
        closer.close([twin])
    for value in dict.fromkeys(twin.arguments):
        value.readers.append(twin)
    for client in clients:
        for value in dict.fromkeys(client.arguments):
            if value in copies:
                value.readers.remove(client)
                copies[value].readers.append(client)
        client.arguments = [copies.get(value, value) for value in client.arguments]
        client.overwrites = [(new, copies.get(old, old)) for new, old in client.overwrites]
    return twin


def _accumulate_at_home(result: Datum, occupant: Datum | None, problem: Problem) -> None:
    """Move the chain of in-place updates that ends in `result` into its home.

    `occupant` is the input that the home holds at first, if any.
    """
    occupant_readers = occupant.readers if occupant else []
    vacated = max((reader.index for reader in occupant_readers), default=-1)

    def may_move(value: Datum, update: Vertex) -> bool:
        writer = value.writer
        if not value.size or any(r.index > update.index for r in value.readers):
            return False
        if problem.pauses and writer.stage != update.stage:
            return False  # the caller may look at the home in between
        return writer.index > vacated or (
            writer.index == vacated and (value, occupant) in writer.overwrites
        )

    head = result
    while (update := head.writer).task is not None:
        earlier = [old for new, old in update.overwrites if new is head and may_move(old, update)]
        if not earlier or problem.tasks[update.task].repeat is Repeat.ALWAYS:
            break
        head = earlier[0]
        head.size, head.home = 0, result.home
        update.repeatable = False
        update.close([head.writer, *head.readers])
    if head is not result and occupant:
        head.writer.repeatable = False
        head.writer.close(occupant_readers)


def _connect(node: Vertex) -> None:
    arguments = dict.fromkeys(node.arguments)
    node.reads = [value for value in arguments if value.size]
    node.writes = [value for value in node.results if value.size]
    node.touches = [*node.reads, *node.writes]
    node.overwrites = [(new, old) for new, old in node.overwrites if new.size and old.size]
    for value in arguments:
        if value.writer is not CALLER:
            node.follow(value.writer)
