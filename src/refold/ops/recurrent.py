"""Plain, GRU and LSTM layers."""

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
    """The next state. `given` is this step's input, already weighted."""
    fed_back = matmul(state[0], swap_last(cell.state_weight)) + cell.state_bias
    if mode == "gru":
        (x_reset, x_keep, x_new), (reset, keep, new) = (
            equal_parts(given, 3, 1),
            equal_parts(fed_back, 3, 1),
        )
        keep, new = sigmoid(x_keep + keep), tanh(x_new + sigmoid(x_reset + reset) * new)
        return [(1 - keep) * new + keep * state[0]]
    if mode != "lstm":
        return [(tanh if mode == "rnn_tanh" else relu)(given + fed_back)]
    admit, keep, new, emit = equal_parts(given + fed_back, 4, 1)
    memory = limit(sigmoid(keep) * state[1] + sigmoid(admit) * tanh(new))
    hidden = sigmoid(emit) * tanh(memory)
    return [matmul(hidden, swap_last(cell.projection)) if cell.projection else hidden, memory]


def bounded(memory: Value, low: float, high: float, catches_nan: bool) -> Value:
    inside = minimum(maximum(memory, low), high)
    return select(equal(memory, memory), inside, low) if catches_nan else inside


def recurrent(
    mode: Mode,
    x: Value,
    layers: Sequence[Sequence[Cell]],
    states: Sequence[Value],
    lengths: Value | None = None,
    limit: Limit = lambda memory: memory,
    between: Callable[[Value], Value] = lambda x: x,
) -> list[Value]:
    """The outputs and the last states for [time, batch, features]. A layer's second cell runs
    backwards. Each state has a slice for each cell. `limit` applies to an LSTM's memory.

    It is unrolled, so that the planner can choose which steps to keep. Past the end of a sequence,
    its state stands still and its outputs are 0.
    """
    steps, batch, features = x.shape
    require(steps > 0, "data has no steps")
    firsts = zip(*[equal_parts(s, sum(map(len, layers)), 0) for s in states], strict=True)
    ends = lengths and along(clipped(lengths, 0, steps), 0, 2)

    def unrolled(x: Value, cell: Cell, times: range) -> tuple[Value, list[Value]]:
        now = [drop_axis(first, 0) for first in next(firsts)]
        given = equal_parts(matmul(x, swap_last(cell.input_weight)) + cell.input_bias, steps, 0)
        emitted = {}
        for time in times:
            after = _advance(mode, cell, given[time], now, limit)
            emitted[time] = select(ends > time, after[0], 0) if ends else after[0]
            pairs = zip(after, now, strict=True)
            now = [select(ends > time, new, old) for new, old in pairs] if ends else after
        return concat([emitted[time] for time in range(steps)], 0), now

    x, lasts = reshape(x, (steps * batch, features)), []
    for number, cells in enumerate(layers):
        x = between(x) if number else x
        ways = zip(cells, (range(steps), range(steps)[::-1]), strict=False)
        ran = [unrolled(x, cell, times) for cell, times in ways]
        x = concat([outputs for outputs, _ in ran], 1)
        lasts += [last for _, last in ran]
    finals = [stack(each) for each in zip(*lasts, strict=True)]
    return [reshape(x, (steps, batch, x.shape[1])), *finals]
