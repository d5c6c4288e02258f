"""The nets that a loop or a branch holds."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from refold.ir.graph import Value
from refold.ir.random import key_at
from refold.ir.types import require
from refold.mx.graph import json_format
from refold.mx.graph.inference import Inference, infer_from
from refold.mx.graph.lowering import lower_nodes
from refold.mx.graph.nodes import Net, Output, SymbolNode
from refold.mx.ops.registry import LoweringContext
from refold.mx.ops.relations import Slots


class Subgraph(NamedTuple):
    """Its methods take all the inputs of the operator that holds it."""

    net: Net
    inputs: dict[SymbolNode, int]  # for each variable, the position of the operator's input

    def known_dtypes(self, inputs: Slots) -> dict[SymbolNode, Any]:
        return {x: inputs[at].dtype for x, at in self.inputs.items() if inputs[at].dtype}

    def relate_dtypes(self, inputs: Slots, outputs: Slots = ()) -> None:
        inside = Inference(self.net)
        inside.solve_dtypes(self.known_dtypes(inputs))
        for variable, at in self.inputs.items():
            inputs[at].learn_dtype(inside.slot(Output(variable)).dtype)
        for slot, head in zip(outputs, self.net.heads, strict=False):
            slot.learn_dtype(inside.slot(head).dtype)

    def lower(self, inputs: Sequence[Value], run: LoweringContext) -> list[Value]:
        given = {variable: inputs[at] for variable, at in self.inputs.items()}
        inside = infer_from(self.net, {variable: x.type for variable, x in given.items()})
        return lower_nodes(inside, {variable: [x] for variable, x in given.items()}, run)


def nets_in(subgraphs: str, count: int) -> list[Net]:
    nested = json.loads(subgraphs)
    is_right = isinstance(nested, list) and len(nested) == count
    require(is_right, "needs one subgraph" if count == 1 else f"needs {count} subgraphs")
    return [Net(json_format.from_json(json.dumps(each))) for each in nested]


def input_count(subgraphs: Iterable[Subgraph]) -> int:
    return 1 + max([at for subgraph in subgraphs for at in subgraph.inputs.values()], default=-1)


def updated_inputs(subgraphs: Iterable[Subgraph]) -> list[int]:
    """Returns the positions of the inputs that are auxiliary states."""
    return sorted({x.inputs[state] for x in subgraphs for state in x.net.states})


class StepContext(LoweringContext):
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
