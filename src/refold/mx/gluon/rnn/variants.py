"""Variational dropout, the projected LSTM, and unrolling to a length that the data gives."""

from collections.abc import Sequence
from typing import Any

from refold.mx.compat.exceptions import FailedCheck
from refold.mx.gluon.nn.basic_layers import deferred, mapping
from refold.mx.gluon.rnn.base import RecurrentCell, States, Stepped
from refold.mx.gluon.rnn.compound import BidirectionalCell, ModifierCell
from refold.mx.gluon.rnn.gated import LSTMCell
from refold.mx.ndarray.conversion import on_classic_arrays
from refold.mx.recurrent.sequences import arranged, masked, namespace_of


def _dropped_alike(sequence: Any, chance: float, axis: int) -> Any:
    """Applies dropout to a sequence, with one mask for all of its steps."""
    return namespace_of(sequence).Dropout(sequence, p=chance, axes=(axis,)) if chance else sequence


class VariationalDropoutCell(ModifierCell):
    """Drops the same inputs, states and outputs at every step (Gal and Ghahramani, 2016). Between
    sequences that are not unrolled, call `reset`."""

    def __init__(
        self,
        base_cell: RecurrentCell,
        drop_inputs: float = 0.0,
        drop_states: float = 0.0,
        drop_outputs: float = 0.0,
    ) -> None:
        if drop_states and isinstance(base_cell, BidirectionalCell):
            raise FailedCheck("drop_states needs single steps; put it inside the BidirectionalCell")
        super().__init__(base_cell)
        self.drop_inputs, self.drop_states, self.drop_outputs = (
            drop_inputs,
            drop_states,
            drop_outputs,
        )

    def _alias(self) -> str:
        return "vardrop"

    def __repr__(self) -> str:
        return f"{type(self).__name__}(p_out = {self.drop_outputs}, p_state = {self.drop_states})"

    def reset(self) -> None:
        super().reset()
        self._masks: dict[str, Any] = {}

    def hybrid_forward(self, F: Any, inputs: Any, states: States) -> Stepped:
        def dropped(which: str, x: Any, chance: float) -> Any:
            if chance and which not in self._masks:
                self._masks[which] = F.Dropout(F.ones_like(x), p=chance)
            return x * self._masks[which] if chance else x

        states = [dropped("state", x, self.drop_states) for x in states[:1]] + list(states[1:])
        output, states = self.base_cell(dropped("input", inputs, self.drop_inputs), states)
        return dropped("output", output, self.drop_outputs), states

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
        if self.drop_states:
            return super().unroll(length, inputs, begin_state, layout, merge_outputs, valid_length)
        self.reset()
        merged = _dropped_alike(
            arranged(inputs, length, layout, True), self.drop_inputs, axis := layout.index("T")
        )
        with self._unmodified() as cell:  # which may not be able to take single steps
            outputs, states = cell.unroll(length, merged, begin_state, layout, True, valid_length)
        outputs = _dropped_alike(outputs, self.drop_outputs, axis)
        return arranged(outputs, length, layout, merge_outputs), states


class LSTMPCell(LSTMCell):
    """An LSTM whose output is projected to `projection_size` (Sak and others, 2014)."""

    def __init__(
        self,
        hidden_size: int,
        projection_size: int,
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        h2r_weight_initializer: Any = None,
        i2h_bias_initializer: Any = "zeros",
        h2h_bias_initializer: Any = "zeros",
        input_size: int = 0,
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        RecurrentCell.__init__(self, prefix, params)  # its weights have shapes of their own
        self._activation, self._recurrent_activation = "tanh", "sigmoid"
        self._hidden_size, self._projection_size = hidden_size, projection_size
        self._width = rows = 4 * hidden_size
        for name, shape, init in (
            ("i2h_weight", (rows, input_size), i2h_weight_initializer),
            ("h2h_weight", (rows, projection_size), h2h_weight_initializer),
            ("h2r_weight", (projection_size, hidden_size), h2r_weight_initializer),
            ("i2h_bias", (rows,), i2h_bias_initializer),
            ("h2h_bias", (rows,), h2h_bias_initializer),
        ):
            setattr(self, name, deferred(self, name, shape, init))

    def _alias(self) -> str:
        return "lstmp"

    def __repr__(self) -> str:
        sizes = mapping(self.i2h_weight.shape[1], self._width)
        return f"{type(self).__name__}({sizes} -> {self._projection_size})"

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        output, cell_state = super().state_info(batch_size)
        return [output | {"shape": (batch_size, self._projection_size)}, cell_state]

    def _advance(self, F: Any, i2h: Any, h2h: Any, states: Sequence[Any], step: str) -> States:
        return super()._advance(F, i2h, h2h, states, f"{step}lstm_")  # "out" names the projection

    def hybrid_forward(  # type: ignore[override]
        self, F: Any, inputs: Any, states: States, h2r_weight: Any, **weights: Any
    ) -> Stepped:
        _, (hidden, cell_state) = super().hybrid_forward(F, inputs, states, **weights)
        size, step = self._projection_size, f"t{self._counter}_"
        output = F.FullyConnected(
            hidden, h2r_weight, num_hidden=size, no_bias=True, name=f"{step}out"
        )
        return output, [output, cell_state]


@on_classic_arrays
def dynamic_unroll(
    cell: RecurrentCell,
    inputs: Any,
    begin_state: States,
    drop_inputs: float = 0,
    drop_outputs: float = 0,
    layout: str = "TNC",
    valid_length: Any = None,
) -> Stepped:
    """Like `cell.unroll` with merged outputs, but a hybridized block need not know the length."""
    merged, axis = arranged(inputs, len(inputs), layout, merge=True), layout.index("T")
    F = namespace_of(merged)
    sequences = [_dropped_alike(F.swapaxes(merged, 0, axis), drop_inputs, 0)]
    if valid_length is not None:  # a flag for each step and sample
        times = F.contrib.arange_like(sequences[0], axis=0).reshape((-1, 1))
        ends = F.cast(valid_length, "float32").reshape((1, -1))
        sequences.append(F.broadcast_lesser(F.cast(times, "float32"), ends))

    def step(given: Sequence[Any], old: States) -> Stepped:
        output, new = cell(given[0], old)
        if valid_length is not None:
            new = [F.where(given[1], *pair) for pair in zip(new, old, strict=True)]
        return output, new

    outputs, states = F.contrib.foreach(step, sequences, begin_state)
    outputs = F.swapaxes(_dropped_alike(outputs, drop_outputs, 0), 0, axis)
    return masked(outputs, 0, layout, valid_length), states
