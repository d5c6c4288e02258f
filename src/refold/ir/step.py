"""What a front end asks the compiler for."""

from dataclasses import dataclass, field

from refold.ir.graph import Graph, Value
from refold.ir.types import TensorType


@dataclass(frozen=True)
class Step:
    """A forward graph, and the gradients wanted from it. Parameters are named by position.

    A compiled step works on the caller's arrays, in the order of `arrays`.
    """

    graph: Graph = field(
        repr=False
    )  # its results are the outputs, then the new value of each state
    states: tuple[int, ...] = ()  # parameters that the forward pass replaces
    gradients: tuple[int, ...] = ()  # parameters whose gradient is wanted
    accumulated: tuple[int, ...] = ()  # those of `gradients` that are added to, not written
    heads: tuple[int, ...] = ()  # outputs whose gradient the caller gives; the others' is 1
    joint: bool = False  # forward and backward run in one call

    # An optimizer, for a joint step that accumulates nothing. Its parameters are those of
    # `gradients`, then their gradients, then its own: states first, then settings such as the
    # learning rate. Its results replace the first and those states. No gradient has an array.
    # Its host steps, such as sums over workers, run as soon as their gradients are made.
    optimizer: Graph | None = None

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.graph.results[: len(self.graph.results) - len(self.states)]

    @property
    def arrays(self) -> list[TensorType]:
        """The parameters, the outputs, the gradients or else the optimizer's own parameters, and
        the given gradients of outputs."""
        parameters, outputs = self.graph.parameters, self.outputs
        learning = [parameters[position] for position in self.gradients]
        if self.optimizer:
            learning = list(self.optimizer.parameters[2 * len(learning) :])
        heads = [outputs[position] for position in self.heads]
        return [value.type for value in (*parameters, *outputs, *learning, *heads)]
