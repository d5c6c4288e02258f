"""The fused RNN operator."""

import math
from functools import partial
from typing import NamedTuple

from refold.ir.composites import Split
from refold.ir.graph import Value
from refold.ir.types import Count, Shape, require
from refold.ir.views import reshape
from refold.mx.ops.attributes import Settings
from refold.mx.ops.registry import LoweringContext, operator
from refold.mx.ops.relations import Slots, tie_dtypes, tie_shapes
from refold.ops import sequences
from refold.ops.random import dropout
from refold.ops.recurrent import Cell, Mode, bounded, recurrent

_MOST_LAYERS = 10_000  # so that a damaged file cannot ask for endless work
_GATES = {"gru": 3, "lstm": 4, "rnn_relu": 1, "rnn_tanh": 1}


class _Piece(NamedTuple):
    """A weight or a bias in the flat vector of parameters."""

    cell: int
    field: str  # of `Cell`
    shape: Shape


def _directions(settings: Settings) -> int:
    return 2 if settings.bidirectional else 1


def _parameter_shapes(settings: Settings, features: int) -> list[_Piece]:
    """Lists the parameters in the order of the flat vector: all weights, then all biases."""
    size, projected = settings.state_size, settings.projection_size
    rows, width, directions = _GATES[settings.mode] * size, projected or size, _directions(settings)
    weights: list[_Piece] = []
    biases: list[_Piece] = []
    for cell in range(settings.num_layers * directions):
        columns = features if cell < directions else directions * width
        weights.append(_Piece(cell, "input_weight", (rows, columns)))
        weights.append(_Piece(cell, "state_weight", (rows, width)))
        if projected:
            weights.append(_Piece(cell, "projection", (width, size)))
        biases += [_Piece(cell, "input_bias", (rows,)), _Piece(cell, "state_bias", (rows,))]
    return weights + biases


def _cells(parameters: Value, layout: list[_Piece]) -> list[Cell]:
    pieces = Split(0, tuple(math.prod(piece.shape) for piece in layout)).apply(parameters)
    cells: dict[int, dict[str, Value]] = {}
    for (cell, name, shape), piece in zip(layout, pieces, strict=True):
        cells.setdefault(cell, {})[name] = reshape(piece, shape)
    return [Cell(**fields) for fields in cells.values()]


def _rnn_inputs(settings: Settings) -> list[str]:
    names = ["data", "parameters", "state"]
    if settings.mode == "lstm":
        names.append("state_cell")
    if settings.use_sequence_length:
        names.append("sequence_length")
    return names


def _rnn_outputs(settings: Settings) -> list[str]:
    if not settings.state_outputs:
        return ["output"]
    if settings.mode == "lstm":
        return ["output", "state_output", "statecell_output"]
    return ["output", "state_output"]


def _rnn_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    require(settings.num_layers <= _MOST_LAYERS, f"at most {_MOST_LAYERS} layers are allowed")
    data, parameters, *states = inputs
    lengths = [states.pop()] if settings.use_sequence_length else []
    directions, width = _directions(settings), settings.projection_size or settings.state_size
    data.learn_shape((None, None, None))
    outputs[0].learn_shape((None, None, directions * width))
    tie_shapes(data, outputs[0], but=2)
    assert data.shape
    _, batch, features = data.shape
    for state, size in zip(states, (width, settings.state_size), strict=False):
        state.learn_shape((settings.num_layers * directions, batch, size))
    for state, final in zip(states, outputs[1:], strict=False):
        tie_shapes(state, final)
    for slot in lengths:
        slot.learn_shape((batch,))
    if features is not None:
        layout = _parameter_shapes(settings, features)
        parameters.learn_shape((sum(math.prod(piece.shape) for piece in layout),))


def _rnn_dtypes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_dtypes(*(inputs[:-1] if settings.use_sequence_length else inputs), *outputs)


@operator(
    "RNN", shapes=_rnn_shapes, dtypes=_rnn_dtypes, outputs=_rnn_outputs, named_inputs=_rnn_inputs
)
def rnn(
    data: Value,
    parameters: Value,
    state: Value,
    state_cell: Value | None = None,
    sequence_length: Value | None = None,
    *,
    state_size: Count,
    num_layers: Count,
    bidirectional: bool = False,
    mode: Mode,
    p: float = 0,
    state_outputs: bool = False,
    projection_size: Count | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: bool = False,
    run: LoweringContext,
) -> list[Value]:
    require(mode == "lstm" or projection_size is None, "only an LSTM can have a projection")
    sizes = {"state_size": state_size, "projection_size": projection_size, "num_layers": num_layers}
    layout = Settings({"mode": mode, "bidirectional": bidirectional, **sizes})
    cells = _cells(parameters, _parameter_shapes(layout, data.shape[2]))
    directions = _directions(layout)

    def limit(cell_state: Value) -> Value:
        if lstm_state_clip_min is None or lstm_state_clip_max is None:
            return cell_state
        return bounded(cell_state, lstm_state_clip_min, lstm_state_clip_max, lstm_state_clip_nan)

    layers = [cells[first : first + directions] for first in range(0, len(cells), directions)]
    states = [state, state_cell] if state_cell else [state]
    between = partial(dropout, run if run.training else None, rate=p)
    if sequence_length is not None:  # or a NaN past the end would reach the weights' gradients
        data = sequences.masked(data, sequence_length, 0, 0)
    outputs = recurrent(mode, data, layers, states, sequence_length, limit, between)
    return outputs if state_outputs else outputs[:1]
