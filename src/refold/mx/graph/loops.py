"""The operators behind `sym.contrib.foreach` and `while_loop`. They hold nets, so they are declared
above `ops`.

The outputs of both are those of the steps, stacked, and then the last states.
"""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from refold.ir.dtypes import INT64
from refold.ir.elementwise import Copy, not_equal
from refold.ir.graph import Value
from refold.ir.random import key_at
from refold.ir.scanning import Trip, scan
from refold.ir.types import Count, Shape, require
from refold.ir.views import iota, reshape
from refold.mx.graph import json_format
from refold.mx.graph.inference import Inference, infer_from
from refold.mx.graph.lowering import lower_nodes
from refold.mx.graph.nodes import Net, Output, SymbolNode
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import LoweringContext, numbered_outputs, operator
from refold.mx.ops.relations import Sizes, Slots, tie_batch, tie_dtypes, tie_shapes
from refold.ops.loops import count_trips


class _Subgraph(NamedTuple):
    net: Net
    inputs: dict[SymbolNode, int]  # for each variable, the position of the operator's input


class _Loop(NamedTuple):
    """What the attributes of either operator say."""

    body: _Subgraph
    condition: _Subgraph | None
    sequences: int  # the first inputs, of which each step takes one row
    carried: Sequence[int]  # the positions of the inputs that are the first states
    stacked: int  # how many outputs each step has

    @property
    def subgraphs(self) -> list[_Subgraph]:
        return [self.body, self.condition] if self.condition else [self.body]

    @property
    def input_count(self) -> int:
        return 1 + max(at for subgraph in self.subgraphs for at in subgraph.inputs.values())

    @property
    def updated(self) -> list[int]:
        """The positions of the inputs that are auxiliary states."""
        return sorted({x.inputs[state] for x in self.subgraphs for state in x.net.states})


def _nets(subgraphs: str, count: int) -> list[Net]:
    nested = json.loads(subgraphs)
    is_right = isinstance(nested, list) and len(nested) == count
    require(is_right, "needs one subgraph" if count == 1 else f"needs {count} subgraphs")
    return [Net(json_format.from_json(json.dumps(each))) for each in nested]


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
    (net,), places = _nets(subgraphs, 1), (*data, *states, *rest)
    require(
        bool(data) and sorted(places) == list(range(len(net.variables))),
        "needs a sequence, and an input for each variable of its body",
    )
    _require_outputs(net, stacked, len(states), outputs)
    body = _Subgraph(net, {net.variables[place]: at for at, place in enumerate(places)})
    return _Loop(body, None, len(data), range(len(data), len(data) + len(states)), stacked)


@lru_cache(maxsize=64)
def _parsed_while(
    subgraphs: str, tested: Shape, given: Shape, states: Shape, stacked: int, outputs: int
) -> _Loop:
    condition, net = _nets(subgraphs, 2)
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
        _Subgraph(net, dict(zip(net.variables, given, strict=True))),
        _Subgraph(condition, dict(zip(condition.variables, tested, strict=True))),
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


def _known_dtypes(subgraph: _Subgraph, inputs: Slots) -> dict[SymbolNode, Any]:
    return {x: inputs[at].dtype for x, at in subgraph.inputs.items() if inputs[at].dtype}


def _dtypes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    loop = _loop(settings)
    for subgraph in loop.subgraphs:
        inside = Inference(subgraph.net)
        inside.solve_dtypes(_known_dtypes(subgraph, inputs))
        for variable, at in subgraph.inputs.items():
            inputs[at].learn_dtype(inside.slot(Output(variable)).dtype)
        if subgraph is loop.body:
            for slot, head in zip(outputs, subgraph.net.heads, strict=True):
                slot.learn_dtype(inside.slot(head).dtype)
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
        inside.solve(shapes, _known_dtypes(subgraph, inputs))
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


class _StepContext(LoweringContext):
    """The context of one step. Its random numbers depend on its position.

    `streams` holds those that the subgraph has taken from the outer context, so that it draws the
    same numbers however often it is lowered.
    """

    def __init__(
        self, outer: LoweringContext, position: Value, streams: list[tuple[Value, int]]
    ) -> None:
        super().__init__(outer.training)
        self._outer, self._position, self._taken = outer, position, streams

    def stream(self) -> tuple[Value, int]:
        if self._streams == len(self._taken):
            self._taken.append(self._outer.stream())
        key, number = self._taken[self._streams]
        self._streams += 1
        return key_at(key, self._position), number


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
        auxiliary = list(dict.fromkeys(self._inputs[at] for at in loop.updated))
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
        subgraph: _Subgraph,
        states: Sequence[Value],
        position: Value,
        rows: Sequence[Value] = (),
        updates: dict[Value, Value] | None = None,
    ) -> tuple[list[Value], dict[Value, Value]]:
        """Returns a subgraph's outputs on one step, and the auxiliary states after it."""
        inputs = [*[reshape(x, x.shape or (1,)) for x in rows], *self._inputs[len(rows) :]]
        for at, state in zip(self._loop.carried, states, strict=True):
            inputs[at] = state
        given = {variable: inputs[at] for variable, at in subgraph.inputs.items()}
        inside = infer_from(subgraph.net, {variable: x.type for variable, x in given.items()})
        context = _StepContext(self._run, position, self._streams.setdefault(subgraph.net, []))
        context.updates.update(updates or {})
        results = lower_nodes(inside, {variable: [x] for variable, x in given.items()}, context)
        return results, context.updates


_FACTS: dict[str, Any] = {
    "shapes": _shapes,
    "dtypes": _dtypes,
    "outputs": lambda settings: numbered_outputs(settings.num_outputs),
    "named_inputs": lambda settings: [f"input{at}" for at in range(_loop(settings).input_count)],
    "states": lambda settings: [f"input{at}" for at in _loop(settings).updated],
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
