"""Lowers a net whose types are known to the step that the compiler takes."""

from collections.abc import Sequence
from dataclasses import replace

from refold.ir import graph
from refold.ir.composites import StopGradient
from refold.ir.constants import Constant
from refold.ir.graph import Graph, Origin, Value, origin_scope, parameter
from refold.ir.step import Step
from refold.ir.views import Reshape
from refold.mx.context import Context
from refold.mx.graph.inference import Inference
from refold.mx.graph.nodes import Output, SymbolNode
from refold.mx.graph.partitions import region_of
from refold.mx.ops.attributes import Settings, read
from refold.mx.ops.registry import LoweringContext
from refold.onnx.engine.subgraphs import Subgraph, with_engines, without_engines
from refold.train.steps import with_gradients, with_update


def lower(inference: Inference, training: bool, context: Context | None = None) -> Step:
    """Lowers the forward pass. Its parameters are the arguments, the auxiliary states and, if a
    node is random, the key. Outside training, engines for `context` run the net's regions."""
    step, values = _lowered(inference, training)
    if training or not any(map(region_of, inference.net.nodes)):
        return step
    gpu = context._gpu if context else None
    owners: dict[graph.Node, Subgraph | None] = {}
    for node, outputs in values.items():
        region, pending = inference.switches.region(node, gpu), list(outputs)
        while pending:  # what no earlier node has claimed was made for this one
            if (made := pending.pop().node) not in owners:
                owners[made] = region
                pending += made.inputs
    return replace(step, graph=with_engines(step.graph, owners))


def lower_natively(inference: Inference, training: bool) -> Step:
    return _lowered(inference, training)[0]


def _lowered(
    inference: Inference, training: bool
) -> tuple[Step, dict[SymbolNode, Sequence[Value]]]:
    net, run = inference.net, LoweringContext(training)
    values: dict[SymbolNode, Sequence[Value]] = {
        node: [parameter(node.name, inference.type_of(Output(node)))]
        for node in (*net.arguments, *net.states)
    }
    parameters = [value for (value,) in values.values()]
    outputs = lower_nodes(inference, values, run)
    positions = range(len(net.arguments), len(parameters))
    states = tuple(position for position in positions if parameters[position] in run.updates)
    updates = [run.updates[parameters[position]] for position in states]
    # A symbol does not tell weights from data, and marking data as constant costs nothing.
    full_graph = Graph((*parameters, *run.keys), (*outputs, *updates))
    weights = range(len(parameters))
    return Step.forward(full_graph, weights=weights, states=states, has_key=bool(run.keys)), values


def lower_nodes(
    inference: Inference, values: dict[SymbolNode, Sequence[Value]], run: LoweringContext
) -> list[Value]:
    """Lowers every node, and returns the net's outputs. `values` has the values of the variables,
    and gains those of the operators."""
    net = inference.net
    constants = {node: _constant(node, inference) for node in net.constants}

    def value_of(source: SymbolNode, port: int) -> Value:
        """Returns an output's value. Each reader of a constant gets its own node for it, so that
        the constant lies in the reader's region."""
        return constants[source]() if source in constants else values[source][port]

    for node in net.nodes:
        if node.op is None:
            continue
        settings = node.settings
        if node.op.inferred_shape:
            settings = Settings(vars(settings) | {"shape": inference.slot(Output(node)).shape})
        with origin_scope(Origin(node.name, remat_hint=_mirror(node))):
            values[node] = node.op.lower(settings, [value_of(*x) for x in node.inputs], run)
    return [value_of(*head) for head in net.heads]


def _constant(node: SymbolNode, inference: Inference) -> Constant:
    assert node.value is not None
    type = inference.type_of(Output(node))
    return Constant(node.value.astype(type.dtype, copy=False).tobytes(), type)


def _mirror(node: SymbolNode) -> bool | None:
    if (text := node.attrs.get("__force_mirroring__")) is None:
        return None
    return bool(read(bool, text, f"force_mirroring of {node.name!r}"))


def learning(
    forward: Step,
    requests: Sequence[str],
    heads: Sequence[int] = (),
    joint: bool = False,
    optimizer: Graph | None = None,
) -> Step:
    """Adds the backward pass, and any optimizer, to a forward step. `requests` holds "write", "add"
    or "null" for each argument."""
    wanted = [position for position, request in enumerate(requests) if request != "null"]
    added = {position for position in wanted if requests[position] == "add"}
    forward = replace(forward, graph=without_engines(forward.graph))  # they have no gradients
    if optimizer:
        return with_update(with_gradients(forward, wanted, joint=True), wanted, optimizer)
    return with_gradients(forward, wanted, seeded=heads, accumulated=added, joint=joint)


def usual_step(
    inference: Inference,
    requests: Sequence[str],
    joint: bool = False,
    context: Context | None = None,
) -> Step:
    """Returns a training step if a gradient is wanted, and otherwise an inference step."""
    if all(request == "null" for request in requests):
        return lower(inference, training=False, context=context)
    return learning(lower(inference, training=True), requests, joint=joint)


def reads_head_gradient(output: Value) -> bool:
    """Returns whether the gradient that the caller gives for this output can change anything."""
    while isinstance(output.op, Reshape):
        output = output.node.inputs[0]
    stops = output.op.is_loss or isinstance(output.op, StopGradient)
    return output.dtype.kind != "b" and not stops
