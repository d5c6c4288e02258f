"""Runs passes in turn, and checks or prints the graph after each."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Concatenate, ParamSpec, TypeAlias

from refold.errors import Error
from refold.ir.graph import Graph
from refold.ir.step import Step
from refold.ir.verify import verify
from refold.settings import prints_after, verifies_passes

Pass: TypeAlias = Callable[[Step], Step]

_P = ParamSpec("_P")


def on_graph(
    transform: Callable[Concatenate[Graph, _P], Graph], *args: _P.args, **kwargs: _P.kwargs
) -> Pass:
    """Makes a pass of a function on graphs, which must keep the parameters and the result types."""

    @wraps(transform)
    def run(step: Step) -> Step:
        graph = transform(step.graph, *args, **kwargs)
        return step if graph is step.graph else replace(step, graph=graph)

    return run


def run_passes(step: Step, *passes: Pass) -> Step:
    for transform in passes:
        step = transform(step)
        inspect(step, getattr(transform, "func", transform).__name__)
    return step


def inspect(step: Step, name: str) -> None:
    """Does what REFOLD_PRINT and REFOLD_VERIFY ask for, after the pass of that name."""
    if prints_after(name):
        print(f"# after {name}\n{step.graph}", file=sys.stderr)
    if verifies_passes():
        try:
            verify(step.graph)
        except Error as error:
            raise Error(f"after {name}: {error}") from error
