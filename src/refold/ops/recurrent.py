"""Elman, GRU and LSTM layers."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from refold.ir.contractions import matmul, swap_last
from refold.ir.elementwise import equal, maximum, minimum, select, tanh
from refold.ir.graph import Value
from refold.ir.scanning import Trip, scan
from refold.ir.types import require
from refold.ir.views import concat, iota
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


def _advance(mode: Mode, cell: Cell, x: Value, state: Sequence[Value], limit: Limit) -> list[Value]:
    """One step of a cell: its next state, from the last and from this step's input."""
    given = matmul(x, swap_last(cell.input_weight))
    fed_back = matmul(state[0], swap_last(cell.state_weight))
    biases = cell.input_bias, cell.state_bias
    hidden_state, *others = gated(mode, given, fed_back, biases, state, limit)
    if cell.projection is not None:
        hidden_state = matmul(hidden_state, swap_last(cell.projection))
    return [hidden_state, *others]


def gated(
    mode: Mode,
    given: Value,
    fed_back: Value,
    biases: Sequence[Value],
    state: Sequence[Value],
    limit: Limit = lambda cell_state: cell_state,
) -> list[Value]:
    """A cell's next state, from the products of its input and of its last hidden state."""
    input_bias, state_bias = biases
    if mode == "gru":
        x_reset, x_update, x_candidate = equal_parts(given + input_bias, 3, 1)
        h_reset, h_update, h_candidate = equal_parts(fed_back + state_bias, 3, 1)
        update_gate = sigmoid(x_update + h_update)
        reset_gate = sigmoid(x_reset + h_reset)
        candidate = tanh(x_candidate + reset_gate * h_candidate)
        return [(1 - update_gate) * candidate + update_gate * state[0]]
    total = given + fed_back + (input_bias + state_bias)
    if mode != "lstm":
        activation = tanh if mode == "rnn_tanh" else relu
        return [activation(total)]
    input_gate, forget_gate, candidate, output_gate = equal_parts(total, 4, 1)
    cell_state = limit(sigmoid(forget_gate) * state[-1] + sigmoid(input_gate) * tanh(candidate))
    return [sigmoid(output_gate) * tanh(cell_state), cell_state]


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

    Past the end of a sequence, its state stands still and its outputs are 0.
    """
    steps = x.shape[0]
    require(steps > 0, "data has no steps")
    firsts = zip(*[equal_parts(s, sum(map(len, layers)), 0) for s in states], strict=True)
    ends = None if lengths is None else along(clipped(lengths, 0, steps), 0, 2)

    def run(x: Value, cell: Cell, reverse: bool) -> Trip:
        def step(now: Sequence[Value], given: Sequence[Value]) -> Trip:
            after = _advance(mode, cell, given[0], now, limit)
            if ends is None:
                return Trip(after, after[:1])
            runs = given[1] < ends
            held = [select(runs, new, old) for new, old in zip(after, now, strict=True)]
            return Trip(held, [select(runs, after[0], 0)])

        sequences = [x] if ends is None else [x, iota((steps,), ends.dtype)]
        return scan(step, [drop_axis(s, 0) for s in next(firsts)], sequences, steps, reverse)

    lasts = []
    for number, cells in enumerate(layers):
        if number > 0:
            x = between(x)
        ran = [run(x, cell, reverse=at > 0) for at, cell in enumerate(cells)]
        x = concat([direction.stacked[0] for direction in ran], 2)
        lasts += [direction.carried for direction in ran]
    return [x, *[stack(each) for each in zip(*lasts, strict=True)]]
