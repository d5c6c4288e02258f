"""A hybridized block that is called with `mx.np` arrays.

Its `forward` may read shapes, so it is traced again for each kind of call. Traces that give the
same graph share its plans.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from refold.errors import BudgetError
from refold.mx.compat.nested import Form, form_of, leaves, regroup
from refold.mx.gluon.block.base import Block
from refold.mx.gluon.block.running import OpHook, Runner
from refold.mx.gluon.parameter import Parameter
from refold.mx.gluon.parameter.base import stand_ins
from refold.mx.graph.json_format import to_json
from refold.mx.imperative.modes import modes
from refold.mx.imperative.tracing import Placeholder, Trace, Untraceable, tracing
from refold.mx.ndarray.conversion import as_numpy
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.symbol.creation import var
from refold.mx.symbol.symbol import Symbol
from refold.support.recent import Recent

MOST_TRACES = 256

Backend = tuple[str, dict[str, Any]]  # its name and its options


class _Attribute(NamedTuple):
    """An attribute of a block that holds arrays. A trace may hold values computed from them."""

    block: Block
    name: str
    arrays: list[NDArray]
    versions: list[int]

    @property
    def has_changed(self) -> bool:
        now = _arrays_in(vars(self.block).get(self.name))
        is_same = list(map(id, now)) == list(map(id, self.arrays))
        return not is_same or [x._storage.version for x in now] != self.versions


class Traced(NamedTuple):
    """One kind of call. Without a runner, the block could not be traced for it."""

    runner: Runner | None
    out_format: Form = []  # noqa: RUF012 (never changed)
    captured: Mapping[str, NDArray] = {}  # the runner's inputs, after those of the call
    attributes: Sequence[_Attribute] = ()

    def exported(self) -> tuple[Symbol, dict[str, NDArray]]:
        """Returns the graph, and the arrays of its variables. Those that were captured get no
        gradient, so that they stay constant if the graph is trained."""
        assert self.runner is not None
        net = self.runner.net
        constants = [node for node in net.arguments if node.name in self.captured]
        stopped = {
            x: Symbol._call("BlockGrad", Symbol(x.outputs))._only_output() for x in constants
        }
        arrays = {name: x._reduce() for name, x in self.runner.parameters.items()}
        return Symbol(net.copy(stopped).heads), arrays | dict(self.captured)


class Traces:
    """The traces of one block."""

    def __init__(self, hook: OpHook | None, backend: Backend | None) -> None:
        partitioned(var("data"), backend)  # raises for a bad one, of which a trace would only warn
        self._hook, self._backend, self.last = hook, backend, Traced(None)
        self._traces: Recent[list[Traced]] = Recent(MOST_TRACES)
        self._runners: Recent[Runner] = Recent(MOST_TRACES)
        self.obstacle: str | None = None  # why a call could not be traced

    def __call__(self, block: Block, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
        arrays = _arrays_in(inputs)
        kinds = tuple([(x._type, x._context) for x in arrays])
        key = str(form_of(inputs)), kinds, modes.training, modes.recording
        slot = self._traces.get(key, list)
        if not slot or any(x.has_changed for x in slot[0].attributes):
            try:
                slot[:] = [self._trace(block, inputs)]
            except BudgetError:
                raise
            except Exception as error:
                # If the fault is the caller's, it is raised again here, in its usual form.
                cause = str(error)
            else:
                return self._run(slot[0], arrays, options)
            outputs = block.forward(*inputs)
            slot[:] = [Traced(None)]
            self._warn(block, cause)
            return outputs
        return self._run(slot[0], arrays, options) if slot[0].runner else block.forward(*inputs)

    def _run(self, traced: Traced, arrays: list[NDArray], options: Mapping[str, Any]) -> Any:
        assert traced.runner is not None
        self.last = traced
        outputs = traced.runner([*arrays, *traced.captured.values()], options)
        return _nested(as_numpy(outputs), traced.out_format)

    def _warn(self, block: Block, cause: str) -> None:
        if self.obstacle is None:
            warnings.warn(
                f"{type(block).__name__} cannot be planned as one step, so each of its children "
                f"is planned alone: {cause}",
                stacklevel=6,
            )
        self.obstacle = cause

    def _trace(self, block: Block, inputs: Sequence[Any]) -> Traced:
        arrays = _arrays_in(inputs)
        if not all(x is None or isinstance(x, NDArray) for x in leaves(inputs)):
            raise Untraceable("one of its inputs is not an array")
        if len({x._context for x in arrays}) > 1:
            raise Untraceable("its inputs lie on several devices")
        trace, names = Trace(arrays[0]._context), input_names(len(arrays))
        given = [
            type(x)(*trace.variable(name, x._type)) for name, x in zip(names, arrays, strict=True)
        ]
        paths = {x: path for path, x in block.collect_params().items()}
        parameters: dict[str, Parameter] = {}

        def stand_in(parameter: Parameter, like: NDArray) -> NDArray:
            name = paths.get(parameter, f"parameter{len(parameters)}")
            name = f"{name}_" if name in names else name
            parameters[name] = parameter
            return NDArray(*trace.variable(name, like._type))

        with stand_ins(stand_in), tracing(trace):
            outputs = _without_side_effects(
                block, lambda: block.forward(*_nested(given, form_of(inputs)))
            )
        results = _arrays_in(outputs)
        if not results or not all(x is None or isinstance(x, NDArray) for x in leaves(outputs)):
            raise Untraceable("one of its outputs is not an array")
        net = trace.net_of([y._tracked for y in results])
        captured = {node.name: NDArray(*x) for node, x in trace.captured.items()}

        def new_runner() -> Runner:
            graph = partitioned(Symbol(net.heads), self._backend)._net
            return Runner(graph, [*names, *captured], parameters, self._hook, self.last.runner)

        key = to_json(net), len(names), len(captured), *parameters.values()
        runner = self._runners.get(key, new_runner)
        return Traced(runner, form_of(outputs), captured, list(_attributes(block)))


def partitioned(outputs: Symbol, backend: Backend | None) -> Symbol:
    return outputs.optimize_for(backend[0], **backend[1]) if backend else outputs


def input_names(count: int) -> list[str]:
    return [f"data{number}" if count > 1 else "data" for number in range(count)]


def _arrays_in(nested: Any) -> list[NDArray]:
    parts = list(nested.values()) if isinstance(nested, dict) else nested
    return [x for x in leaves(parts) if isinstance(x, NDArray)]


def _nested(arrays: Sequence[NDArray], form: Form) -> Any:
    """Nests the arrays in a form, whose Nones take none of them."""
    remaining = iter(arrays)
    return regroup([None if x < 0 else next(remaining) for x in leaves(form)], form)


def _attributes(root: Block) -> Iterator[_Attribute]:
    for block in dict.fromkeys(root._descendants()):
        for name, held in vars(block).items():
            if arrays := _arrays_in(held):
                yield _Attribute(block, name, arrays, [x._storage.version for x in arrays])


def _without_side_effects(root: Block, forward: Callable[[], Any]) -> Any:
    """Calls `forward`, and takes back any placeholder that it leaves in an attribute of a block.
    A planned step would never set that attribute, so such a block cannot be traced."""
    before = {
        block: {name: x.copy() if type(x) in (list, dict) else x for name, x in vars(block).items()}
        for block in root._descendants()
    }
    kept = []
    try:
        outputs = forward()
    finally:
        for block, name, arrays, _ in list(_attributes(root)):
            if any(isinstance(x._array, Placeholder) for x in arrays):
                kept.append(f"{type(block).__name__}.{name}")
                del vars(block)[name]
                if name in before.get(block, ()):
                    vars(block)[name] = before[block][name]
    if kept:
        raise Untraceable(f"it keeps an array that it has computed, in {kept[0]}")
    return outputs
