"""The graph behind a Symbol, in MXNet's terms. Nothing here recurses."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from refold.errors import Error
from refold.ir.dtypes import Array
from refold.mx.ops import custom
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import Operator

_T = TypeVar("_T")

# Users write these bare. They are stored as __key__, apart from the operator's own attributes.
UNDERSCORED_KEYS = (
    "ctx_group",
    "lr_mult",
    "wd_mult",
    "force_mirroring",
    "mirror_stage",
    "profiler_scope",
)

_NO_SETTINGS = Settings({})


def stored_key(key: str) -> str:
    return f"__{key}__" if key in UNDERSCORED_KEYS else key


class SymbolNode:
    """One use of an operator or, with no operator, a variable. Names need not be unique.

    A variable with a `value` is a constant: a weight that the symbol has absorbed.
    """

    __slots__ = ("attrs", "inputs", "name", "op", "settings", "value")

    def __init__(
        self, op: Operator | None, name: str, attrs: Mapping[str, str], value: Array | None = None
    ) -> None:
        self.op = op
        self.value = value
        self.name = name
        self.inputs: tuple[Output, ...] = ()
        self.attrs: dict[str, str] = {}
        self.annotate(attrs)

    def annotate(self, attrs: Mapping[str, str]) -> None:
        merged = self.attrs | {stored_key(key): text for key, text in attrs.items()}
        try:
            self.settings = self.op.parse(merged) if self.op else _NO_SETTINGS
        except Error as error:
            raise self.failure(error) from None
        self.attrs = merged

    def connect(self, inputs: Sequence[Output | None]) -> None:
        """Gives an operator its inputs. Each one left out becomes a new variable."""
        assert self.op is not None
        names = self.input_names
        if self.op.variadic and not self.op.open_ended:  # which would take it for an option
            self.attrs["num_args"] = str(len(names or inputs))
        if self.op.variadic and not names:
            if (not inputs or None in inputs) and not self.is_unregistered:
                raise self.failure("needs one or more inputs")
            self.inputs = tuple(filter(None, inputs))
            return
        if any(inputs[len(names) :]):
            raise self.failure(f"got too many inputs; it takes {', '.join(names) or 'none'}")
        given = dict(zip(names, inputs, strict=False))
        self.inputs = tuple(
            given.get(name) or Output(SymbolNode(None, f"{self.name}_{name}", self.attrs))
            for name in names
        )
        for name, (source, _) in zip(names, self.inputs, strict=True):
            if name in self.op.initial and source.op is None:
                source.attrs.setdefault("__init__", self.op.initial[name])

    @property
    def is_unregistered(self) -> bool:
        """Whether the node is a Custom operator whose type has not been registered yet."""
        is_custom = self.op is not None and self.op.name == "Custom"
        return is_custom and not custom.is_defined(self.settings.op_type)

    @property
    def input_names(self) -> Sequence[str]:
        """The names of the operator's inputs. There are none if it takes any number."""
        if self.op is None or self.is_unregistered:
            return ()
        if self.op.variadic and self.op.named_inputs:
            return self.op.named_inputs(self.settings)
        return self.op.input_names(self.settings)

    @property
    def read_names(self) -> list[str]:
        """The names that a monitor gives to the node's inputs."""
        roles = self.input_names or [f"arg{place}" for place in range(len(self.inputs))]
        return [f"{self.name}_{role}" for role in roles]

    @property
    def output_names(self) -> list[str]:
        if self.op is None:
            return [self.name]
        return [f"{self.name}_{suffix}" for suffix in self.op.outputs(self.settings)]

    @property
    def outputs(self) -> list[Output]:
        count = len(self.op.outputs(self.settings)) if self.op else 1
        return [Output(self, port) for port in range(count)]

    @property
    def states(self) -> list[Output]:
        """The inputs that the node updates."""
        if self.op is None or not (states := self.op.states(self.settings)):
            return []
        return [x for name, x in zip(self.input_names, self.inputs, strict=False) if name in states]

    def failure(self, cause: object) -> Error:
        return Error(f"{self.op.name if self.op else 'variable'} {self.name!r}: {cause}")


class Output(NamedTuple):
    node: SymbolNode
    port: int = 0


def post_order(roots: Iterable[_T], children: Callable[[_T], Iterable[_T]]) -> list[_T]:
    """Lists nodes depth first, children before their parent, which is the order in which MXNet
    lists arguments."""
    order: list[_T] = []
    seen: set[_T] = set()
    path: list[_T] = []
    pending = [iter(roots)]
    while pending:
        for child in pending[-1]:
            if child not in seen:
                seen.add(child)
                path.append(child)
                pending.append(iter(children(child)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


class Net:
    """Some outputs, and all that they depend on."""

    def __init__(self, heads: Iterable[Output]) -> None:
        self.heads = tuple(heads)

    @cached_property
    def nodes(self) -> list[SymbolNode]:
        roots = [head.node for head in self.heads]
        return post_order(roots, lambda node: [source.node for source in node.inputs])

    @cached_property
    def variables(self) -> list[SymbolNode]:
        return [node for node in self.nodes if node.op is None and node.value is None]

    @cached_property
    def constants(self) -> list[SymbolNode]:
        return [node for node in self.nodes if node.value is not None]

    @cached_property
    def states(self) -> list[SymbolNode]:
        updated = {source.node for node in self.nodes for source in node.states}
        return [node for node in self.variables if node in updated]

    @cached_property
    def arguments(self) -> list[SymbolNode]:
        states = set(self.states)
        return [node for node in self.variables if node not in states]

    @property
    def output_names(self) -> list[str]:
        names = {node: node.output_names for node in {head.node for head in self.heads}}
        return [names[node][port] for node, port in self.heads]

    def copy(self, replaced: Mapping[SymbolNode, Output], attrs: Mapping[str, str] = {}) -> Net:
        """Returns a net of new nodes, in which other outputs stand for some variables. Each new
        node also gets `attrs`."""
        new = {Output(node): output for node, output in replaced.items()}
        for node in self.nodes:
            if node not in replaced:
                twin = SymbolNode(node.op, node.name, {**node.attrs, **attrs}, node.value)
                twin.inputs = tuple(new[source] for source in node.inputs)
                new.update(zip(node.outputs, twin.outputs, strict=True))
        return Net(new[head] for head in self.heads)


def names_of(nodes: Iterable[SymbolNode]) -> list[str]:
    return [node.name for node in nodes]
