"""Lowers the body of a loop once, however many of a model's blocks have one like it."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from refold.compiler.tasks import Body, Candidate, Label, LoopCall, Work
from refold.ir.graph import Graph, Kind, Origin


class RepeatedBodies:
    """Bodies are alike if they differ only in the names of the user's nodes that they work for."""

    def __init__(self) -> None:
        self._lowered: dict[Hashable, tuple[Candidate, list[str]]] = {}

    def lowered(self, body: Graph, context: Hashable, lower: Callable[[], Candidate]) -> Candidate:
        """Returns what `lower` would, which may depend on nothing but the body and `context`."""
        origins = [node.origin for node in (*[x.node for x in body.parameters], *body.nodes)]
        numbers = {"": 0}  # passes make nameless nodes of their own
        pattern = [(numbers.setdefault(x.name, len(numbers)), *x[1:]) for x in origins]
        hosts = [node.op for node in body.nodes if node.op.kind is Kind.HOST]  # not told by text
        key = body.text(origins=False), *pattern, *hosts, context
        if key not in self._lowered:
            self._lowered[key] = lower(), list(numbers)
        first, names = self._lowered[key]
        return _renamed(first, dict(zip(names, numbers, strict=True)))


def _renamed(candidate: Candidate, names: Mapping[str, str]) -> Candidate:
    """Returns a candidate with the same problem and schedule, that works for other nodes."""

    def origin(old: Origin) -> Origin:
        return Origin(names.get(old.name, old.name), *old[1:])

    def label(old: Label) -> Label:
        return Label(origin(old.origin), old.type)

    def work(old: Work) -> Work:
        if isinstance(call := old.call, LoopCall):
            call = call._replace(bodies=[Body(_renamed(x, names), n) for x, n in call.bodies])
        return Work(call, origin(old.origin), tuple(map(origin, old.primitives)))

    tasks = candidate.tasks
    arrays = [x._replace(label=label(x.label)) for x in tasks.outside.arrays]
    tasks = replace(
        tasks,
        work=tuple(map(work, tasks.work)),
        values=tuple(map(label, tasks.values)),
        outside=tasks.outside._replace(arrays=arrays),
    )
    return Candidate(tasks, candidate.schedule)
