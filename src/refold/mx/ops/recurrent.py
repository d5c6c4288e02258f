"""The fused RNN operator."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from refold.ir.composites import Relu, Sigmoid, Split
from refold.ir.contractions import matmul, swap_last
from refold.ir.elementwise import equal, maximum, minimum, select, tanh
from refold.ir.graph import Value
from refold.ir.types import Shape, require
from refold.ir.views import concat, reshape
from refold.mx.ops.activations import dropout
from refold.mx.ops.attributes import Count, Settings
from refold.mx.ops.indexing import clipped
from refold.mx.ops.registry import LoweringContext, operator
from refold.mx.ops.relations import Slots, tie_dtypes, tie_shapes
from refold.mx.ops.shaping import along, squeeze
from refold.mx.ops.slicing import equal_parts, stack

_MOST_LAYERS = 10_000  # so that a damaged file cannot ask for endless work
_GATES = {"gru": 3, "lstm": 4, "rnn_relu": 1, "rnn_tanh": 1}
_sigmoid = Sigmoid()


class _Cell(NamedTuple):
    """The parameters of one direction of one layer."""

    input_weight: Value
    state_weight: Value
    input_bias: Value
    state_bias: Value
    projection: Value | None = None


def _parameter_shapes(settings: Settings, features: int) -> list[tuple[int, str, Shape]]:
    """(cell, field, shape) in the order of the flat vector: all weights, then all biases."""
    size, projected = settings.state_size, settings.projection_size
    rows, width, ways = _GATES[settings.mode] * size, projected or size, 1 + settings.bidirectional
    weights: list[tuple[int, str, Shape]] = []
    biases: list[tuple[int, str, Shape]] = []
    for cell in range(settings.num_layers * ways):
        weights.append((cell, "input_weight", (rows, features if cell < ways else ways * width)))
        weights.append((cell, "state_weight", (rows, width)))
        weights += [(cell, "projection", (width, size))] if projected else []
        biases += [(cell, "input_bias", (rows,)), (cell, "state_bias", (rows,))]
    return weights + biases


def _cells(parameters: Value, layout: list[tuple[int, str, Shape]]) -> list[_Cell]:
    pieces = Split(0, tuple(math.prod(shape) for *_, shape in layout)).apply(parameters)
    cells: dict[int, dict[str, Value]] = {}
    for (cell, name, shape), piece in zip(layout, pieces, strict=True):
        cells.setdefault(cell, {})[name] = reshape(piece, shape)
    return [_Cell(**fields) for fields in cells.values()]


def _advance(
    mode: str, cell: _Cell, given: Value, state: list[Value], limit: Callable[[Value], Value]
) -> list[Value]:
    """The next state. `given` is this step's input, already weighted."""
    fed_back = matmul(state[0], swap_last(cell.state_weight)) + cell.state_bias
    if mode == "gru":
        (x_reset, x_keep, x_new), (reset, keep, new) = (
            equal_parts(given, 3, 1),
            equal_parts(fed_back, 3, 1),
        )
        keep, new = _sigmoid(x_keep + keep), tanh(x_new + _sigmoid(x_reset + reset) * new)
        return [(1 - keep) * new + keep * state[0]]
    if mode != "lstm":
        return [(tanh if mode == "rnn_tanh" else Relu())(given + fed_back)]
    admit, keep, new, emit = equal_parts(given + fed_back, 4, 1)
    memory = limit(_sigmoid(keep) * state[1] + _sigmoid(admit) * tanh(new))
    hidden = _sigmoid(emit) * tanh(memory)
    return [matmul(hidden, swap_last(cell.projection)) if cell.projection else hidden, memory]


def _rnn_inputs(settings: Settings) -> list[str]:
    names = ["data", "parameters", "state"] + ["state_cell"] * (settings.mode == "lstm")
    return names + ["sequence_length"] * settings.use_sequence_length


def _rnn_outputs(settings: Settings) -> list[str]:
    states = ["state_output", "statecell_output"][: 1 + (settings.mode == "lstm")]
    return ["output", *(states if settings.state_outputs else ())]


def _rnn_shapes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    require(settings.num_layers <= _MOST_LAYERS, f"at most {_MOST_LAYERS} layers are allowed")
    data, parameters, *states = inputs
    lengths = [states.pop()] if settings.use_sequence_length else []
    ways, width = 1 + settings.bidirectional, settings.projection_size or settings.state_size
    data.learn_shape((None, None, None))
    outputs[0].learn_shape((None, None, ways * width))
    tie_shapes(data, outputs[0], but=2)
    assert data.shape
    _, batch, features = data.shape
    for state, size in zip(states, (width, settings.state_size), strict=False):
        state.learn_shape((settings.num_layers * ways, batch, size))
    for state, final in zip(states, outputs[1:], strict=False):
        tie_shapes(state, final)
    for slot in lengths:
        slot.learn_shape((batch,))
    if features is not None:
        layout = _parameter_shapes(settings, features)
        parameters.learn_shape((sum(math.prod(shape) for *_, shape in layout),))


def _rnn_dtypes(settings: Settings, inputs: Slots, outputs: Slots) -> None:
    tie_dtypes(*inputs[: len(inputs) - settings.use_sequence_length], *outputs)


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
    mode: Literal["gru", "lstm", "rnn_relu", "rnn_tanh"],
    p: float = 0,
    state_outputs: bool = False,
    projection_size: Count | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: bool = False,
    run: LoweringContext,
) -> list[Value]:
    """Unrolled, so that the planner can choose which steps to keep. Past the end of a sequence,
    its state stands still and its outputs are 0."""
    require(mode == "lstm" or projection_size is None, "only an LSTM can have a projection")
    require(data.shape[0] > 0, "data has no steps")
    (steps, batch, features), ways = data.shape, 1 + bidirectional
    sizes = {"state_size": state_size, "projection_size": projection_size, "num_layers": num_layers}
    layout = Settings({"mode": mode, "bidirectional": bidirectional, **sizes})
    cells = _cells(parameters, _parameter_shapes(layout, features))
    firsts = [equal_parts(x, len(cells), 0) for x in (state, state_cell) if x]
    ends = sequence_length and along(clipped(sequence_length, 0, steps), 0, 2)

    def limit(memory: Value) -> Value:
        if lstm_state_clip_min is None or lstm_state_clip_max is None:
            return memory
        inside = minimum(maximum(memory, lstm_state_clip_min), lstm_state_clip_max)
        if lstm_state_clip_nan:
            return select(equal(memory, memory), inside, lstm_state_clip_min)
        return inside

    def sweep(x: Value, number: int) -> tuple[Value, list[Value]]:
        cell, now = cells[number], [squeeze(first[number], axis=(0,)) for first in firsts]
        given = equal_parts(matmul(x, swap_last(cell.input_weight)) + cell.input_bias, steps, 0)
        emitted = {}
        for time in range(steps)[:: -1 if number % ways else 1]:
            after = _advance(mode, cell, given[time], now, limit)
            emitted[time] = select(ends > time, after[0], 0) if ends else after[0]
            pairs = zip(after, now, strict=True)
            now = [select(ends > time, new, old) for new, old in pairs] if ends else after
        return concat([emitted[time] for time in range(steps)], 0), now

    x, lasts = reshape(data, (steps * batch, features)), []
    for layer in range(num_layers):
        x = dropout(x, p=p, run=run) if layer else x
        swept = [sweep(x, layer * ways + way) for way in range(ways)]
        x = concat([outputs for outputs, _ in swept], 1)
        lasts += [last for _, last in swept]
    finals = [stack(*each) for each in zip(*lasts, strict=True)] if state_outputs else []
    return [reshape(x, (steps, batch, x.shape[1])), *finals]
