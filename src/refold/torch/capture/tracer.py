"""Sees each ATen operator that a model calls, and builds the graph for it.

PyTorch's kernels for the meta device give the shapes, strides and types, and its usual errors.
"""

import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

import refold.torch.aten  # noqa: F401 (fills the table)
from refold.errors import OutOfRange
from refold.ir.composites import stop_gradient
from refold.ir.constants import constant
from refold.ir.dtypes import FLOAT32, INT32, INT64, DType
from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Kind, Value, parameter
from refold.ir.reductions import reduce_max
from refold.ir.types import TensorType, TypeMismatch, inverse
from refold.ir.views import full, reshape, transpose
from refold.ops.random import RandomSource
from refold.runtime.reference import evaluate
from refold.torch import internals
from refold.torch.aten.table import TABLE, Call, Lowering
from refold.torch.capture.fallback import InPyTorch
from refold.torch.capture.functions import attach_backward
from refold.torch.capture.refusal import refuse
from refold.torch.capture.tensors import TensorState, Traced
from refold.torch.capture.trees import flatten
from refold.torch.memories import axis_order, dtype_from

aten = torch.ops.aten

MOST_KNOWN = 2**20  # elements of a value that is worked out while tracing
_NEEDS_DATA = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
_META, _CPU = torch.device("meta"), torch.device("cpu")


class _Facts(NamedTuple):
    """What an operator's schema and tags say."""

    name: str
    lowering: Lowering | None
    defaults: tuple[Any, ...]
    outs: tuple[str, ...]
    is_view: bool
    mutates: bool
    needs_data: bool


@cache
def _facts(op: Any) -> _Facts:
    schema = internals.schema_of(op)
    name, overload = schema.name.removeprefix("aten::"), schema.overload_name or "default"
    outs = tuple(x.name for x in schema.arguments if x.is_out)
    return _Facts(
        name,
        None if outs else TABLE.get(f"{name}.{overload}") or TABLE.get(name),
        tuple(x.default_value for x in schema.arguments if not x.kwarg_only),
        outs,
        op.is_view,
        schema.is_mutable,
        any(tag in op.tags for tag in _NEEDS_DATA),
    )


class Input(NamedTuple):
    """A tensor with data that the model has read."""

    tensor: torch.Tensor
    parameter: Value  # with its axes in the order of its memory
    state: TensorState


class Tracer(internals.TorchDispatchMode):
    def __init__(self, device: torch.device, names: dict[int, str]) -> None:
        """`names` are those of tensors, by their ids."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.random, self.fractions = RandomSource(), set[Value]()
        self.inputs: dict[int, Input] = {}
        self.faults: dict[str, Value] = {}  # for each message, whether to raise it
        self.traced: weakref.WeakValueDictionary[int, Traced] = weakref.WeakValueDictionary()
        self._device, self.names, self._trains = device, names, torch.is_grad_enabled()
        self._metas: dict[Hashable, Any] = {}
        self._decomposing: list[Any] = []
        self._with_backward: dict[Any, list[Traced]] = {}  # each autograd.Function's outputs

    # From tensors to values, and back

    def dtype_for(self, dtype: torch.dtype) -> DType:
        """On a CPU, 16-bit floats are only a way to store numbers."""
        own = dtype_from(dtype.to_real() if dtype.is_complex else dtype)
        is_widened = own.kind == "f" and own.itemsize == 2 and self._device.type == "cpu"
        return FLOAT32 if is_widened else own

    def _type_for(self, meta: torch.Tensor) -> TensorType:
        return TensorType((*meta.shape, *[2] * meta.is_complex()), self.dtype_for(meta.dtype))

    def state_of(self, tensor: torch.Tensor) -> TensorState:
        if isinstance(tensor, Traced):
            if tensor.grad_fn and tensor.grad_fn not in self._with_backward:
                tensors = list(self.traced.values())
                self._with_backward[tensor.grad_fn] = [
                    x for x in tensors if x.grad_fn is tensor.grad_fn
                ]
                attach_backward(self, tensor.grad_fn, tensors)
            return tensor.state
        if id(tensor) not in self.inputs:
            if tensor.layout is not torch.strided or tensor.is_nested or not _is_plain(tensor):
                refuse(
                    f"Refold takes plain, dense tensors, and this is a {type(tensor).__name__} "
                    f"with layout {tensor.layout}"
                )
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            order = axis_order(real)
            stored = TensorType(tuple(real.shape[axis] for axis in order), dtype_from(real.dtype))
            given = parameter(self.names.get(id(tensor), "input"), stored)
            value = cast(transpose(given, inverse(order)), self.dtype_for(tensor.dtype))
            meta = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META
            )
            self.inputs[id(tensor)] = Input(tensor, given, TensorState(meta, value))
        return self.inputs[id(tensor)].state

    def read(self, tensor: torch.Tensor) -> Value:
        value = self.state_of(tensor).read()
        is_cut_off = self._trains and not torch.is_grad_enabled() and value.dtype.kind == "f"
        return stop_gradient(value) if is_cut_off else value

    def wrap(
        self,
        meta: torch.Tensor,
        value: Value,
        learns: bool = False,
        base: TensorState | None = None,
    ) -> Traced:
        learns = learns and (meta.is_floating_point() or meta.is_complex())
        tensor: Traced = internals.without_memory(Traced, meta, self._device, learns)
        self.traced[id(tensor)] = tensor
        return tensor.attach(TensorState(meta, value, base))

    def unrecorded(self, function: Callable[..., Any], *args: Any) -> Any:
        with self, torch.no_grad():
            return function(*args)

    def known(self, tensor: torch.Tensor, use: str) -> torch.Tensor:
        """Its data, which must follow from shapes and constants alone."""
        if (array := _known(self.read(tensor))) is None:
            refuse(f"{use} needs a tensor's values, so what the model does depends on its data")
        real = torch.from_numpy(np.array(array))
        return torch.view_as_complex(real) if tensor.is_complex() else real.to(tensor.dtype)

    def _constant(self, tensor: torch.Tensor) -> Traced:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        dtype = self.dtype_for(tensor.dtype)
        array = real.detach().to(_CPU, getattr(torch, dtype.name)).numpy()
        value = full(array.shape, array.item(), dtype) if array.size == 1 else constant(array)
        return self.wrap(torch.empty_like(tensor, device=_META), value)

    def require_inside(self, indices: Value, low: int, high: int, what: str) -> None:
        message, wide = (
            f"{what} is out of range: it must be from {low} to {high - 1}",
            cast(indices, INT64),
        )
        outside = reduce_max(cast((wide < low) | (wide >= high), INT32), range(indices.rank))
        fault = reshape(outside, ()) > 0
        if _is_constant(indices):
            if indices.size <= MOST_KNOWN and _known(fault):
                raise OutOfRange(message)
        else:
            self.faults[message] = self.faults[message] | fault if message in self.faults else fault

    def has_escapees(self) -> bool:
        """Once the trace is over, whether anything else still holds one of its tensors."""
        self._with_backward.clear()
        if self.traced:
            gc.collect()
        return bool(self.traced)

    # Operators

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, internals.OpOverload):
            refuse(f"Refold cannot trace {op}")
        if op is aten.lift_fresh.default or op is aten.lift_fresh_copy.default:
            return args[0] if isinstance(args[0], Traced) else self._constant(args[0])
        facts = _facts(op)
        tensors = [x for x in _leaves([*args, *kwargs.values()]) if isinstance(x, torch.Tensor)]
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        is_real = not any(x.is_complex() for x in tensors) and not _asks_for_complex(kwargs)
        has_masks = facts.name == "index" and any(
            x.dtype in (torch.bool, torch.uint8) for x in tensors[1:]
        )
        if (
            facts.needs_data
            and (has_masks or not facts.lowering)
            and not internals.is_composite(op)
        ):
            return self._on_known_data(op, args, kwargs)
        lowers = facts.lowering and is_real
        made = self._lowered(op, facts, args, kwargs, tensors) if lowers else NotImplemented
        if made is not NotImplemented:
            return made
        if internals.is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if facts.outs or (facts.mutates and facts.name.endswith("_")):
            return self._in_place(op, facts, args, kwargs)
        rule = is_real and op not in self._decomposing and internals.decomposition_of(op)
        if rule and (made := self._decomposed(op, rule, args, kwargs)) is not NotImplemented:
            return made
        if facts.mutates:
            refuse(f"{op} writes to its arguments, and Refold has no kernel for it")
        return self._left_to_pytorch(op, args, kwargs, tensors)

    def _metas_of(self, op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The arguments and the results on the meta device."""
        metas, named = _mapped(args, self._meta), _mapped(kwargs, self._meta)
        if "device" in kwargs:
            named["device"], named["pin_memory"] = _META, None
        key = op, _frozen(metas), _frozen(list(named.items()))
        if key not in self._metas:
            # Only the real kernel's strides say whether a view is possible, and ours may differ.
            run = (
                aten.reshape.default if op in (aten.view.default, aten._unsafe_view.default) else op
            )
            try:
                self._metas[key] = run(*metas, **named)
            except NotImplementedError:
                refuse(f"PyTorch cannot tell the shapes that {op} gives without running it")
        return metas, self._metas[key]

    def _meta(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.state_of(tensor).meta

    def _lowered(
        self, op: Any, facts: _Facts, args: Any, kwargs: Any, tensors: list[torch.Tensor]
    ) -> Any:
        assert facts.lowering
        function, keywords = facts.lowering
        operands, metas = self._metas_of(op, args, kwargs)
        leaves = _leaves([metas])
        if any(meta.is_complex() for meta in leaves):
            return NotImplemented
        call = Call(self, operands, list(map(self._type_for, leaves)), [])
        read = (lambda x: self.state_of(x).read()) if facts.is_view else self.read
        given: list[Any] = [*_mapped(args, read), *facts.defaults[len(args) :]]
        first, rest = given[0], given[1:]
        named = _mapped({key: x for key, x in kwargs.items() if key in keywords}, read)

        def lower(first: Any) -> Any:
            made = function(call, first, *rest, **named)
            if made is NotImplemented:
                return made
            pairs = zip([made] if isinstance(made, Value) else made, call.results, strict=True)
            return [cast(reshape(value, type.shape), type.dtype) for value, type in pairs]

        try:
            if (values := lower(first)) is NotImplemented:
                return values
        except TypeMismatch:  # a case that PyTorch has and `ops` does not, such as an empty axis
            return NotImplemented
        for position, value in call.assignments:
            self._write(args[position], value, recorded=False)
        learns = _learns(tensors) and op is not aten.detach.default
        base = self.state_of(args[0]) if facts.is_view else None
        results = [self.wrap(*pair, learns, base) for pair in zip(leaves, values, strict=True)]
        for number, result in enumerate(results if base else ()):
            result.state.replay = partial(lambda number, x: lower(x)[number], number)
            is_cut_off = op is aten.detach.default or not torch.is_grad_enabled()
            result.state.detaches = is_cut_off and self._trains
        return _like(metas, results)

    def _decomposed(self, op: Any, rule: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        _, metas = self._metas_of(op, args, kwargs)
        self._decomposing.append(op)
        try:
            with self:
                made = rule(*args, **kwargs)
        finally:
            self._decomposing.pop()
        if made is NotImplemented or op.is_view:
            return made
        # The results own their memory, even where the rule gave a view.
        pairs = zip(_leaves([metas]), _leaves([made]), strict=True)
        return _like(
            metas,
            [
                y if y is None else self.wrap(meta, self.read(y), y.requires_grad)
                for meta, y in pairs
            ],
        )

    def _in_place(self, op: Any, facts: _Facts, args: Any, kwargs: Any) -> Any:
        name = facts.name.removesuffix("_")
        targets = _leaves([kwargs[key] for key in facts.outs] or [args[0]])
        pure = getattr(aten, f"{name}_functional", None) or getattr(aten, name, None)
        if pure is None:
            refuse(f"{op} writes to its arguments, and Refold has no kernel for it")
        others = {key: x for key, x in kwargs.items() if key not in facts.outs}
        with self:
            made = _leaves([pure(*args, **others)])
        for target, new in zip(targets, made, strict=True):
            if torch.Tag.inplace_view in op.tags or target.shape != new.shape:
                if not isinstance(target, Traced):
                    refuse(f"{op} changes the shape of a tensor that outlasts the call")
                internals.restride(target, new.state.meta)
                target.attach(new.state)
            else:
                self._write(target, self.read(new), torch.is_grad_enabled(), new.requires_grad)
        return (
            tuple(targets)
            if len(facts.outs) > 1
            else targets[0]
            if internals.schema_of(op).returns
            else None
        )

    def _write(
        self, target: torch.Tensor, new: Value, recorded: bool, learns: bool = False
    ) -> None:
        state: TensorState | None = self.state_of(target)
        assert state
        try:
            state.write(cast(new, self.dtype_for(target.dtype)), recorded or not self._trains)
        except TypeMismatch:
            refuse("Refold cannot follow a write through this view")
        while state and learns:
            if state.detaches:
                refuse("a result that needs a gradient is written into a detached tensor")
            if (tensor := state.tensor()) is not None and tensor.is_floating_point():
                tensor.requires_grad_()
            state = state.base

    def _on_known_data(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.index.Tensor:  # only the masks need be known
            masks = [
                _nonzero(self.known(x, "indexing by a mask")) if _is_mask(x) else [x]
                for x in args[1]
            ]
            lifted = [
                x if x is None or isinstance(x, Traced) else self._constant(x)
                for x in _leaves(masks)
            ]
            with self:
                return op(args[0], lifted)
        known = partial(self.known, use=_facts(op).name.replace("_local_scalar_dense", "this line"))
        return _mapped(op(*_mapped(args, known), **_mapped(kwargs, known)), self._constant)

    def _left_to_pytorch(self, op: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        if kwargs.get("generator"):
            refuse(f"{op} draws from a generator of its own")
        _, metas = self._metas_of(op, args, kwargs)
        leaves = [meta for meta in _leaves([metas]) if meta is not None]
        if not all(isinstance(meta, torch.Tensor) for meta in leaves) or not leaves:
            return metas  # a fact about shapes, or an assertion
        tree, given = flatten((args, kwargs | ({"device": _CPU} if "device" in kwargs else {})))
        key, stream = (
            self.random.stream() if torch.Tag.nondeterministic_seeded in op.tags else (None, None)
        )
        types, complexes = tuple(map(self._type_for, leaves)), tuple(x.is_complex() for x in given)
        values = InPyTorch(op, tree, complexes, types, stream).apply(
            *map(self.read, given), *filter(None, [key])
        )
        made = (
            self.wrap(meta, value, _learns(tensors))
            for meta, value in zip(leaves, values, strict=True)
        )
        return _mapped(metas, lambda _: next(made))


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not tensor.is_quantized
    )


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _nonzero(mask: torch.Tensor) -> list[torch.Tensor]:
    return list(mask.nonzero(as_tuple=True))


def _asks_for_complex(kwargs: Any) -> bool:
    return bool(kwargs.get("dtype") and kwargs["dtype"].is_complex)


def _learns(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _is_constant(value: Value) -> bool:
    return all(node.op.kind is not Kind.PARAMETER for node in Graph((), (value,)).nodes)


def _known(value: Value) -> Any:
    return evaluate(Graph((), (value,)), [])[0] if _is_constant(value) else None


def _leaves(parts: Any) -> list[Any]:
    """An operator's arguments and results nest only in lists."""
    return [
        x for part in parts for x in (_leaves(part) if isinstance(part, list | tuple) else [part])
    ]


def _mapped(part: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(part, torch.Tensor):
        return function(part)
    if isinstance(part, dict):
        return {key: _mapped(x, function) for key, x in part.items()}
    if isinstance(part, list | tuple):
        return (list if isinstance(part, list) else tuple)([_mapped(x, function) for x in part])
    return part


def _like(metas: Any, leaves: list[Any]) -> Any:
    return (
        leaves
        if isinstance(metas, list)
        else tuple(leaves)
        if isinstance(metas, tuple)
        else leaves[0]
    )


def _frozen(part: Any) -> Any:
    if isinstance(part, torch.Tensor):
        return part.shape, part.stride(), part.storage_offset(), part.dtype
    return tuple(map(_frozen, part)) if isinstance(part, list | tuple) else (type(part), part)
