"""Writes a chosen schedule down: as a plan for the user, and as calls for the runtime."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import astuple

from refold.choose import Choice
from refold.ir.graph import Node, Stage
from refold.memory import Run
from refold.offload.engine import Engine
from refold.plan import Plan, PlannedKernel
from refold.runtime.cpu.program import ARENA, Call, Listing, Role
from refold.tasks import workers


def summarise(choice: Choice, kept: Choice) -> Plan:
    schedule, nodes = choice.schedule, choice.tasks.nodes
    origins = [[worker.origin for worker in workers(node)] for node in nodes]
    kernels = [_planned(node) for node in nodes]
    recomputed = {
        origin.name: 0
        for task, runs in Counter(run.task for run in schedule.runs).items()
        for origin in origins[task]
        if origin.recomputed or (runs > 1 and origin.stage is Stage.FORWARD)
    }
    return Plan(
        peak_bytes=choice.peak_bytes,
        arena_bytes=schedule.arena_bytes,
        live_bytes=schedule.live_bytes,
        extra_time=choice.cost / kept.cost - 1 if nodes else 0.0,
        steps=tuple(kernels[run.task] for run in schedule.runs),
        recomputed=tuple(recomputed),
    )


def _planned(node: Node) -> PlannedKernel:
    inner, provider = workers(node), None
    if isinstance(node.op, Engine):
        inner, provider = list(node.op.body.nodes), node.op.target.provider
    return PlannedKernel(tuple({n.origin.name: 0 for n in inner if n.origin.name}), provider)


def list_calls(choice: Choice, name: Callable[[Node], str]) -> list[Call]:
    tasks = choice.tasks

    def role(run: Run) -> Role:
        if run.task not in tasks.updates:
            return Role(run.stage)
        if tasks.joint.prepares:
            return Role.PREPARE
        return Role.UPDATE if tasks.nodes[run.task].origin.stage is Stage.FORWARD else Role.COMMIT

    return [
        Call(
            name(tasks.nodes[run.task]),
            role(run),
            tasks.problem.tasks[run.task].cost,
            [
                *[(ARENA if home is None else home, at) for home, at in (*run.reads, *run.writes)],
                (ARENA, run.scratch),
            ],
        )
        for run in choice.schedule.runs
    ]


def dump_listing(listing: Listing) -> bytes:
    plan = {**vars(listing.plan), "steps": list(map(astuple, listing.plan.steps))}
    return json.dumps({**vars(listing), "plan": plan}).encode()


def parse_listing(stored: bytes) -> Listing:
    fields = json.loads(stored)
    plan = fields["plan"]
    plan["steps"] = tuple(
        PlannedKernel(tuple(nodes), provider) for nodes, provider in plan["steps"]
    )
    plan["recomputed"] = tuple(plan["recomputed"])
    return Listing(**fields | {"plan": Plan(**plan), "calls": [Call(*c) for c in fields["calls"]]})
