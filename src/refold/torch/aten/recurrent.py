"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, on padded and on packed sequences."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from refold.ir.dtypes import INT64
from refold.ir.elementwise import cast, select
from refold.ir.graph import Value
from refold.ir.indexing import Scatter, take
from refold.ir.reductions import reduce_sum
from refold.ir.scans import RunningSum
from refold.ir.views import full, iota, move_axis, reshape
from refold.ops.random import dropout
from refold.ops.recurrent import Cell, Mode, gated, recurrent
from refold.torch.aten.table import Call, lowers
from refold.torch.faults import Fault

MODES: tuple[Mode, ...] = "lstm", "gru", "rnn_tanh", "rnn_relu"


def _layers(
    mode: Mode,
    call: Call,
    x: Value,
    lengths: Value | None,
    states: Any,
    weights: Sequence[Value],
    has_biases: bool,
    depth: int,
    rate: float,
    training: bool,
    bidirectional: bool,
) -> list[Value]:
    """Runs all layers on [time, batch, features]."""
    directions = 2 if bidirectional else 1
    cells, each = [], len(weights) // (depth * directions)
    for first in range(0, len(weights), each):
        own = list(weights[first : first + each])
        if not has_biases:
            own[2:2] = [full(own[0].shape[:1], 0, x.dtype)] * 2
        cells.append(Cell(*own))
    layers = [cells[first : first + directions] for first in range(0, len(cells), directions)]
    between = partial(dropout, call.capture.random if training else None, rate=rate)
    states = states if mode == "lstm" else [states]
    return recurrent(mode, x, layers, states, lengths, between=between)


def _padded(mode: Mode, call: Call, x: Value, *arguments: Any) -> list[Value]:
    *others, batch_first = arguments
    y, *lasts = _layers(mode, call, move_axis(x, batch_first, 0), None, *others)
    return [move_axis(y, 0, batch_first), *lasts]


def _packed(mode: Mode, call: Call, rows: Value, sizes: Value, states: Any, *others: Any) -> Any:
    """The rows of each step follow those of the last, and `sizes` counts them. Sequences that go on
    for longer come first."""
    steps, batch = sizes.size, (states[0] if mode == "lstm" else states).shape[1]
    sizes, sequence = reshape(sizes, (steps, 1)), iota((1, batch), INT64)
    ends, is_row = RunningSum(0)(sizes), sequence < sizes
    is_wrong = (sizes > batch) | (ends > rows.shape[0])
    call.capture.fail_if(is_wrong, Fault("batch_sizes does not match the data and the states"))
    row = select(is_row, ends - sizes + sequence, 0)
    x = select(reshape(is_row, (steps, batch, 1)), take(rows, row, 0), 0)
    lengths = reduce_sum(cast(is_row, INT64), [0])
    y, *lasts = _layers(mode, call, x, lengths, states, *others)
    places = select(is_row, iota((steps, batch), INT64), 0)
    place = Scatter(0, rows.shape[0])(*[reshape(x, (steps * batch,)) for x in (places, row)])
    return [take(reshape(y, (steps * batch, y.shape[2])), place, 0), *lasts]


def _fused_cell(
    mode: Mode, call: Call, given: Value, fed_back: Value, state: Value, *biases: Value | None
) -> list[Value]:
    """What `LSTMCell` and `GRUCell` call on CUDA. Only its own gradient reads its last result."""
    zero = full((), 0, call.dtype)
    states = gated(mode, given, fed_back, [bias or zero for bias in biases], [state])
    return [*states, full(call.results[-1].shape, 0, call.dtype)]


lowers("_thnn_fused_lstm_cell")(partial(_fused_cell, "lstm"))
lowers("_thnn_fused_gru_cell")(partial(_fused_cell, "gru"))


# PyTorch's own kernels for the meta device take every step, and cannot read the sizes of a packed
# sequence. These rules have them check a single step.


def _padded_shapes(op: Any, x: torch.Tensor, *arguments: Any) -> Any:
    time = 1 if arguments[-1] else 0
    if x.ndim != 3 or not x.shape[time]:
        return op(x, *arguments)
    y, *lasts = op(x.narrow(time, 0, 1), *arguments)
    y = y.new_empty(x.shape[time], x.shape[1 - time], y.shape[2])
    return y.transpose(0, time), *lasts


def _packed_shapes(op: Any, rows: torch.Tensor, _: torch.Tensor, states: Any, *others: Any) -> Any:
    batch = (states if isinstance(states, torch.Tensor) else states[0]).shape[1]
    y, *lasts = op(rows.new_empty(1, batch, *rows.shape[1:]), states, *others, False)
    return y.new_empty(len(rows), y.shape[2]), *lasts


def _fused_cell_shapes(count: int, given: Any, _: Any, state: torch.Tensor, *biases: Any) -> Any:
    """PyTorch has none for a GRU, and that for an LSTM needs biases."""
    return *[state.new_empty(state.shape) for _ in range(count)], given.new_empty(given.shape)


SHAPE_RULES: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._thnn_fused_gru_cell.default: partial(_fused_cell_shapes, 1),
    torch.ops.aten._thnn_fused_lstm_cell.default: partial(_fused_cell_shapes, 2),
}

for _mode in MODES:
    _overloads = getattr(torch.ops.aten, _mode)
    lowers(f"{_mode}.input", takes_16_bits=True)(partial(_padded, _mode))
    lowers(f"{_mode}.data", takes_16_bits=True)(partial(_packed, _mode))
    SHAPE_RULES[_overloads.input] = partial(_padded_shapes, _overloads.input)
    SHAPE_RULES[_overloads.data] = partial(_packed_shapes, _overloads.input)
