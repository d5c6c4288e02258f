"""Elman, GRU and LSTM layers."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from refold.ir.contractions import matmul, swap_last
from refold.ir.elementwise import equal, maximum, minimum, select, tanh
from refold.ir.graph import Value
from refold.ir.types import require
from refold.ir.views import concat, reshape
from refold.ops.activations import relu, sigmoid
from refold.ops.indexing import clipped
from refold.ops.shapes import along, drop_axis, equal_parts, stack

Mode: TypeAlias = Literal["gru", "lstm", "rnn_relu", "rnn_tanh"]
Limit: TypeAlias = Callable[[Value], Value]


class Cell(NamedTuple):
    """The parameters of one direction of one layer."""

    input_weight: Value
    state_weight: Value
    input_bias: Value
    state_bias: Value
    projection: Value | None = None


def _advance(mode: Mode, cell: Cell, given: Value, state: list[Value], limit: Limit) -> list[Value]:
    """One step of a cell: its next state, from the last and from this step's weighted input."""
    fed_back = matmul(state[0], swap_last(cell.state_weight)) + cell.state_bias
    if mode == "gru":
        x_reset, x_update, x_candidate = equal_parts(given, 3, 1)
        h_reset, h_update, h_candidate = equal_parts(fed_back, 3, 1)
        update_gate = sigmoid(x_update + h_update)
        reset_gate = sigmoid(x_reset + h_reset)
        candidate = tanh(x_candidate + reset_gate * h_candidate)
        return [(1 - update_gate) * candidate + update_gate * state[0]]
    if mode != "lstm":
        activation = tanh if mode == "rnn_tanh" else relu
        return [activation(given + fed_back)]
    input_gate, forget_gate, candidate, output_gate = equal_parts(given + fed_back, 4, 1)
    cell_state = limit(sigmoid(forget_gate) * state[1] + sigmoid(input_gate) * tanh(candidate))
    hidden_state = sigmoid(output_gate) * tanh(cell_state)
    if cell.projection is not None:
        hidden_state = matmul(hidden_state, swap_last(cell.projection))
    return [hidden_state, cell_state]


def bounded(cell_state: Value, low: float, high: float, catches_nan: bool) -> Value:
    """Clips an LSTM's cell state. With `catches_nan`, a NaN becomes `low`."""
    inside = minimum(maximum(cell_state, low), high)
    return select(equal(cell_state, cell_state), inside, low) if catches_nan else inside


def recurrent(
    mode: Mode,
    x: Value,
    layers: Sequence[Sequence[Cell]],
    states: Sequence[Value],
    lengths: Value | None = None,
    limit: Limit = lambda cell_state: cell_state,
    between: Callable[[Value], Value] = lambda x: x,
) -> list[Value]:
    """Runs recurrent layers on [time, batch, features], and returns the outputs and the last
    states.

    A layer's second cell runs backwards. Each state has a slice for each cell. `limit` applies to
    an LSTM's cell state, and `between` to what one layer passes to the next.

    It is unrolled, so that the planner can choose which steps to keep. Past the end of a sequence,
    its state stands still and its outputs are 0.
    """
    steps, batch, features = x.shape
    require(steps > 0, "data has no steps")
    firsts = zip(*[equal_parts(s, sum(map(len, layers)), 0) for s in states], strict=True)
    ends = None if lengths is None else along(clipped(lengths, 0, steps), 0, 2)

    def unrolled(x: Value, cell: Cell, times: range) -> tuple[Value, list[Value]]:
        now = [drop_axis(first, 0) for first in next(firsts)]
        given = equal_parts(matmul(x, swap_last(cell.input_weight)) + cell.input_bias, steps, 0)
        emitted = {}
        for time in times:
            after = _advance(mode, cell, given[time], now, limit)
            if ends is None:
                emitted[time] = after[0]
                now = after
            else:
                emitted[time] = select(ends > time, after[0], 0)
                now = [select(ends > time, new, old) for new, old in zip(after, now, strict=True)]
        return concat([emitted[time] for time in range(steps)], 0), now

    x = reshape(x, (steps * batch, features))
    lasts = []
    for number, cells in enumerate(layers):
        if number > 0:
            x = between(x)
        directions = zip(cells, (range(steps), range(steps)[::-1]), strict=False)
        ran = [unrolled(x, cell, times) for cell, times in directions]
        x = concat([outputs for outputs, _ in ran], 1)
        lasts += [last for _, last in ran]
    finals = [stack(each) for each in zip(*lasts, strict=True)]
    return [reshape(x, (steps, batch, x.shape[1])), *finals]
