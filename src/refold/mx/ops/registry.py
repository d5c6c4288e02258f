"""How an MXNet operator is declared.

The declaration is its lowering. Positional parameters are its inputs and keyword parameters its
attributes, under MXNet's names and in MXNet's order. A keyword parameter `run` is given the
`LoweringContext`. The lowering only translates: the mathematics is in `refold.ops`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, TypeAlias, TypeVar, get_args

from refold.errors import Error
from refold.ir.graph import Graph, Value, parameter
from refold.ir.types import TensorType
from refold.mx.ops.attributes import Settings, read
from refold.mx.ops.relations import Relation, same_dtype, unrelated
from refold.ops.random import RandomSource

Lowering: TypeAlias = Callable[..., Value | Sequence[Value]]
_Declared = TypeVar("_Declared", bound=Lowering)

OPERATORS: dict[str, "Operator"] = {}  # by name and by alias

_IGNORED = ("__", "cudnn_", "cublas_", "workspace")  # the user's own notes, and tuning hints
_MOST_OUTPUTS = 1_000_000  # so that a damaged file cannot ask for endless outputs


class LoweringContext(RandomSource):
    """What the lowerings of one graph share."""

    def __init__(self, training: bool) -> None:
        self.training = training
        super().__init__()
        self.updates: dict[Value, Value] = {}  # the next value of each auxiliary state

    def update(self, state: Value, change: Callable[[Value], Value]) -> None:
        """Changes a state for the next step, on top of the changes of nodes that share it."""
        self.updates[state] = change(self.updates.get(state, state))


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    aliases: tuple[str, ...]
    lowering: Lowering
    shapes: Relation = unrelated
    dtypes: Relation = same_dtype
    outputs: Callable[[Settings], Sequence[str]] = lambda settings: ("output",)
    takes_optional: Callable[[Settings], bool] = lambda settings: False  # inputs with a default
    states: Callable[[Settings], Sequence[str]] = lambda settings: ()  # the inputs that it updates
    initial: Mapping[str, str] = field(default_factory=dict)  # `__init__` of some inputs
    # Trying it on long axes in place of unknown ones shows which sizes of its outputs are known.
    # Not so if it clips to a size, or if its lowering takes time for each element.
    probed: bool = False
    # Its inputs come in any number of shapes, as pictures do, so a call of it alone never compiles.
    ever_new_shapes: bool = False
    inferred_shape: bool = False  # inference completes its `shape` attribute
    # For the few whose inputs are not all or none of the optional ones, or are named but variadic.
    named_inputs: Callable[[Settings], Sequence[str]] | None = None

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.lowering).parameters

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(n for n, p in self._parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD)

    @cached_property
    def variadic(self) -> bool:
        return any(p.kind is p.VAR_POSITIONAL for p in self._parameters.values())

    @cached_property
    def attributes(self) -> dict[str, inspect.Parameter]:
        found = self._parameters.items()
        return {n: p for n, p in found if p.kind is p.KEYWORD_ONLY and n != "run"}

    @cached_property
    def open_ended(self) -> bool:
        """Whether the operator also takes any other attribute, as text."""
        return any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())

    @cached_property
    def takes_context(self) -> bool:
        """Whether it may draw, update states, or differ in training."""
        return "run" in self._parameters

    @cached_property
    def nullable(self) -> set[str]:
        """The attributes that may be None."""
        return {n for n, p in self.attributes.items() if type(None) in get_args(p.annotation)}

    def input_names(self, settings: Settings) -> tuple[str, ...]:
        """Returns the inputs that the operator takes with these settings."""
        if self.named_inputs and not self.variadic:
            return tuple(self.named_inputs(settings))
        if self.takes_optional(settings):
            return self.inputs
        return tuple(name for name in self.inputs if self._parameters[name].default is not None)

    def parse(self, attrs: Mapping[str, str]) -> Settings:
        """Reads the attributes. Equal attributes usually give the same object, so the result can
        key a cache."""
        if not self.attributes:  # MXNet then accepts any
            return _parse(self, ())
        ignored = (*_IGNORED, "num_args") if self.variadic else _IGNORED
        return _parse(self, tuple(i for i in attrs.items() if not i[0].startswith(ignored)))

    def lower(
        self, settings: Settings, inputs: Sequence[Value], run: LoweringContext
    ) -> Sequence[Value]:
        extra = {"run": run} if self.takes_context else {}
        given: Sequence[Value | None] = inputs
        if self.named_inputs and not self.variadic:
            by_name = dict(zip(self.input_names(settings), inputs, strict=True))
            given = [by_name.get(name) for name in self.inputs]
        outputs = self.lowering(*given, **vars(settings), **extra)
        return (outputs,) if isinstance(outputs, Value) else outputs


@lru_cache(maxsize=4096)
def _parse(op: Operator, attrs: tuple[tuple[str, str], ...]) -> Settings:
    values = {name: declared.default for name, declared in op.attributes.items()}
    for name, text in attrs:
        if name in op.attributes:
            values[name] = read(op.attributes[name].annotation, text, name)
        elif op.open_ended:
            values[name] = text
        else:
            raise Error(f"there is no attribute {name!r}; it has {', '.join(values)}")
    if missing := [name for name, value in values.items() if value is inspect.Parameter.empty]:
        raise Error(f"{' and '.join(missing)} must be given")
    return Settings(values)


@lru_cache(maxsize=1024)
def graph_of(op: Operator, settings: Settings, types: tuple[TensorType, ...]) -> Graph:
    """Returns the graph of one operator alone, outside training. If it is random, the key is its
    last parameter."""
    run, inputs = LoweringContext(training=False), [parameter("input", type) for type in types]
    results = op.lower(settings, inputs, run)
    return Graph((*inputs, *run.keys), tuple(results))


def numbered_outputs(count: int) -> list[str]:
    if count > _MOST_OUTPUTS:
        raise Error(f"num_outputs is {count}, and at most {_MOST_OUTPUTS} is allowed")
    return [f"output{number}" for number in range(count)]


def operator(name: str, *aliases: str, **facts: Any) -> Callable[[_Declared], _Declared]:
    """Declares the decorated lowering. `facts` are the other fields of `Operator`."""

    def declare(lowering: _Declared) -> _Declared:
        OPERATORS.update(
            dict.fromkeys((name, *aliases), Operator(name, aliases, lowering, **facts))
        )
        return lowering

    return declare
