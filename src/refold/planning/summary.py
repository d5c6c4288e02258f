"""Tells the user what was chosen."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from refold.ir.graph import Node, Stage
from refold.ir.loop import Loop
from refold.offload.engine import Engine
from refold.plan import Plan, PlannedKernel, PlannedLoop
from refold.planning.tasks import Choice, workers


def summarise(choice: Choice, kept: Choice) -> Plan:
    loops = [node for node in choice.tasks.nodes if isinstance(node.op, Loop)]
    return Plan(
        peak_bytes=choice.peak_bytes,
        arena_bytes=choice.schedule.arena_bytes,
        live_bytes=choice.schedule.live_bytes,
        extra_time=choice.cost / kept.cost - 1 if kept.cost else 0.0,
        steps=tuple(_steps(choice)),
        recomputed=tuple(filter(None, dict.fromkeys(_recomputed(choice)))),
        streamed=tuple(
            PlannedLoop(_names(n), n.op.slices) for n in loops if isinstance(n.op, Loop)
        ),
    )


def _names(node: Node) -> tuple[str, ...]:
    inner = node.op.body.nodes if isinstance(node.op, Engine) else workers(node)
    return tuple({n.origin.name: None for n in inner if n.origin.name})


def _steps(choice: Choice) -> Iterator[PlannedKernel]:
    tasks = choice.tasks
    for run in choice.schedule.runs:
        node = tasks.nodes[run.task]
        if isinstance(node.op, Loop):
            for step in _steps(tasks.bodies[node.op.turns[0].body]):
                yield replace(step, slices=step.slices * node.op.slices)
        elif not (tasks.joint.prepares and run.task in tasks.updates):
            provider = node.op.target.provider if isinstance(node.op, Engine) else None
            yield PlannedKernel(_names(node), provider)


def _recomputed(choice: Choice) -> Iterator[str]:
    for task, runs in Counter(run.task for run in choice.schedule.runs).items():
        for origin in [worker.origin for worker in workers(choice.tasks.nodes[task])]:
            if origin.recomputed or (runs > 1 and origin.stage is Stage.FORWARD):
                yield origin.name
    for body in choice.tasks.bodies.values():
        yield from _recomputed(body)
