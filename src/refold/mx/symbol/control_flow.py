"""`sym.contrib.foreach`: it calls the body once, and makes a node of what that built."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from refold.mx import name as naming
from refold.mx.attribute import AttrScope, scoped
from refold.mx.compat.exceptions import FailedCheck
from refold.mx.compat.nested import form_of, leaves, regroup
from refold.mx.graph import json_format
from refold.mx.graph.nodes import Net, Output, SymbolNode, post_order
from refold.mx.ops.attributes import spell
from refold.mx.ops.registry import OPERATORS
from refold.mx.symbol.symbol import Symbol

_OWNER = "__subgraph_name__"  # marks the nodes that a body made, which each step runs again
_loops = itertools.count()


def foreach(
    body: Callable[[Any, Any], Any], data: Any, init_states: Any, name: str = "foreach"
) -> Any:
    """Builds the loop of `nd.contrib.foreach`, over sequences whose length may be unknown."""
    sequences, first = _outputs_of(data), _outputs_of(init_states)
    label, owner = str(naming.current().get(None, name)), f"{name}{next(_loops)}"
    stand_ins = [Output(SymbolNode(None, label, {})) for _ in (*sequences, *first)]
    with AttrScope(**{_OWNER: owner}):
        arguments = regroup((Symbol([x]) for x in stand_ins), form_of([data, init_states]))
        outputs, states = body(*arguments)
        # MXNet wants each result to have a node of its own.
        heads = [
            Symbol._call("_copy", Symbol([y]))._only_output()
            for y in _outputs_of([outputs, states])
        ]
    if (carried := len(_outputs_of(states))) != len(first):
        raise FailedCheck(f"the body of foreach takes {len(first)} states, but gives {carried}")
    net, boundary = _cut(heads, owner)
    if unused := [place for place, x in enumerate(stand_ins) if x not in boundary]:
        raise FailedCheck(
            f"the body of foreach must read all its data and states, but not {unused}"
        )
    rest = [x for x in boundary if x not in stand_ins]
    places = [net.variables.index(boundary[x].node) for x in (*stand_ins, *rest)]
    settings = {
        "subgraphs": f"[{json_format.to_json(net)}]",
        "num_args": len(places) + 1,
        "num_outputs": len(heads),
        "num_out_data": len(heads) - carried,
        "in_data_locs": places[: len(sequences)],
        "in_state_locs": places[len(sequences) : len(stand_ins)],
        "remain_locs": places[len(stand_ins) :],
    }
    node = SymbolNode(
        OPERATORS["_foreach"], label, scoped({k: spell(v) for k, v in settings.items()})
    )
    node.connect([*sequences, *first, *rest])
    return tuple(regroup(Symbol(node.outputs), form_of([outputs, states])))


def _outputs_of(nested: Any) -> list[Output]:
    if not all(isinstance(x, Symbol) for x in leaves(nested)):
        raise FailedCheck("foreach and its body take and give Symbols, or lists of them")
    return [x._only_output() for x in leaves(nested)]


def _cut(heads: Sequence[Output], owner: str) -> tuple[Net, dict[Output, Output]]:
    """Returns a copy of the body's own nodes, and its variable for each value from outside."""

    def is_inside(node: SymbolNode) -> bool:
        return node.op is not None and node.attrs.get(_OWNER) == owner

    boundary: dict[Output, Output] = {}
    copies: dict[Output, Output] = {}
    roots = [head.node for head in heads]
    for node in post_order(roots, lambda n: [x.node for x in n.inputs if is_inside(x.node)]):
        for x in node.inputs:
            if x not in copies:
                boundary[x] = copies[x] = Output(
                    SymbolNode(None, f"{owner}_input{len(boundary)}", {})
                )
        twin = SymbolNode(node.op, node.name, node.attrs)
        twin.inputs = tuple(copies[x] for x in node.inputs)
        copies.update(zip(node.outputs, twin.outputs, strict=True))
    return Net(copies[head] for head in heads), boundary
