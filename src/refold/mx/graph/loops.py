"""The operators behind `sym.contrib.foreach` and `while_loop`. They hold nets, so they are declared
above `ops`.

The outputs of both are those of the steps, stacked, and then the last states.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from refold.ir.dtypes import INT64
from refold.ir.elementwise import Copy, not_equal
from refold.ir.graph import Value
from refold.ir.scanning import Trip, scan
from refold.ir.types import Count, Shape, require
from refold.ir.views import iota, reshape
from refold.mx.graph.inference import Inference
from refold.mx.graph.nodes import Net, Output
from refold.mx.graph.subgraphs import StepContext, Subgraph, input_count, nets_in, updated_inputs
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import LoweringContext, numbered_outputs, operator
from refold.mx.ops.relations import Sizes, Slots, tie_batch, tie_dtypes, tie_shapes
from refold.ops.loops import count_trips


class _Loop(NamedTuple):
    """What the attributes of either operator say."""

    body: Subgraph
    condition: Subgraph | None
    sequences: int  # the first inputs, of which each step takes one row
    carried: Sequence[int]  # the positions of the inputs that are the first states
    stacked: int  # how many outputs each step has

    @property
    def subgraphs(self) -> list[Subgraph]:
        return [self.body, self.condition] if self.condition else [self.body]


def _require_outputs(net: Net, stacked: int, states: int, outputs: int) -> None:
    require(
        stacked >= 0 and len(net.heads) == stacked + states,
        f"its body must give {stacked} outputs and {states} states",
    )
    require(outputs == len(net.heads), "num_outputs is not its body's")


@lru_cache(maxsize=64)
def _parsed_foreach(
    subgraphs: str, data: Shape, states: Shape, rest: Shape, stacked: int, outputs: int
) -> _Loop:
    (net,), places = nets_in(subgraphs, 1), (*data, *states, *rest)
    require(
        bool(data) and sorted(places) == list(range(len(net.variables))),
        "needs a sequence, and an input for each variable of its body",
    )
    _require_outputs(net, stacked, len(states), outputs)
    body = Subgraph(net, {net.variables[place]: at for at, place in enumerate(places)})
    return _Loop(body, None, len(data), range(len(data), len(data) + len(states)), stacked)


@lru_cache(maxsize=64)
def _parsed_while(
    subgraphs: str, tested: Shape, given: Shape, states: Shape, stacked: int, outputs: int
) -> _Loop:
    condition, net = nets_in(subgraphs, 2)
    positions = {*tested, *given}
    require(
        (len(tested), len(given)) == (len(condition.variables), len(net.variables))
        and positions == set(range(len(positions))),
        "needs an input for each variable of its condition and its body",
    )
    is_known = bool(states) and all(0 <= place < len(given) for place in states)
    require(is_known, "its loop variables must be among those of its body")
    require(len(condition.heads) == 1, "its condition must have one output")
    _require_outputs(net, stacked, len(states), outputs)
    return _Loop(
        Subgraph(net, dict(zip(net.variables, given, strict=True))),
        Subgraph(condition, dict(zip(condition.variables, tested, strict=True))),
        0,
        [given[place] for place in states],
        stacked,
    )


def _loop(settings: Settings) -> _Loop:
    counts = settings.num_out_data, settings.num_outputs
    if "max_iterations" in vars(settings):
        places = settings.cond_input_locs, settings.func_input_locs, settings.func_var_locs
        return _parsed_while(settings.subgraphs, *places, *counts)
    places = settings.in_data_locs, settings.in_state_locs, settings.remain_locs
    return _parsed_foreach(settings.subgraphs, *places, *counts)


# Inference


def _carried_slots(loop: _Loop, inputs: Slots, outputs: Slots) -> Iterator[Slots]:
    for at, last in zip(loop.carried, outputs[loop.stacked :], strict=True):
        yield [inputs[at], last]


def _dtypes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    loop = _loop(settings)
    for subgraph in loop.subgraphs:
        subgraph.relate_dtypes(inputs, outputs if subgraph is loop.body else ())
    for pair in _carried_slots(loop, inputs, outputs):
        tie_dtypes(*pair)


def _one_step(shape: Sizes | None) -> Sizes | None:
    return None if shape is None else shape[1:] or (1,)


def _shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    loop, steps = _loop(settings), vars(settings).get("max_iterations")
    for subgraph in loop.subgraphs:
        inside = Inference(subgraph.net)
        shapes = {
            variable: _one_step(inputs[at].shape) if at < loop.sequences else inputs[at].shape
            for variable, at in subgraph.inputs.items()
        }
        inside.solve(shapes, subgraph.known_dtypes(inputs))
        for variable, at in subgraph.inputs.items():
            if at >= loop.sequences:
                inputs[at].learn_shape(inside.slot(Output(variable)).shape)
        if subgraph is loop.body:
            for at, head in enumerate(subgraph.net.heads):
                if (shape := inside.slot(head).shape) is not None:
                    outputs[at].learn_shape((steps, *shape) if at < loop.stacked else shape)
    tie_batch(*inputs[: loop.sequences], *outputs[: loop.stacked])
    for pair in _carried_slots(loop, inputs, outputs):
        tie_shapes(*pair)


# Lowering


class _Steps:
    """Lowers the steps of one loop."""

    def __init__(self, loop: _Loop, inputs: Sequence[Value], run: LoweringContext) -> None:
        self._loop, self._inputs, self._run = loop, inputs, run
        self.first = [inputs[at] for at in loop.carried]
        self._streams: dict[Net, list[tuple[Value, int]]] = {}

    def holds(self, states: Sequence[Value], position: Value) -> Value:
        """Evaluates the condition."""
        assert self._loop.condition is not None
        (answer,), _ = self._lower(self._loop.condition, states, position)
        require(answer.size == 1, f"its condition must give one number, not shape {answer.shape}")
        return not_equal(reshape(answer, ()), 0)

    def following(self, states: Sequence[Value], position: Value) -> Sequence[Value]:
        return self._lower(self._loop.body, states, position)[0][self._loop.stacked :]

    def outputs(self, length: int, trips: Value | None = None) -> list[Value]:
        """Builds the loop. Auxiliary states are carried through it too."""
        loop, run, count = self._loop, self._run, len(self.first)
        auxiliary = list(dict.fromkeys(self._inputs[at] for at in updated_inputs(loop.subgraphs)))
        changed: set[Value] = set()

        def step(carried: Sequence[Value], scanned: Sequence[Value]) -> Trip:
            *rows, position = scanned
            before = dict(zip(auxiliary, carried[count:], strict=True))
            results, after = self._lower(loop.body, carried[:count], position, rows, before)
            changed.update(x for x in auxiliary if after[x] is not before[x])
            states = *results[loop.stacked :], *[after[x] for x in auxiliary]
            return Trip(states, results[: loop.stacked])

        first = [*self.first, *[run.updates.get(x, x) for x in auxiliary]]
        scanned = [*self._inputs[: loop.sequences], iota((length,), INT64)]
        lasts, stacks, _ = scan(step, first, scanned, length, trips=trips)
        for state, last in zip(auxiliary, lasts[count:], strict=True):
            if state in changed:
                run.updates[state] = Copy()(last)  # so that a replay may skip just this
        return [*stacks, *lasts[:count]]

    def _lower(
        self,
        subgraph: Subgraph,
        states: Sequence[Value],
        position: Value,
        rows: Sequence[Value] = (),
        updates: dict[Value, Value] | None = None,
    ) -> tuple[list[Value], dict[Value, Value]]:
        """Returns a subgraph's outputs on one step, and the auxiliary states after it."""
        inputs = [*[reshape(x, x.shape or (1,)) for x in rows], *self._inputs[len(rows) :]]
        for at, state in zip(self._loop.carried, states, strict=True):
            inputs[at] = state
        context = StepContext(self._run, position, self._streams.setdefault(subgraph.net, []))
        context.updates.update(updates or {})
        return subgraph.lower(inputs, context), context.updates


_FACTS: dict[str, Any] = {
    "shapes": _shapes,
    "dtypes": _dtypes,
    "outputs": lambda settings: numbered_outputs(settings.num_outputs),
    "named_inputs": lambda s: [f"input{at}" for at in range(input_count(_loop(s).subgraphs))],
    "states": lambda s: [f"input{at}" for at in updated_inputs(_loop(s).subgraphs)],
}


@operator("_foreach", **_FACTS)
def foreach(
    *inputs: Value,
    subgraphs: str,
    num_outputs: Count,
    num_out_data: int,
    in_data_locs: Shape,
    in_state_locs: Shape,
    remain_locs: Shape,
    run: LoweringContext,
    **notes: str,  # so that `num_args`, which counts the subgraph too, stays as it is
) -> list[Value]:
    places = in_data_locs, in_state_locs, remain_locs
    loop = _parsed_foreach(subgraphs, *places, num_out_data, num_outputs)
    require(inputs[0].rank > 0 and inputs[0].shape[0] > 0, "a sequence needs at least one step")
    return _Steps(loop, inputs, run).outputs(inputs[0].shape[0])


@operator("_while_loop", **_FACTS)
def while_loop(
    *inputs: Value,
    subgraphs: str,
    num_outputs: Count,
    num_out_data: int,
    max_iterations: Count,
    cond_input_locs: Shape,
    func_input_locs: Shape,
    func_var_locs: Shape,
    run: LoweringContext,
    **notes: str,
) -> list[Value]:
    places = cond_input_locs, func_input_locs, func_var_locs
    steps = _Steps(_parsed_while(subgraphs, *places, num_out_data, num_outputs), inputs, run)
    trips = count_trips(steps.holds, steps.following, steps.first, max_iterations)
    return steps.outputs(max_iterations, trips)
