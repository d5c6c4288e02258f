"""What all cells share: their first states, and unrolling."""

from collections.abc import Callable
from typing import Any

from refold.mx import ndarray, symbol
from refold.mx.compat.exceptions import FailedCheck, Unimplemented
from refold.mx.gluon.block import Block, HybridBlock
from refold.mx.gluon.nn.activations import LeakyReLU
from refold.mx.ndarray.conversion import as_chosen, as_classic, on_classic_arrays
from refold.mx.recurrent.sequences import (
    arranged,
    as_steps,
    at_the_end,
    is_merged,
    masked,
    namespace_of,
)

States = list[Any]
Stepped = tuple[Any, States]  # the output or outputs, and the next states


def first_state(func: Callable[..., Any], name: str, settings: dict[str, Any]) -> Any:
    """Makes one state with a function of `mx.nd`, `mx.sym` or `mx.np`."""
    if "device" in settings:
        settings["ctx"] = settings.pop("device")
    if not getattr(func, "__module__", "").startswith("refold.mx.numpy"):
        return as_chosen(func(name=name, **settings))
    settings.pop("__layout__", None)
    return func(**settings)


class RecurrentCell(Block):
    """A call takes one step: `output, states = cell(input, states)`. A subclass writes that and
    `state_info`."""

    def __init__(self, prefix: str | None = None, params: Any = None) -> None:
        super().__init__(prefix=prefix, params=params)
        self._modified = False  # it belongs to a ModifierCell
        self.reset()

    def reset(self) -> None:
        """Readies the cell for another sequence."""
        self._counter = self._init_counter = -1
        for child in self._children.values():
            if isinstance(child, RecurrentCell):
                child.reset()

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        """Returns the shape and the layout of each state."""
        raise Unimplemented(f"{type(self).__name__} has no state_info method")

    def infer_shape(self, *args: Any) -> None:
        """Gluon 2 gives the cell's place in a stack, one step's input, and whether the stack runs
        both ways. Only the first cell takes its shapes from that. The others wait for a call."""
        if not isinstance(args[0], int):
            super().infer_shape(*args)  # type: ignore[misc]
        elif args[0] == 0:
            self._expect(args[1].shape[-1])

    def _expect(self, features: int) -> None:
        """Completes the shapes that depend on the size of the cell's input."""
        for child in self._children.values():
            if isinstance(child, RecurrentCell):
                child._expect(features)

    def _require_unmodified(self) -> None:
        if self._modified:
            raise FailedCheck(f"{self.name!r} is part of a modifier cell; use that instead")

    def begin_state(
        self, batch_size: int = 0, func: Callable[..., Any] = ndarray.zeros, **kwargs: Any
    ) -> States:
        """Returns the states before the first step. `func` makes each, and gets the keywords
        too."""
        self._require_unmodified()
        states = []
        for info in self.state_info(batch_size):
            self._init_counter += 1
            name = f"{self._prefix}begin_state_{self._init_counter}"
            states.append(first_state(func, name, (info or {}) | kwargs))
        return states

    def _first_states(self, given: States | None, inputs: Any, layout: str) -> States:
        """Returns the given states, or zeros that suit the sequence."""
        if given is not None:
            return given
        if namespace_of(inputs) is symbol:
            return self.begin_state(func=symbol.zeros, batch_size=0)
        like, axis = (inputs, layout.index("N")) if is_merged(inputs) else (inputs[0], 0)
        with like.context:
            states = as_classic(self.begin_state(func=ndarray.zeros, batch_size=like.shape[axis]))
        is_real = like._type.dtype.kind == "f"
        return [state.astype(like.dtype, copy=False) if is_real else state for state in states]

    @on_classic_arrays
    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
        valid_length: Any = None,
    ) -> Stepped:
        """Runs `length` steps. Past its `valid_length`, a sample's outputs are 0 and its states
        stay."""
        self.reset()
        steps = as_steps(inputs, length, layout)
        states = self._first_states(begin_state, steps, layout)
        outputs: Any = []
        history = []
        for step in steps:
            output, states = self(step, states)
            outputs.append(output)
            history += [] if valid_length is None else [states]
        if valid_length is not None:
            states = [at_the_end(each, valid_length) for each in zip(*history, strict=True)]
            outputs = masked(arranged(outputs, length, layout, True), length, layout, valid_length)
        return arranged(outputs, length, layout, merge_outputs), states

    def _get_activation(self, F: Any, inputs: Any, activation: Any, **kwargs: Any) -> Any:
        """Applies `activation`, which is a name, a block or a function."""
        if isinstance(activation, str):
            return F.Activation(inputs, act_type=activation, **kwargs)
        if isinstance(activation, LeakyReLU):
            return F.LeakyReLU(inputs, act_type="leaky", slope=activation._alpha, **kwargs)
        return activation(inputs, **({} if isinstance(activation, Block) else kwargs))

    def forward(self, inputs: Any, states: States) -> Any:
        self._counter += 1
        return super().forward(inputs, states)


class HybridRecurrentCell(RecurrentCell, HybridBlock):
    """A cell whose step is a `hybrid_forward`."""
