"""Symbols: the outputs of a graph that is not yet bound to arrays."""

from __future__ import annotations

import operator
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from refold.compiler import plan_step
from refold.errors import Error
from refold.mx import binding
from refold.mx import name as naming
from refold.mx.attribute import as_text, scoped
from refold.mx.calls.operands import Operand
from refold.mx.compat.exceptions import (
    FailedCheck,
    InvalidIndex,
    InvalidType,
    InvalidValue,
    NotImplementedForSymbol,
    Withdrawn,
)
from refold.mx.compat.messages import listing, require_known
from refold.mx.context import Context, current_context, usable
from refold.mx.executor import Executor
from refold.mx.formats.files import FileName
from refold.mx.graph import json_format
from refold.mx.graph.backends import partitioned
from refold.mx.graph.inference import Inference, infer_all
from refold.mx.graph.lowering import usual_step
from refold.mx.graph.missing import require_operators
from refold.mx.graph.nodes import UNDERSCORED_KEYS, Net, Output, SymbolNode, names_of, stored_key
from refold.mx.graph.partitions import visible_inputs, visible_outputs
from refold.mx.graph.text import describe
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.ops.attributes import spell
from refold.mx.ops.registry import OPERATORS
from refold.mx.ops.relations import Slot, written_sizes
from refold.plan import Plan
from refold.runtime.devices import kernels_for
from refold.settings import current_options

Inferred = tuple[Any, Any, Any]  # lists for the arguments, the outputs and the auxiliary states


def _never_a_view(name: str) -> Callable[..., Any]:
    """Returns an operator's method that ignores `inplace`. A `hybrid_forward` may pass that
    keyword, which means something only to an array."""
    return lambda self, *args, inplace=False, **kwargs: self._call(name, self, *args, **kwargs)


class Symbol(Operand):
    """One or more outputs of a graph. Make one with `mx.sym.var` and the operators."""

    __slots__ = ("__weakref__", "_net")
    _broadcasts = False

    def __init__(self, heads: Iterable[Output]) -> None:
        self._net = Net(heads)

    @classmethod
    def _call(cls, name: str, /, *args: Any, **kwargs: Any) -> Any:
        op, chosen = OPERATORS[name], kwargs.pop("name", None)
        notes = scoped({key: spell(x) for key, x in (kwargs.pop("attr", None) or {}).items()})
        inputs, attrs = cls._sort_arguments(op, args, kwargs)
        node = SymbolNode(op, str(naming.current().get(chosen, _stem(name))), notes | attrs)
        try:
            sources = [None if symbol is None else symbol._only_output() for symbol in inputs]
        except Error as error:
            raise node.failure(error) from None
        node.connect(sources)
        return Symbol(node.outputs)

    def _only_output(self) -> Output:
        if len(self) != 1:
            raise Error(f"an input must be one output, but {self!r} has {len(self)}; index it")
        return self._net.heads[0]

    def __call__(self, *args: Symbol, name: str | None = None, **kwargs: Symbol) -> Symbol:
        """Returns a copy in which symbols replace arguments, by position or by name."""
        given = binding.by_variable(self._net, args, kwargs)
        if not all(isinstance(symbol, Symbol) for symbol in given.values()):
            raise InvalidType("only Symbols can replace the arguments of a Symbol")
        net = self._net.copy({node: symbol._only_output() for node, symbol in given.items()})
        if name and self._node is not None and self._node.op is not None:
            net.heads[0].node.name = name
        return Symbol(net.heads)

    def astype(self, dtype: Any, **kwargs: Any) -> Any:
        return self._call("cast", self, dtype=dtype, **kwargs)

    expand_dims, flatten = _never_a_view("expand_dims"), _never_a_view("flatten")
    squeeze = _never_a_view("squeeze")

    def as_nd_ndarray(self) -> Symbol:
        return self

    # Outputs

    @property
    def _node(self) -> SymbolNode | None:
        """The node that makes all the symbol's outputs, if one does."""
        first = self._net.heads[0].node
        return first if all(head.node is first for head in self._net.heads) else None

    @property
    def name(self) -> str | None:
        """The name of the symbol's node, or None for a group."""
        return self._node.name if self._node else None

    def __repr__(self) -> str:
        members = ", ".join(head.node.name for head in self._net.heads)
        return f"<Symbol {self.name}>" if self._node else f"<Symbol group [{members}]>"

    def __len__(self) -> int:
        return len(self._net.heads)

    def __iter__(self) -> Iterator[Symbol]:
        return (Symbol([head]) for head in self._net.heads)

    def __bool__(self) -> bool:
        raise NotImplementedForSymbol(
            "a Symbol has no truth value; to test for one, write `is not None`"
        )

    def __getitem__(self, index: int | str | slice) -> Symbol:
        """Returns an output by number or by name, or a group of them by slice."""
        heads = self._net.heads
        if isinstance(index, str):
            names = self.list_outputs()
            require_known([index], names, "output")
            if names.count(index) > 1:
                raise InvalidValue(
                    f"{names.count(index)} outputs are named {index!r}; index by number"
                )
            index = names.index(index)
        try:
            chosen = heads[index] if isinstance(index, slice) else [heads[operator.index(index)]]
        except (IndexError, TypeError):
            chosen = []
        if not chosen:
            raise InvalidIndex(f"a Symbol with {len(heads)} outputs has no output {index!r}")
        return Symbol(chosen)

    def get_internals(self) -> Symbol:
        """Returns a group of every variable and every output. An offloaded region counts as one
        node."""
        return Symbol(visible_outputs(self._net))

    def get_children(self) -> Symbol | None:
        """Returns a group of the inputs of the nodes that make the outputs, or None if there are
        none."""
        children = visible_inputs(self._net, dict.fromkeys(head.node for head in self._net.heads))
        return Symbol(children) if children else None

    def get_inputs(self) -> Symbol:
        """Returns a group of the symbol's variables."""
        return Symbol(map(Output, self._net.variables))

    def list_arguments(self) -> list[str]:
        return names_of(self._net.arguments)

    def list_auxiliary_states(self) -> list[str]:
        return names_of(self._net.states)

    def list_inputs(self) -> list[str]:
        return names_of(self._net.variables)

    def list_outputs(self) -> list[str]:
        return self._net.output_names

    # Attributes

    def attr(self, key: str) -> str | None:
        return self._node.attrs.get(stored_key(key)) if self._node else None

    def list_attr(self, recursive: bool = False) -> dict[str, str]:
        if recursive:
            raise Withdrawn("list_attr gives one node's attributes; attr_dict gives those of all")
        return _both_spellings(self._node.attrs) if self._node else {}

    def attr_dict(self) -> dict[str, dict[str, str]]:
        """Returns the attributes of every node that has any, by name."""
        return {node.name: _both_spellings(node.attrs) for node in self._net.nodes if node.attrs}

    def _set_attr(self, **attrs: str) -> None:
        """Sets attributes of the symbol's node, for every symbol that shares the node."""
        if (node := self._node) is None:
            raise Error("a group has no attributes to set")
        if fixed := [key for key in attrs if node.op and key in node.op.attributes]:
            raise node.failure(f"{listing(fixed)} cannot be changed once it is made")
        node.annotate(as_text(attrs))

    # Inference

    def _inferred(self, inference: Inference, report: Callable[[Slot], Any]) -> Inferred:
        net = self._net
        groups = (map(Output, net.arguments), net.heads, map(Output, net.states))
        arguments, outputs, states = ([report(inference.slot(o)) for o in g] for g in groups)
        return arguments, outputs, states

    def _solve_shapes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Inference:
        inference = Inference(self._net)
        inference.solve(binding.given_shapes(self._net, args, kwargs), {})
        return inference

    def infer_shape(self, *args: Any, **kwargs: Any) -> Inferred:
        """Returns the shapes of the arguments, the outputs and the auxiliary states, given those of
        some arguments. If any stays unknown, it warns and returns three Nones."""
        inference = self._solve_shapes(args, kwargs)
        if unknown := inference.unknown_shapes():
            warnings.warn(f"cannot infer the shape of {listing(unknown)}", stacklevel=2)
            return None, None, None
        return self._inferred(inference, lambda slot: slot.shape)

    def infer_shape_partial(self, *args: Any, **kwargs: Any) -> Inferred:
        """Like `infer_shape`, with 0 for an unknown size and () for an unknown rank; under
        `np_shape`, with -1 and None."""
        inference = self._solve_shapes(args, kwargs)
        return self._inferred(inference, lambda slot: written_sizes(slot.shape))

    def infer_type(self, *args: Any, **kwargs: Any) -> Inferred:
        """Like `infer_shape`, for element types."""
        arguments, outputs, states = self.infer_type_partial(*args, **kwargs)
        names = self.list_arguments() + self.list_outputs() + self.list_auxiliary_states()
        found = zip(names, arguments + outputs + states, strict=True)
        if unknown := [name for name, dtype in found if dtype is None]:
            warnings.warn(f"cannot infer the dtype of {listing(unknown)}", stacklevel=2)
            return None, None, None
        return arguments, outputs, states

    def infer_type_partial(self, *args: Any, **kwargs: Any) -> Inferred:
        """Like `infer_type`, with None for an unknown type."""
        inference = Inference(self._net)
        inference.solve_dtypes(binding.given_dtypes(self._net, args, kwargs))
        return self._inferred(inference, lambda s: None if s.dtype is None else s.dtype.type)

    # Offloading

    def get_backend_symbol(self, backend: str) -> Symbol:
        """Returns a copy in which an engine runs each region of two or more nodes that `backend`
        takes. Every other operator has the reason as its attribute `__left_out__`."""
        return self.optimize_for(backend)

    def optimize_for(
        self,
        backend: str,
        args: Mapping[str, NDArray] | None = None,
        aux: Mapping[str, NDArray] | None = None,
        ctx: Context | None = None,
        shape_dict: Mapping[str, Any] | None = None,
        type_dict: Mapping[str, Any] | None = None,
        stype_dict: Mapping[str, str] | None = None,
        skip_infer: bool = False,
        **options: Any,
    ) -> Symbol:
        """`get_backend_symbol` with options: `all_operators=True` takes all that exports, and
        `precision` is "fp32" or "fp16". The regions do not depend on the arrays, shapes and types,
        which are only checked against the graph."""
        _require_dense(stype_dict)
        net, known = self._net, set(self.list_inputs())
        if not all(isinstance(given, Mapping | None) for given in (args, aux)):
            raise FailedCheck("optimize_for takes args and aux as dicts by name")
        arrays = {n: x for n, x in {**(args or {}), **(aux or {})}.items() if n in known}
        if not skip_infer and (arrays or shape_dict or type_dict):
            shapes = {name: x.shape for name, x in arrays.items()} | dict(shape_dict or {})
            dtypes = {name: x.dtype for name, x in arrays.items()} | dict(type_dict or {})
            Inference(net).solve(
                binding.given_shapes(net, (), shapes), binding.given_dtypes(net, (), dtypes)
            )
        return Symbol(partitioned(net, backend, {k: spell(v) for k, v in options.items()}).heads)

    # Running

    def _infer_all(self, shapes: Mapping[str, Any], dtypes: Mapping[str, Any] | None) -> Inference:
        net = self._net
        known = binding.given_shapes(net, (), shapes), binding.given_dtypes(net, (), dtypes or {})
        return infer_all(net, *known)

    def plan(
        self,
        grad_req: binding.Requests = "write",
        joint: bool = False,
        type_dict: Mapping[str, Any] | None = None,
        **shapes: Any,
    ) -> Plan:
        """Returns the plan that `simple_bind` would give, with nothing allocated or compiled. With
        `joint`, that of `forward_backward`. It is for the current context, which may be a GPU that
        this machine does not have."""
        requests = binding.requests_for(self._net, grad_req)
        step = usual_step(self._infer_all(shapes, type_dict), requests, joint)
        options = current_options()
        return plan_step(step, options, kernels_for(current_context()._gpu, options))

    def simple_bind(
        self,
        ctx: Context | None = None,
        grad_req: binding.Requests = "write",
        type_dict: Mapping[str, Any] | None = None,
        stype_dict: Mapping[str, str] | None = None,
        group2ctx: Mapping[str, Context] | None = None,
        shared_arg_names: Sequence[str] | None = None,
        shared_exec: Executor | None = None,
        shared_buffer: object = None,
        **shapes: Any,
    ) -> Executor:
        """Returns an executor on new arrays of zeros, given the shapes of the inputs. With
        `shared_exec`, it uses that one's arena and auxiliary states, and its arrays for
        `shared_arg_names`."""
        _require_dense(stype_dict)
        # MXNet passes over this keyword of Module.bind, and its own examples give it.
        if "force_rebind" not in self.list_inputs():
            shapes.pop("force_rebind", None)
        context, requests = _context(ctx, group2ctx), binding.requests_for(self._net, grad_req)
        inference = self._infer_all(shapes, type_dict)
        bound = binding.allocated(inference, requests, context)
        if shared_exec is None:
            return Executor(inference, bound, context)
        require_known(shared := shared_arg_names or (), shared_exec.arg_dict, "shared argument")
        arguments = dict(zip(self.list_arguments(), bound.arguments, strict=True))
        gradients = dict(zip(self.list_arguments(), bound.gradients, strict=True))
        for name in arguments.keys() & shared:
            arguments[name] = shared_exec.arg_dict[name]
            if (gradient := shared_exec.grad_dict[name]) is not None:
                gradients[name] = gradient
        states = dict(zip(self.list_auxiliary_states(), bound.states, strict=True))
        states |= shared_exec.aux_dict
        return self.bind(context, arguments, gradients, requests, states, shared_exec=shared_exec)

    def bind(
        self,
        ctx: Context | None,
        args: binding.Arrays,
        args_grad: binding.Arrays | None = None,
        grad_req: binding.Requests = "write",
        aux_states: binding.Arrays | None = None,
        group2ctx: Mapping[str, Context] | None = None,
        shared_exec: Executor | None = None,
    ) -> Executor:
        """Returns an executor on the caller's arrays, given as lists or by name. They are shared,
        not copied. An argument with no array in `args_grad` gets no gradient. It shares the arena
        of `shared_exec`, so the two may not run at the same time."""
        require_operators(self._net)  # before any complaint about their arguments
        context = _context(ctx, group2ctx)
        bound = binding.collected(self._net, args, args_grad, grad_req, aux_states)
        if shared_exec and shared_exec._context._gpu != context._gpu:
            raise Error(f"shared_exec is on {shared_exec._context}, not {context}")
        arena = shared_exec._arena if shared_exec else None
        return Executor(binding.checked(self._net, bound, context), bound, context, arena=arena)

    _bind, _simple_bind = bind, simple_bind  # their names in MXNet 2

    def eval(self, ctx: Context | None = None, **kwargs: NDArray) -> list[NDArray]:
        """Computes the outputs, for the arguments given by name."""
        return self.bind(ctx, kwargs).forward()

    def debug_str(self) -> str:
        """Describes the outputs, and then every node with its inputs and attributes."""
        return describe(self._net)

    # Saving and copying

    def tojson(self, remove_amp_cast: bool = True) -> str:
        return json_format.to_json(self._net)

    def save(self, fname: FileName, remove_amp_cast: bool = True) -> None:
        """Writes the symbol as JSON. The file is replaced atomically."""
        json_format.save(fname, self._net)

    def __copy__(self) -> Symbol:
        return Symbol(self._net.copy({}).heads)

    def __deepcopy__(self, memo: object) -> Symbol:
        return self.__copy__()

    def __getstate__(self) -> dict[str, str]:
        return {"handle": self.tojson()}

    def __setstate__(self, state: dict[str, str]) -> None:
        self._net = Net(json_format.from_json(state["handle"]))


def _stem(operator: str) -> str:
    """Returns what an automatic name begins with: the name of MXNet's function for the operator."""
    return re.sub("^_(contrib|image|linalg|random(?=.*_like$))_", "", operator).lower()


def _both_spellings(attrs: Mapping[str, str]) -> dict[str, str]:
    bare = {key: attrs[stored_key(key)] for key in UNDERSCORED_KEYS if stored_key(key) in attrs}
    return {**attrs, **bare}


def _require_dense(stypes: Mapping[str, str] | None) -> None:
    for name, stype in (stypes or {}).items():
        if stype != "default":
            raise Error(f"argument {name!r}: sparse storage ({stype}) is not supported")


def _context(ctx: Context | None, groups: Mapping[str, Context] | None) -> Context:
    for member in (groups or {}).values():
        usable(member)
    return usable(ctx)
