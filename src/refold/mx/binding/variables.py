"""Matching what the caller gives, by position or by name, to the variables of a net."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from refold.errors import Error
from refold.ir.dtypes import DType
from refold.mx.compat.dtypes import as_dtype, as_shape
from refold.mx.compat.exceptions import InvalidType, InvalidValue, UnknownName
from refold.mx.compat.messages import listing, require_known
from refold.mx.context import Context
from refold.mx.graph.inference import Inference, infer_from
from refold.mx.graph.nodes import Net, Output, SymbolNode, names_of
from refold.mx.imperative.sparse_rows import sparse_lookups
from refold.mx.ndarray.ndarray import NDArray, require_like
from refold.mx.ops.relations import Sizes, open_sizes
from refold.runtime.tensors import address

Arrays: TypeAlias = Sequence[NDArray | None] | Mapping[str, NDArray | None]
Requests: TypeAlias = str | Sequence[str] | Mapping[str, str]


@dataclass(frozen=True)
class Bound:
    """The arrays that an executor is bound to. All lists but the last follow `Net.arguments`."""

    arguments: list[NDArray]
    make_gradients: Callable[[], list[NDArray | None]]
    requests: list[str]  # "write", "add" or "null"
    states: list[NDArray]

    @cached_property
    def gradients(self) -> list[NDArray | None]:
        """The gradient arrays are made on first use, since a step with its optimizer compiled in
        needs none."""
        return self.make_gradients()

    @property
    def wanted(self) -> list[NDArray]:
        """The gradients that a backward pass writes."""
        pairs = zip(self.gradients, self.requests, strict=True)
        return [array for array, request in pairs if array is not None and request != "null"]


def by_variable(net: Net, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[SymbolNode, Any]:
    """Maps positional and keyword values to variables, skipping None. Positions follow the net's
    arguments, and a keyword may also name an auxiliary state."""
    if args and kwargs:
        raise UnknownName("give the arguments by position or by name, not both")
    if len(args) > len(net.arguments):
        raise Error(f"got {len(args)} arguments for {listing(names_of(net.arguments))}")
    require_known(kwargs, names_of(net.variables), "argument")
    given = {node: kwargs.get(node.name) for node in net.variables}
    given.update(zip(net.arguments, args, strict=False))
    return {node: value for node, value in given.items() if value is not None}


def given_shapes(
    net: Net, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[SymbolNode, Sizes | None]:
    shapes = {}
    for node, given in by_variable(net, args, kwargs).items():
        shape = as_shape(given, f"the shape of {node.name!r}")
        if min(shape, default=0) < -1:
            raise Error(f"the shape of {node.name!r} has a negative size: {shape}")
        shapes[node] = open_sizes(shape)
    return shapes


def given_dtypes(
    net: Net, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[SymbolNode, DType]:
    return {node: as_dtype(given) for node, given in by_variable(net, args, kwargs).items()}


def _in_order(given: Any, nodes: Sequence[SymbolNode], what: str) -> list[Any]:
    """Returns one item for each node, or None, from a list or a dict."""
    if given is None or isinstance(given, Mapping):
        return [(given or {}).get(node.name) for node in nodes]
    if not isinstance(given, list | tuple):
        raise InvalidType(f"{what} must be a list or a dict, not {type(given).__name__}")
    if len(given) != len(nodes):
        raise InvalidValue(
            f"{what} has {len(given)} items for {len(nodes)}: {listing(names_of(nodes))}"
        )
    return list(given)


def requests_for(net: Net, grad_req: Requests, spare: Collection[str] = ()) -> list[str]:
    """Returns the request for each argument. A dict may also hold the `spare` names."""
    if isinstance(grad_req, Mapping):
        require_known(grad_req, [*names_of(net.variables), *spare], "argument")
    given = [grad_req] * len(net.arguments) if isinstance(grad_req, str) else grad_req
    requests = ["null" if r is None else r for r in _in_order(given, net.arguments, "grad_req")]
    for node, request in zip(net.arguments, requests, strict=True):
        if request not in ("write", "add", "null"):
            raise InvalidValue(
                f"grad_req of {node.name!r} must be write, add or null, not {request!r}"
            )
    return requests


def allocated(inference: Inference, requests: list[str], context: Context) -> Bound:
    def zeros(node: SymbolNode) -> NDArray:
        return NDArray._zeros(inference.type_of(Output(node)), context)

    def gradients() -> list[NDArray | None]:
        pairs = zip(net.arguments, requests, strict=True)
        found = [None if request == "null" else zeros(node) for node, request in pairs]
        return with_sparse_marked(net, found)

    net = inference.net
    return Bound(list(map(zeros, net.arguments)), gradients, requests, list(map(zeros, net.states)))


def with_sparse_marked(net: Net, gradients: list[NDArray | None]) -> list[NDArray | None]:
    """Returns the new gradients of the arguments, with those of sparse embeddings row-sparse."""
    tables = sparse_lookups(net)
    for node, gradient in zip(net.arguments, gradients, strict=True):
        if gradient is not None and node in tables:
            gradient._make_row_sparse()
    return gradients


def collected(
    net: Net, args: Arrays, args_grad: Arrays | None, grad_req: Requests, aux_states: Arrays | None
) -> Bound:
    """Collects the caller's arrays in the net's order. `args` and `aux_states` may hold more than
    the net needs, as when it was cut from a larger one. Any other unknown name is a mistake that
    would silently cost a gradient."""
    spare = list(args) if isinstance(args, Mapping) else []
    arguments = _complete(args, net.arguments, "args")
    if isinstance(args_grad, Mapping):
        require_known(args_grad, [*names_of(net.variables), *spare], "argument")
    gradients = _in_order(args_grad, net.arguments, "args_grad")
    pairs = zip(gradients, requests_for(net, grad_req, spare), strict=True)
    requests = ["null" if gradient is None else request for gradient, request in pairs]
    states = _complete(aux_states, net.states, "aux_states")
    return Bound(arguments, lambda: gradients, requests, states)


def _complete(given: Arrays | None, nodes: Sequence[SymbolNode], what: str) -> list[NDArray]:
    arrays = _in_order(given, nodes, what)
    if missing := [node.name for node, array in zip(nodes, arrays, strict=True) if array is None]:
        unused = sorted(given.keys() - names_of(nodes)) if isinstance(given, Mapping) else []
        hint = f"; it has {listing(unused)}, which the graph does not use" if unused else ""
        raise InvalidValue(f"{what} has no array for {listing(missing)}{hint}")
    return arrays


class _Use(NamedTuple):
    what: str  # for an error's message
    array: NDArray
    written: bool  # by a step


def checked(net: Net, bound: Bound, context: Context) -> Inference:
    """Checks that an executor can share the caller's arrays, and returns the types that they
    imply."""
    arguments = list(zip(net.arguments, bound.arguments, strict=True))
    states = list(zip(net.states, bound.states, strict=True))
    gradients = [
        (node, argument, gradient)
        for (node, argument), gradient, request in zip(
            arguments, bound.gradients, bound.requests, strict=True
        )
        if gradient is not None and request != "null"
    ]
    _check_memory(
        [_Use(f"argument {node.name!r}", array, written=False) for node, array in arguments]
        + [_Use(f"auxiliary state {node.name!r}", array, written=True) for node, array in states]
        + [
            _Use(f"the gradient of {node.name!r}", array, written=True)
            for node, _, array in gradients
        ],
        context,
    )
    for node, argument, gradient in gradients:
        require_like(argument, gradient.shape, f"the gradient of {node.name!r}")
        if gradient.dtype != argument.dtype:
            expected, found = argument._array.dtype, gradient._array.dtype
            raise Error(f"the gradient of {node.name!r} must have dtype {expected}, not {found}")
    return infer_from(net, {node: array._type for node, array in arguments + states})


def _check_memory(arrays: Sequence[_Use], context: Context) -> None:
    """Raises unless a step can work on each array in place."""
    spans = []
    for what, array, written in arrays:
        if not isinstance(array, NDArray):
            raise InvalidType(f"{what} must be an NDArray, not {type(array).__name__}")
        if array.context._gpu != context._gpu:
            raise Error(f"{what} is on {array.context}, not {context}; move it with as_in_context")
        if not array._array.flags.c_contiguous:
            raise Error(f"{what} is a view with gaps or out of order; bind a copy() of it")
        if array.size:
            start = address(array._array)
            spans.append((start, start + array._array.nbytes, what, written))
    furthest = furthest_written = (0, "")
    for start, stop, what, written in sorted(spans):
        end, other = furthest if written else furthest_written
        if start < end:
            raise Error(f"{what} overlaps {other}, and a step writes to one of them")
        furthest = max(furthest, (stop, what))
        furthest_written = max(furthest_written, (stop, what)) if written else furthest_written
