"""What an operator's inputs and outputs say about each other, in both directions.

A relation is run again whenever one of its slots learns something. It need not derive the shapes
of outputs from complete inputs: the lowering does that.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from refold.errors import Error
from refold.ir.dtypes import DType
from refold.mx.ops.attributes import Settings
from refold.mx.util import is_np_shape
from refold.ops.shapes import axis_of

Sizes: TypeAlias = tuple[int | None, ...]  # a shape, with None for each unknown size


class Slot:
    """What is known so far about one value."""

    __slots__ = ("dtype", "name", "on_change", "shape", "users")

    def __init__(self, name: str, on_change: Callable[["Slot"], None]) -> None:
        self.name = name
        self.shape: Sizes | None = None
        self.dtype: DType | None = None
        self.users: list[int] = []  # the nodes that make or read it
        self.on_change = on_change

    @property
    def complete(self) -> bool:
        return self.shape is not None and None not in self.shape

    def learn_shape(self, shape: Sizes | None) -> None:
        known = self.shape
        if shape is None or shape == known:
            return
        if known is not None:
            pairs = list(zip(known, shape, strict=False))
            if len(known) != len(shape) or any(a != b and None not in (a, b) for a, b in pairs):
                raise Error(f"{self.name!r} must have shape {_show(shape)}, not {_show(known)}")
            shape = tuple(b if a is None else a for a, b in pairs)
        if shape != known:
            self.shape = shape
            self.on_change(self)

    def learn_dtype(self, dtype: DType | None) -> None:
        if dtype is None:
            return
        if self.dtype is None:
            self.dtype = dtype
            self.on_change(self)
        elif self.dtype != dtype:
            raise Error(f"{self.name!r} must have dtype {dtype}, not {self.dtype}")


Slots: TypeAlias = Sequence[Slot]
Relation: TypeAlias = Callable[[Settings, Slots, Slots], None]


def _show(shape: Sizes) -> str:
    return str(shape).replace("None", "?")


def open_sizes(shape: Iterable[int]) -> Sizes | None:
    """Reads a shape in the current notation (see `mx.util`). -1 is unknown in both."""
    if is_np_shape():
        return tuple(size if size >= 0 else None for size in shape)
    return tuple(size if size > 0 else None for size in shape) or None


def written_sizes(shape: Sizes | None) -> tuple[int, ...] | None:
    """Undoes `open_sizes`."""
    if is_np_shape():
        return None if shape is None else tuple(-1 if size is None else size for size in shape)
    return tuple(size or 0 for size in shape or ())


def tie_shapes(*slots: Slot, but: int | None = None) -> None:
    """Gives the slots one shape, except on the axis `but`."""

    def shared(shape: Sizes | None) -> Sizes | None:
        if shape is None or but is None:
            return shape
        axis = axis_of(but, len(shape))
        return (*shape[:axis], None, *shape[axis + 1 :])

    first, *others = slots
    for slot in others:
        slot.learn_shape(shared(first.shape))
        first.learn_shape(shared(slot.shape))
    for slot in others[:-1]:
        slot.learn_shape(shared(first.shape))


def tie_batch(*slots: Slot) -> None:
    """Gives the slots' first axes one size."""
    shapes = [(slot, slot.shape) for slot in slots if slot.shape]
    batch = next((shape[0] for _, shape in shapes if shape[0] is not None), None)
    for slot, shape in shapes:
        slot.learn_shape((batch, *shape[1:]))


def tie_dtypes(*slots: Slot) -> None:
    dtype = next((slot.dtype for slot in slots if slot.dtype is not None), None)
    for slot in slots:
        slot.learn_dtype(dtype)


def unrelated(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    """Relates nothing, for an operator whose shapes flow forwards only."""


def same_shape(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_shapes(*inputs, *outputs)


def shape_of_first(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_shapes(inputs[0], outputs[0])


def permuted_shape(order_of: Callable[[Settings, int], Sequence[int]]) -> Relation:
    """Returns a relation in which the output has the input's axes, in the order that `order_of`
    gives for their number."""

    def relation(settings: Settings, inputs: Slots, outputs: Slots) -> None:
        data, result = inputs[0], outputs[0]
        if data.complete or not (known := data.shape or result.shape):
            return
        order, axes = list(order_of(settings, len(known))), range(len(known))
        if sorted(order) != list(axes):
            raise Error(f"{tuple(order)} is no order of {len(known)} axes")
        if data.shape:
            result.learn_shape(tuple(data.shape[axis] for axis in order))
        if result.shape:
            data.learn_shape(tuple(result.shape[order.index(axis)] for axis in axes))

    return relation


def same_dtype(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_dtypes(*inputs, *outputs)


def dtype_of_first(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_dtypes(inputs[0], outputs[0])


def chosen_dtype(attribute: str = "dtype") -> Relation:
    """Returns a relation in which the output has the type that an attribute names, or else that of
    the first input."""

    def relation(settings: Settings, inputs: Slots, outputs: Slots) -> None:
        if (dtype := getattr(settings, attribute)) is None:
            dtype_of_first(settings, inputs, outputs)
        outputs[0].learn_dtype(dtype)

    return relation


def derived_dtype(derive: Callable[..., DType]) -> Relation:
    """Returns a relation in which the outputs have the type that `derive` gives for the settings
    and the inputs' types."""

    def relation(settings: Settings, inputs: Slots, outputs: Slots) -> None:
        if all(slot.dtype is not None for slot in inputs):
            for slot in outputs:
                slot.learn_dtype(derive(settings, *[given.dtype for given in inputs]))

    return relation


def fixed_dtype(dtype: DType) -> Relation:
    return lambda settings, inputs, outputs: outputs[0].learn_dtype(dtype)
