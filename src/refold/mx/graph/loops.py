"""The operator behind `sym.contrib.foreach`. It holds a net, so it is declared above `ops`.

Its inputs are the sequences, the first states, and what every step reads. Its outputs are those of
the steps, stacked, and the last states. Lowering unrolls it.
"""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from refold.ir.graph import Value
from refold.ir.types import Count, Shape, require
from refold.mx.graph import json_format
from refold.mx.graph.inference import Inference, infer_from
from refold.mx.graph.lowering import lower_nodes
from refold.mx.graph.nodes import Net, Output, SymbolNode
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import LoweringContext, numbered_outputs, operator
from refold.mx.ops.relations import Sizes, Slot, Slots, tie_batch, tie_dtypes, tie_shapes
from refold.ops.shapes import drop_axis, equal_parts, stack


class _SlotPair(NamedTuple):
    outer: Slot
    inner: Slot
    has_time: bool  # whether the outer one has an axis of time before the inner one's axes


class _Body(NamedTuple):
    net: Net
    variables: list[SymbolNode]  # in the order of the operator's inputs
    sequences: int
    stacked: int

    def carried(self, inputs: Slots, outputs: Slots) -> Iterator[tuple[Slot, Slot]]:
        return zip(inputs[self.sequences :], outputs[self.stacked :], strict=False)

    def slot_pairs(self, inside: Inference, inputs: Slots, outputs: Slots) -> Iterator[_SlotPair]:
        """Pairs each slot of the operator with the body's slot for it."""
        for place, (slot, variable) in enumerate(zip(inputs, self.variables, strict=True)):
            yield _SlotPair(slot, inside.slot(Output(variable)), place < self.sequences)
        for place, (slot, head) in enumerate(zip(outputs, self.net.heads, strict=True)):
            yield _SlotPair(slot, inside.slot(head), place < self.stacked)


@lru_cache(maxsize=64)
def _parsed(subgraphs: str, data: Shape, states: Shape, rest: Shape, stacked: int) -> _Body:
    nested = json.loads(subgraphs)
    require(isinstance(nested, list) and len(nested) == 1, "needs one subgraph")
    net, places = Net(json_format.from_json(json.dumps(nested[0]))), (*data, *states, *rest)
    require(
        bool(data) and sorted(places) == list(range(len(net.variables))),
        "needs a sequence, and an input for each variable of its body",
    )
    require(
        stacked >= 0 and len(net.heads) == stacked + len(states),
        f"its body must give {stacked} outputs and {len(states)} states",
    )
    return _Body(net, [net.variables[place] for place in places], len(data), stacked)


def _body(settings: Settings) -> _Body:
    places = settings.in_data_locs, settings.in_state_locs, settings.remain_locs
    body = _parsed(settings.subgraphs, *places, settings.num_out_data)
    require(settings.num_outputs == len(body.net.heads), "num_outputs is not its body's")
    return body


def _input_names(settings: Settings) -> list[str]:
    return [f"input{place}" for place in range(len(_body(settings).variables))]


def _updated(settings: Settings) -> list[str]:
    body = _body(settings)
    pairs = zip(_input_names(settings), body.variables, strict=True)
    return [name for name, variable in pairs if variable in body.net.states]


def _dtypes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    body = _body(settings)
    inside, pairs = Inference(body.net), zip(body.variables, inputs, strict=True)
    inside.solve_dtypes({variable: x.dtype for variable, x in pairs if x.dtype is not None})
    for outer, inner, _ in body.slot_pairs(inside, inputs, outputs):
        outer.learn_dtype(inner.dtype)
    for first, last in body.carried(inputs, outputs):
        tie_dtypes(first, last)


def _one_step(shape: Sizes | None) -> Sizes | None:
    return None if shape is None else shape[1:] or (1,)


def _shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    body = _body(settings)
    inside, pairs = Inference(body.net), list(zip(body.variables, inputs, strict=True))
    shapes = {variable: x.shape for variable, x in pairs}
    shapes |= {variable: _one_step(x.shape) for variable, x in pairs[: body.sequences]}
    inside.solve(shapes, {variable: x.dtype for variable, x in pairs if x.dtype is not None})
    for outer, inner, has_time in body.slot_pairs(inside, inputs, outputs):
        if not has_time:
            outer.learn_shape(inner.shape)
        elif inner.shape is not None and outer not in inputs:
            outer.learn_shape((None, *inner.shape))
    tie_batch(*inputs[: body.sequences], *outputs[: body.stacked])
    for first, last in body.carried(inputs, outputs):
        tie_shapes(first, last)


def _steps(sequence: Value) -> Sequence[Value]:
    require(sequence.rank > 0 and sequence.shape[0] > 0, "a sequence needs at least one step")
    steps = equal_parts(sequence, sequence.shape[0], 0)
    return steps if sequence.rank == 1 else [drop_axis(step, 0) for step in steps]


@operator(
    "_foreach",
    shapes=_shapes,
    dtypes=_dtypes,
    outputs=lambda settings: numbered_outputs(settings.num_outputs),
    named_inputs=_input_names,
    states=_updated,
)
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
    body = _parsed(subgraphs, in_data_locs, in_state_locs, remain_locs, num_out_data)
    fixed = body.sequences + len(in_state_locs)
    states, rows, inside = list(inputs[body.sequences : fixed]), [], None
    for step in zip(*map(_steps, inputs[: body.sequences]), strict=True):
        given = dict(zip(body.variables, (*step, *states, *inputs[fixed:]), strict=True))
        inside = inside or infer_from(body.net, {node: x.type for node, x in given.items()})
        results = lower_nodes(inside, {node: [x] for node, x in given.items()}, run)
        rows.append(results[:num_out_data])
        states = results[num_out_data:]
    return [*map(stack, zip(*rows, strict=True)), *states]
