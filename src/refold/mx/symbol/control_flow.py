"""`sym.contrib.foreach`, `while_loop` and `cond`. Each calls its functions once, and makes a node
of them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from refold.mx import name as naming
from refold.mx.attribute import AttrScope, scoped
from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.compat.looping import listed, most_steps, one_step
from refold.mx.compat.nested import Form, form_of, leaves, regroup
from refold.mx.graph import json_format
from refold.mx.graph.nodes import Net, Output, SymbolNode, post_order
from refold.mx.imperative.modes import modes
from refold.mx.ops.attributes import spell
from refold.mx.ops.registry import OPERATORS
from refold.mx.symbol.symbol import Symbol

_OWNER = "__subgraph_name__"  # marks the nodes that a body made, which each step runs again
_loops = itertools.count()


class _Traced(NamedTuple):
    """The nodes that a function made, as a net of their own."""

    net: Net
    variables: dict[Output, Output]  # the net's, for each value from outside

    def places(self, inputs: Iterable[Output]) -> list[int]:
        """The position among the net's variables of each of these values."""
        return [self.net.variables.index(self.variables[x].node) for x in inputs]

    def positions_in(self, inputs: Sequence[Output]) -> list[int]:
        """The position among these values of each of the net's variables."""
        outside = {variable.node: x for x, variable in self.variables.items()}
        return [inputs.index(outside[variable]) for variable in self.net.variables]


def foreach(
    body: Callable[[Any, Any], Any], data: Any, init_states: Any, name: str = "foreach"
) -> Any:
    """Builds the loop of `nd.contrib.foreach`, over sequences whose length may be unknown."""
    sequences, first = _outputs_of(data), _outputs_of(init_states)
    label = str(naming.current().get(None, name))
    stand_ins = [Output(SymbolNode(None, label, {})) for _ in (*sequences, *first)]
    (outputs, states), traced = _trace(body, stand_ins, form_of([data, init_states]), name)
    _require_states("foreach", traced, stand_ins, first, states)
    rest = [x for x in traced.variables if x not in stand_ins]
    places = traced.places([*stand_ins, *rest])
    settings = {
        "num_out_data": len(_outputs_of(outputs)),
        "in_data_locs": places[: len(sequences)],
        "in_state_locs": places[len(sequences) : len(stand_ins)],
        "remain_locs": places[len(stand_ins) :],
    }
    made = _node("_foreach", label, [traced], [*sequences, *first, *rest], settings)
    return tuple(regroup(made, form_of([outputs, states])))


def while_loop(
    cond: Callable[..., Any],
    func: Callable[..., Any],
    loop_vars: Any,
    max_iterations: Any = None,
    name: str = "while_loop",
) -> Any:
    """Builds the loop of `nd.contrib.while_loop`. Its outputs have `max_iterations` rows, even if
    no step runs."""
    most, first = most_steps(max_iterations, loop_vars), _outputs_of(loop_vars)
    label, form = str(naming.current().get(None, name)), form_of(listed(loop_vars))
    stand_ins = [Output(SymbolNode(None, label, {})) for _ in first]
    answer, condition = _trace(cond, stand_ins, form, f"{name}_cond")
    if not isinstance(answer, Symbol):
        raise InvalidValue("the condition of while_loop must give a Symbol")
    (outputs, states), body = _trace(partial(one_step, func), stand_ins, form, f"{name}_func")
    _require_states("while_loop", body, stand_ins, first, states)
    inputs = list(dict.fromkeys([*stand_ins, *condition.variables, *body.variables]))
    settings = {
        "num_out_data": len(_outputs_of(outputs)),
        "max_iterations": most,
        "cond_input_locs": condition.positions_in(inputs),
        "func_input_locs": body.positions_in(inputs),
        "func_var_locs": body.places(stand_ins),
    }
    given = [*first, *inputs[len(first) :]]
    made = _node("_while_loop", label, [condition, body], given, settings)
    return tuple(regroup(made, form_of([outputs, loop_vars])))


def cond(
    pred: Symbol, then_func: Callable[[], Any], else_func: Callable[[], Any], name: str = "cond"
) -> Any:
    """Builds the choice of `nd.contrib.cond`. Only the branch that is chosen will run."""
    _, condition = _trace(lambda: pred, [], [], f"{name}_pred")
    outputs, first = _trace(then_func, [], [], f"{name}_then")
    others, second = _trace(else_func, [], [], f"{name}_else")
    if form_of(outputs) != form_of(others) or not first.net.heads:
        raise InvalidValue("the branches of cond must give the same number of outputs, above 0")
    inputs = list(dict.fromkeys([*condition.variables, *first.variables, *second.variables]))
    settings = {
        "cond_input_locs": condition.positions_in(inputs),
        "then_input_locs": first.positions_in(inputs),
        "else_input_locs": second.positions_in(inputs),
    }
    label = str(naming.current().get(None, "_cond" if name == "cond" else name))
    made = _node("_cond", label, [condition, first, second], inputs, settings)
    return regroup(made, form_of(outputs))


def _trace(
    function: Callable[..., Any], stand_ins: Sequence[Output], form: Form, name: str
) -> tuple[Any, _Traced]:
    """Calls a function on the stand-ins, nested in that form. Returns what it gave too."""
    owner = f"{name}{next(modes.trace.numbers if modes.trace else _loops)}"
    with AttrScope(**{_OWNER: owner}):
        given = function(*regroup((Symbol([x]) for x in stand_ins), form))
        # MXNet wants each result to have a node of its own.
        heads = [Symbol._call("_copy", Symbol([y]))._only_output() for y in _outputs_of(given)]
    return given, _cut(heads, owner)


def _require_states(
    loop: str, body: _Traced, stand_ins: Sequence[Output], first: Sequence[Output], states: Any
) -> None:
    error = FailedCheck if loop == "foreach" else InvalidValue
    if (carried := len(_outputs_of(states))) != len(first):
        raise error(f"the body of {loop} takes {len(first)} states, but gives {carried}")
    if unused := [place for place, x in enumerate(stand_ins) if x not in body.variables]:
        raise error(f"the body of {loop} must read all its data and states, but not {unused}")


def _node(
    op: str,
    label: str,
    subgraphs: Sequence[_Traced],
    inputs: Sequence[Output],
    settings: dict[str, Any],
) -> Symbol:
    """The node has as many outputs as the last of the subgraphs."""
    settings = {
        "subgraphs": f"[{', '.join(json_format.to_json(x.net) for x in subgraphs)}]",
        "num_args": len(inputs) + len(subgraphs),
        "num_outputs": len(subgraphs[-1].net.heads),
        **settings,
    }
    node = SymbolNode(OPERATORS[op], label, scoped({k: spell(v) for k, v in settings.items()}))
    node.connect(inputs)
    return Symbol(node.outputs)


def _outputs_of(nested: Any) -> list[Output]:
    if not all(isinstance(x, Symbol) for x in leaves(nested)):
        raise FailedCheck("loops and branches take and give Symbols, or lists of them")
    return [x._only_output() for x in leaves(nested)]


def _cut(heads: Sequence[Output], owner: str) -> _Traced:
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
    return _Traced(Net(copies[head] for head in heads), boundary)
