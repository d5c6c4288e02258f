"""Builds the graph for an ATen operator, and for those that its decomposition calls.

PyTorch's kernels for the meta device give the shapes, strides and types, and its usual errors.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from refold.errors import Error
from refold.ir.composites import widen
from refold.ir.dtypes import widened
from refold.ir.elementwise import cast
from refold.ir.graph import Value
from refold.ir.narrowing import narrowed
from refold.ir.types import TensorType, TypeMismatch
from refold.ir.views import full, reshape
from refold.torch import internals
from refold.torch.aten import recurrent
from refold.torch.aten.table import Call, Lowering
from refold.torch.capture.derivatives import attach_derivative
from refold.torch.capture.fallback import InPyTorch
from refold.torch.capture.operators import (
    Facts,
    facts_of,
    frozen,
    leaves_of,
    mapped,
    nested_like,
    tensors_among,
)
from refold.torch.capture.recorder import Precision, Recorder
from refold.torch.capture.refusal import refuse
from refold.torch.capture.tensors import TensorState, Traced
from refold.torch.capture.trees import flatten
from refold.torch.layouts import META

aten = torch.ops.aten

# PyTorch has no decomposition of their derivatives, which would so be left to its kernels. Their
# own decompositions only pick and weigh elements, and differentiating that gives the same.
_PIECEWISE_LINEAR = "upsample_", "_upsample_"
# Their decompositions differ from PyTorch's kernels at ties and infinities.
_NEVER_DECOMPOSED = "multi_margin_loss", "multilabel_margin_loss_forward"
_ONLY_ABOUT_METADATA = "_assert_tensor_metadata", "record_stream"


def _grouped_product(
    left: torch.Tensor,
    right: torch.Tensor,
    offs: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> torch.Tensor:
    groups = [len(offs if left.ndim == 2 else left)] if left.ndim == right.ndim else []
    return left.new_empty([*groups, left.shape[-2], right.shape[-1]], dtype=out_dtype)


def _ctc_loss(
    scores: torch.Tensor,
    labels: Any,
    frames: Any,
    lengths: Any,
    blank: int = 0,
    reduction: int = 1,
    zero_infinity: bool = False,
) -> torch.Tensor:
    return scores.new_empty(() if reduction else scores.shape[1:-1])


# In place of PyTorch's kernels for the meta device, where those refuse too much.
_SHAPE_RULES: dict[Any, Callable[..., Any]] = {
    # Only the real kernel's strides say whether a view is possible, and ours may differ.
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten._grouped_mm.default: _grouped_product,  # the CPU has it for more types than bfloat16
    aten.cudnn_grid_sampler.default: lambda *given: aten.grid_sampler_2d(*given, 0, 0, True),
    **recurrent.SHAPE_RULES,
    aten.ctc_loss.Tensor: _ctc_loss,
}
# These read values on the way to their kernels, though no shape depends on those.
_LEFT_WHOLE = {aten.ctc_loss.Tensor}
# CUDA's autocast has no rule for these, but has one for an operator inside, which their lowerings
# pass by. None stands for autocast's own type.
_CAST_INSIDE: dict[str, torch.dtype | None] = {
    **dict.fromkeys(("cross_entropy_loss", "nll_loss_nd"), torch.float32),
    **dict.fromkeys(recurrent.MODES),
}


class Tracer(Recorder):  # type: ignore[no-untyped-call]
    def __init__(self, device: torch.device, precision: Precision) -> None:
        super().__init__(device, precision)
        self._metas: dict[Hashable, Any] = {}
        self._decomposing: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, internals.OpOverload):
            refuse(f"Refold cannot trace {op}")
        if self._answer and self._answer[0] is op:
            (_, results), self._answer = self._answer, None
            return results
        if op is aten.lift_fresh.default or op is aten.lift_fresh_copy.default:
            return args[0] if isinstance(args[0], Traced) else self._constant(args[0])
        facts = facts_of(op)
        if self._autocast and self._device.type == "cuda" and facts.name in _CAST_INSIDE:
            args = self._autocasted(args, _CAST_INSIDE[facts.name] or self._autocast)
        tensors = tensors_among(args, kwargs)
        is_real = not any(x.is_complex() for x in tensors) and not _asks_for_complex(kwargs)
        has_masks = facts.name == "index" and any(
            x.dtype in (torch.bool, torch.uint8) for x in tensors[1:]
        )
        if (
            facts.needs_data
            and (has_masks or not facts.lowering)
            and not internals.is_composite(op)
        ):
            refuse(f"what {op} gives depends on values")
        lowering = facts.lowering if is_real else facts.on_complex
        made = self._lowered(op, lowering, args, kwargs, tensors) if lowering else NotImplemented
        if made is not NotImplemented:
            if lowering and lowering.only_forwards and _learns(tensors):
                attach_derivative(self, op, args, kwargs, made)
            return made
        if op in _LEFT_WHOLE:
            return self._left_to_pytorch(op, args, kwargs, tensors)
        if internals.is_composite(op):
            return self._composite(op, args, kwargs)
        if facts.outs or (facts.mutates and facts.name.endswith("_")):
            return self._in_place(op, facts, args, kwargs)
        may_decompose = op not in self._decomposing and facts.name not in _NEVER_DECOMPOSED
        rule = (
            (is_real or op.namespace == "prims")
            and may_decompose
            and internals.decomposition_of(op)
        )
        if rule:
            made = self._decomposed(op, rule, args, kwargs, _learns(tensors))
            if made is not NotImplemented:
                return made
        if facts.mutates:
            refuse(f"{op} writes to its arguments, and Refold has no kernel for it")
        return self._left_to_pytorch(op, args, kwargs, tensors)

    def _autocasted(self, args: Any, dtype: torch.dtype) -> Any:
        def converted(x: torch.Tensor) -> torch.Tensor:
            return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

        with self:
            return mapped(args, converted)

    def _composite(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Autocast reaches the operators inside, unless it has a rule for this one."""
        outer = self._autocast
        if outer and internals.has_autocast_rule(op, self._device):
            self._autocast = None
        try:
            with self, internals.autocast(self._device, self._autocast):
                return internals.run_composite(op, args, kwargs)
        finally:
            self._autocast = outer

    def _metas_of(self, op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The arguments and the results on the meta device."""
        metas, named = mapped(args, self._meta), mapped(kwargs, self._meta)
        if "device" in kwargs:
            named["device"], named["pin_memory"] = META, None
        key = op, frozen(metas), frozen(list(named.items()))
        if key not in self._metas:
            try:
                self._metas[key] = _SHAPE_RULES.get(op, op)(*metas, **named)
            except RuntimeError as error:
                if not isinstance(error, NotImplementedError) and "meta tensor" not in str(error):
                    raise
                refuse(f"PyTorch cannot tell the shapes that {op} gives without running it")
        return metas, self._metas[key]

    def _meta(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.state_of(tensor).meta

    def _lowered(
        self, op: Any, lowering: Lowering, args: Any, kwargs: Any, tensors: list[torch.Tensor]
    ) -> Any:
        facts, function, keywords = facts_of(op), lowering.function, lowering.keywords
        operands, metas = self._metas_of(op, args, kwargs)
        leaves = [] if metas is None else leaves_of([metas])
        if leaves and not facts.is_view and not any(meta.numel() for meta in leaves):
            function = _nothing
        result_type = leaves[0].dtype if leaves else None
        types = list(map(self.type_for, leaves))
        is_narrow = bool(types) and types[0].dtype != widened(types[0].dtype)
        widens = is_narrow and not (facts.is_view or lowering.takes_16_bits)
        working = [TensorType(x.shape, widened(x.dtype)) for x in types] if widens else types
        call = Call(self, operands, working, result_type, [])

        def read(tensor: torch.Tensor) -> Value:
            if facts.is_view:
                return self.state_of(tensor).read()
            return widen(self.read(tensor)) if widens else self.read(tensor)

        given: list[Any] = [*mapped(args, read), *facts.defaults[len(args) :]]
        first, rest = given[0], given[1:]
        named = mapped({key: x for key, x in kwargs.items() if key in keywords}, read)

        def lower(first: Any) -> Any:
            made = function(call, first, *rest, **named)
            if made is NotImplemented:
                return made
            pairs = zip([made] if isinstance(made, Value) else made, types, strict=True)
            return [reshape(narrowed(value, type.dtype), type.shape) for value, type in pairs]

        try:
            if (values := lower(first)) is NotImplemented:
                return values
        except TypeMismatch:  # a case that PyTorch has and `ops` does not, such as an empty axis
            return NotImplemented
        for position, value in call.assignments:
            self._write(args[position], value, recorded=False)
        if not leaves:
            return None
        if not facts.is_view:
            values = [self.rounded(y, meta.dtype) for y, meta in zip(values, leaves, strict=True)]
        return nested_like(metas, self._results(op, tensors, leaves, values, lower))

    def _results(
        self,
        op: Any,
        tensors: list[torch.Tensor],
        metas: list[torch.Tensor],
        values: Sequence[Value],
        lower: Callable[[Value], Sequence[Value]],
    ) -> list[Traced]:
        """If they are views, `lower` makes them again from a new value of the first tensor."""
        learns = _learns(tensors) and op is not aten.detach.default
        base = self.state_of(tensors[0]) if facts_of(op).is_view else None
        results = [self.wrap(*pair, learns, base) for pair in zip(metas, values, strict=True)]
        for number, result in enumerate(results if base else ()):
            result.state.replay = partial(lambda number, x: lower(x)[number], number)
            is_cut_off = op is aten.detach.default or not torch.is_grad_enabled()
            result.state.detaches = is_cut_off and tensors[0].requires_grad
        return results

    def _decomposed(
        self, op: Any, rule: Callable[..., Any], args: Any, kwargs: Any, learns: bool
    ) -> Any:
        """A decomposition is written for the forward pass, so the derivative is PyTorch's own."""
        if op.namespace == "prims":  # its rule is one call of ATen, which checks for itself
            with self:
                return rule(*args, **kwargs)
        _, metas = self._metas_of(op, args, kwargs)
        if any(meta is not None and meta.is_complex() for meta in leaves_of([metas])):
            return NotImplemented
        is_differentiated = op.is_view or facts_of(op).name.startswith(_PIECEWISE_LINEAR)
        self._decomposing.append(op)
        outer, self._autocast = self._autocast, None  # the operator's own kernel casts nothing
        try:
            with self, torch.set_grad_enabled(torch.is_grad_enabled() and is_differentiated):
                made = rule(*args, **kwargs)
        finally:
            self._decomposing.pop()
            self._autocast = outer
        if made is NotImplemented or op.is_view:
            return made
        # The results own their memory, even where the rule gave a view.
        pairs = zip(leaves_of([metas]), leaves_of([made]), strict=True)
        owned = [
            None if y is None else self.wrap(meta, self.read(y), y.requires_grad)
            for meta, y in pairs
        ]
        results = nested_like(metas, owned)
        if learns and not is_differentiated:
            attach_derivative(self, op, args, kwargs, results)
        return results

    def _in_place(self, op: Any, facts: Facts, args: Any, kwargs: Any) -> Any:
        name = facts.name.removesuffix("_")
        targets = leaves_of([kwargs[key] for key in facts.outs] or [args[0]])
        pure = getattr(aten, f"{name}_functional", None) or getattr(aten, name, None)
        if pure is None:
            refuse(f"{op} writes to its arguments, and Refold has no kernel for it")
        others = {key: x for key, x in kwargs.items() if key not in facts.outs}
        with self:
            made = leaves_of([pure(*args, **others)])
        for target, new in zip(targets, made, strict=True):
            may_resize = bool(facts.outs) or torch.Tag.inplace_view in op.tags
            if not torch.can_cast(new.dtype, target.dtype):
                raise Error(
                    f"{op} cannot write its {new.dtype} result to a tensor of {target.dtype}"
                )
            if target.shape != new.shape and not may_resize:
                shapes = f"{list(new.shape)} to a tensor of shape {list(target.shape)}"
                raise Error(f"{op} cannot write its result of shape {shapes}")
            if torch.Tag.inplace_view in op.tags or target.shape != new.shape:
                if not isinstance(target, Traced):
                    refuse(f"{op} changes the shape of a tensor that outlasts the call")
                internals.take_layout(target, new)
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
            stored = self.rounded(cast(new, self.dtype_for(target.dtype)), target.dtype)
            state.write(stored, recorded or not target.requires_grad)
        except TypeMismatch:
            refuse("Refold cannot follow a write through this view")
        while state and learns:
            if state.detaches:
                refuse("a result that needs a gradient is written into a detached tensor")
            if (tensor := state.tensor()) is not None and tensor.is_floating_point():
                tensor.requires_grad_()
            state = state.base

    def _left_to_pytorch(self, op: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        if "as_strided" in facts_of(op).name:
            refuse(f"{op} reaches memory outside its tensor, or between its elements")
        if kwargs.get("generator"):
            refuse(f"{op} draws from a generator of its own")
        _, metas = self._metas_of(op, args, kwargs)
        leaves = [meta for meta in leaves_of([metas]) if meta is not None]
        if not leaves and tensors and facts_of(op).name not in _ONLY_ABOUT_METADATA:
            refuse(f"{op} is called only for its effect, which a graph would not have")
        if not all(isinstance(meta, torch.Tensor) for meta in leaves) or not leaves:
            return metas  # a fact about shapes
        tree, given = flatten(
            (args, kwargs | ({"device": self.device} if "device" in kwargs else {}))
        )
        key, stream = (
            self.random.stream() if torch.Tag.nondeterministic_seeded in op.tags else (None, None)
        )
        types, complexes = tuple(map(self.type_for, leaves)), tuple(x.is_complex() for x in given)
        learning = tuple(_learns([x]) for x in given)
        call = InPyTorch(op, tree, self.device, complexes, learning, types, stream)
        inputs = [*map(self.read, given), *filter(None, [key])]
        values = call.apply(*inputs)
        made = iter(self._results(op, given, leaves, values, lambda x: call.apply(x, *inputs[1:])))
        return mapped(metas, lambda _: next(made))


def _nothing(call: Call, *_: Any, **__: Any) -> list[Value]:
    return [full(type.shape, 0, type.dtype) for type in call.results]


def _asks_for_complex(kwargs: Any) -> bool:
    return bool(kwargs.get("dtype") and kwargs["dtype"].is_complex)


def _learns(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
