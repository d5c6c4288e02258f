"""The `Custom` operator, which stands for whatever `mx.operator.register` was given."""

from collections.abc import Callable, Sequence
from typing import Protocol

from refold.errors import Error
from refold.ir.graph import Value
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import LoweringContext, graph_of, operator
from refold.mx.ops.relations import Slots


class Definition(Protocol):
    """One type of custom operator, with its options."""

    @property
    def inputs(self) -> Sequence[str]: ...

    @property
    def states(self) -> Sequence[str]: ...

    @property
    def outputs(self) -> Sequence[str]: ...

    def relate_shapes(self, inputs: Slots, outputs: Slots) -> None: ...

    def relate_dtypes(self, inputs: Slots, outputs: Slots) -> None: ...

    def lower(self, inputs: Sequence[Value], run: LoweringContext) -> Sequence[Value]: ...


_TYPES: dict[str, Callable[[dict[str, str]], Definition]] = {}


def define(op_type: str, definition: Callable[[dict[str, str]], Definition]) -> None:
    _TYPES[op_type] = definition
    graph_of.cache_clear()  # which may hold an earlier definition


def is_defined(op_type: str) -> bool:
    return op_type in _TYPES


def _definition(op_type: str, /, **options: str) -> Definition:
    if not is_defined(op_type):
        raise Error(f"no operator of type {op_type!r} is registered; use mx.operator.register")
    return _TYPES[op_type](options)


def _defined(settings: Settings) -> Definition:
    options = dict(vars(settings))
    return _definition(options.pop("op_type"), **options)


def _outputs(settings: Settings) -> Sequence[str]:
    """Names the outputs, even of an operator that is not registered yet, so that its graph can load
    and be cut."""
    return _defined(settings).outputs if is_defined(settings.op_type) else ["output"]


def _inputs(settings: Settings) -> Sequence[str]:
    definition = _defined(settings)
    return [*definition.inputs, *definition.states]


@operator(
    "Custom",
    shapes=lambda settings, inputs, outputs: _defined(settings).relate_shapes(inputs, outputs),
    dtypes=lambda settings, inputs, outputs: _defined(settings).relate_dtypes(inputs, outputs),
    outputs=_outputs,
    named_inputs=_inputs,
    states=lambda settings: _defined(settings).states if is_defined(settings.op_type) else (),
)
def custom(*data: Value, op_type: str, run: LoweringContext, **options: str) -> Sequence[Value]:
    return _definition(op_type, **options).lower(data, run)
