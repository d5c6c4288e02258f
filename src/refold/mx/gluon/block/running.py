"""A traced block's graph, with each variable tied to an input or a parameter."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from refold.ir.types import TensorType
from refold.mx.compat.exceptions import FailedCheck
from refold.mx.compat.messages import listing
from refold.mx.gluon.parameter import Parameter, ParameterDict
from refold.mx.graph.inference import infer_from
from refold.mx.graph.labels import label_names
from refold.mx.graph.nodes import Net, Output, SymbolNode, names_of
from refold.mx.imperative.modes import modes
from refold.mx.imperative.planned import PlannedNet, inputs_of
from refold.mx.ndarray.ndarray import NDArray
from refold.plan import Plan
from refold.settings import chosen_options, current_options
from refold.support.recent import Recent


class Watched(NamedTuple):
    name: str
    operator: str  # the name of the operator that reads or makes the value
    value: Output


class OpHook(NamedTuple):
    callback: Callable[[bytes, bytes, NDArray], object]  # MXNet gives the names as bytes
    monitor_all: bool

    def watched(self, net: Net) -> Iterator[Watched]:
        """Yields each value of the net that the callback is given."""
        for node in net.nodes:
            if node.op is not None:
                read = zip(node.read_names, node.inputs, strict=True) if self.monitor_all else ()
                for name, value in (*read, *zip(node.output_names, node.outputs, strict=True)):
                    yield Watched(name, node.op.name, value)


class Runner:
    def __init__(
        self,
        net: Net,
        inputs: Sequence[str],
        parameters: ParameterDict | Mapping[str, Parameter],
        hook: OpHook | None,
        sibling: "Runner | None" = None,
    ) -> None:
        """A `sibling` is another graph of the same block, with which it shares plans and memory."""
        self.net, self._inputs, self._hook = net, inputs, hook
        self._watched = list(hook.watched(net)) if hook else []
        watching = Net([*net.heads, *[value for *_, value in self._watched]])
        self._planned: PlannedNet = PlannedNet(watching, sibling._planned if sibling else None)
        self._variables = inputs_of(self._planned.net)
        others = [name for name in names_of(self._variables) if name not in inputs]
        self.parameters = {name: parameters[name] for name in others if name in parameters}
        self._weights = [at for at, x in enumerate(self._variables) if x.name in self.parameters]
        self._labels = [name for name in others if name not in parameters]
        if strays := [name for name in self._labels if name not in label_names(net)]:
            raise FailedCheck(
                f"the graph reads {listing(strays)}, which is no input or parameter of the block; "
                "a block that hybrid_forward calls must be a child, and an operator must be given "
                "all its inputs"
            )
        self._blanks: Recent[dict[str, NDArray]] = Recent()

    @property
    def plan(self) -> Plan | None:
        return self._planned.plan

    def __call__(self, arrays: Sequence[NDArray], options: Mapping[str, Any]) -> list[NDArray]:
        """Runs the graph. `options` hold where the caller has chosen none."""
        context = arrays[0]._context
        given = {name: parameter.data(context) for name, parameter in self.parameters.items()}
        given.update(zip(self._inputs, arrays, strict=True))
        if self._labels:
            types = {x: given[x.name]._type for x in self._variables if x.name in given}
            key = tuple(types.values()), context
            given |= self._blanks.get(key, lambda: self._blank_labels(types, arrays[0]))
        if trace := modes.trace:
            inlined = trace.inline(self.net, {x: given[x.name]._tracked for x in self._variables})
            return [NDArray(*y) for y in inlined]
        chosen = replace(current_options(), **{**options, **chosen_options()})
        inputs = [given[x.name]._tracked for x in self._variables]
        results = self._planned(inputs, context, chosen, self._weights)
        outputs, count = [NDArray(*result) for result in results], len(self.net.heads)
        for (name, operator, _), values in zip(self._watched, outputs[count:], strict=True):
            assert self._hook is not None
            self._hook.callback(name.encode(), operator.encode(), values.detach())
        return outputs[:count]

    def _blank_labels(
        self, types: Mapping[SymbolNode, TensorType], like: NDArray
    ) -> dict[str, NDArray]:
        """Returns stand-ins for the labels. A checkpoint of a Module ends in a loss head, whose
        predictions need no label."""
        inference = infer_from(self.net, types)
        return {
            node.name: NDArray._zeros(inference.type_of(Output(node)), like.context)
            for node in self._variables
            if node not in types
        }
