"""An optimizer's formula, applied to some weights as one graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from refold.ir.dtypes import FLOAT32, widened
from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Origin, Value, origin_scope, parameter
from refold.ir.types import TensorType
from refold.ir.views import reshape, slice_axis
from refold.train.optimizers import Formula, Hyperparameters

Combine = Callable[[Sequence[Value]], list[Value]]


@dataclass(frozen=True, repr=False)
class Update:
    """One step of an optimizer for one weight: all that its graph depends on."""

    formula: Formula
    names: tuple[str, ...]  # of the numbers that it reads
    weight: TensorType
    state_shapes: tuple[tuple[int, ...], ...]
    master: bool = False  # one more state comes first: a master copy of the weight, in float32

    def __repr__(self) -> str:
        """Names the formula, so that the text is the same in every process and can key a cache."""
        return repr({**vars(self), "formula": self.formula.__qualname__})

    @property
    def numbers(self) -> TensorType:
        return TensorType((len(self.names),), widened(self.weight.dtype))

    @property
    def states(self) -> list[TensorType]:
        if self.master:
            return [TensorType(x, FLOAT32) for x in (self.weight.shape, *self.state_shapes)]
        return [TensorType(x, self.weight.dtype) for x in self.state_shapes]

    def apply(
        self, weight: Value, grad: Value, states: Sequence[Value], numbers: Value
    ) -> list[Value]:
        """Returns the next weight and states. 16-bit floats are worked on in 32 bits."""
        scalars = [reshape(slice_axis(numbers, 0, i, i + 1), ()) for i in range(numbers.size)]
        n = Hyperparameters(**dict(zip(self.names, scalars, strict=True)))
        worked_on = states if self.master else [weight, *states]
        first, *rest = (cast(x, numbers.dtype) for x in worked_on)
        new = list(self.formula(n, first, cast(grad, numbers.dtype) * n.rescale, *rest))
        if self.master:
            new = [new[0], *new]  # the weight is its master copy, rounded
        pairs = zip(new, [weight, *states], strict=True)
        return [cast(value, old.dtype) for value, old in pairs]


def update_graph(
    updates: Sequence[tuple[str, Update]], adds: bool = False, combine: Combine | None = None
) -> Graph:
    """Updates the named weights, in the form that `with_update` takes. If it `adds`, its last
    parameters are further terms of the gradients. The gradients then go through `combine`."""
    weights = [parameter(name, update.weight) for name, update in updates]
    grads = [parameter(name, update.weight) for name, update in updates]
    states = [[parameter(name, type) for type in update.states] for name, update in updates]
    numbers = [parameter(name, update.numbers) for name, update in updates]
    terms = [parameter(name, update.weight) for name, update in updates if adds]
    totals = list(grads)
    for i, term in enumerate(terms):
        with origin_scope(Origin(updates[i][0])):
            totals[i] += term
    totals = combine(totals) if combine else totals
    new = []
    for i, (name, update) in enumerate(updates):
        with origin_scope(Origin(name)):
            new.append(update.apply(weights[i], totals[i], states[i], numbers[i]))
    return Graph(
        (*weights, *grads, *[state for group in states for state in group], *numbers, *terms),
        (*[group[0] for group in new], *[state for group in new for state in group[1:]]),
    )
