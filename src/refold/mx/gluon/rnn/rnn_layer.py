"""Layers that run the operator `RNN` over an entire sequence."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from refold.mx import ndarray, symbol
from refold.mx.calls.operands import Operand
from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.compat.messages import require_known, require_one_of
from refold.mx.gluon.block import HybridBlock
from refold.mx.gluon.nn.basic_layers import deferred, mapping
from refold.mx.gluon.parameter import Parameter
from refold.mx.gluon.rnn.base import RecurrentCell, States
from refold.mx.gluon.rnn.compound import BidirectionalCell, DropoutCell, HybridSequentialRNNCell
from refold.mx.gluon.rnn.gated import GRUCell, LSTMCell, RNNCell
from refold.mx.imperative.links import linked
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.recurrent.packing import GATES
from refold.mx.recurrent.sequences import turned

__all__ = ["GRU", "LSTM", "RNN"]

LONGEST_PIECE = 256  # steps; what is left over goes in smaller powers of two


class _RNNLayer(HybridBlock):
    """`layer(x)` gives the outputs, and `layer(x, states)` the last states too."""

    def __init__(
        self,
        mode: str,
        hidden_size: int,
        num_layers: int = 1,
        layout: str = "TNC",
        dropout: float = 0,
        bidirectional: bool = False,
        input_size: int = 0,
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        i2h_bias_initializer: Any = "zeros",
        h2h_bias_initializer: Any = "zeros",
        projection_size: int | None = None,
        h2r_weight_initializer: Any = None,
        state_clip_min: float | None = None,
        state_clip_max: float | None = None,
        state_clip_nan: bool = False,
        dtype: Any = "float32",
        use_sequence_length: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_known([mode], GATES, "RNN mode")
        require_one_of(layout, ("TNC", "NTC"), "layout", FailedCheck)
        self._mode, self._hidden_size, self._num_layers = mode, hidden_size, num_layers
        self._layout, self._dropout, self._dir = layout, dropout, 1 + bool(bidirectional)
        self._input_size, self._projection_size = input_size, projection_size or None
        self._dtype, self._use_sequence_length = dtype, use_sequence_length
        self._clipping = {
            "lstm_state_clip_min": state_clip_min,
            "lstm_state_clip_max": state_clip_max,
            "lstm_state_clip_nan": state_clip_nan,
        }
        self.skip_states: bool | None = None  # whether its last call was given none
        rows, width = len(GATES[mode]) * hidden_size, projection_size or hidden_size
        for layer, cell in self._cells():
            below = width * self._dir if layer else input_size
            parts = {
                "i2h_weight": ((rows, below), i2h_weight_initializer),
                "h2h_weight": ((rows, width), h2h_weight_initializer),
                "i2h_bias": ((rows,), i2h_bias_initializer),
                "h2h_bias": ((rows,), h2h_bias_initializer),
            }
            if projection_size:
                parts["h2r_weight"] = (width, hidden_size), h2r_weight_initializer
            for part, (shape, init) in parts.items():
                setattr(self, cell + part, deferred(self, cell + part, shape, init, dtype=dtype))

    def _cells(self) -> Iterator[tuple[int, str]]:
        """Yields, for each direction of each layer, the layer's number and the prefix of its
        parameters' names."""
        for layer in range(self._num_layers):
            yield from ((layer, f"{direction}{layer}_") for direction in "lr"[: self._dir])

    def __repr__(self) -> str:
        parts = [
            mapping(self._reg_params["l0_i2h_weight"].shape[1], self._hidden_size),
            self._layout,
        ]
        if self._num_layers != 1:
            parts.append(f"num_layers={self._num_layers}")
        if self._dropout != 0:
            parts.append(f"dropout={self._dropout}")
        if self._dir == 2:
            parts.append("bidirectional")
        return f"{type(self).__name__}({', '.join(parts)})"

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Parameter]:
        """Returns the parameters by the paths that they would have in a stack of cells, as in
        MXNet's files."""
        stem, found = f"{prefix}._unfused".lstrip("."), super()._collect_params_with_prefix(prefix)
        for layer, cell in self._cells():
            path = f"{stem}.{layer}." + f"{cell[0]}_cell." * (self._dir - 1)
            for key in (key for key in self._reg_params if key.startswith(cell)):
                found[path + key.removeprefix(cell)] = found.pop(f"{prefix}.{key}".lstrip("."))
        return found

    def _unfuse(self) -> HybridSequentialRNNCell:
        """Returns a stack of cells on the same parameters."""
        if self._projection_size or any(self._clipping.values()):
            raise FailedCheck("no cell has a projection or clips its state")

        def cell(name: str) -> RecurrentCell:
            own: Any = {"prefix": name, "i2h_bias_initializer": None, "h2h_bias_initializer": None}
            if self._mode.startswith("rnn_"):
                return RNNCell(self._hidden_size, self._mode.removeprefix("rnn_"), **own)
            return (LSTMCell if self._mode == "lstm" else GRUCell)(self._hidden_size, **own)

        stack = HybridSequentialRNNCell(prefix=self.prefix, params=self.params)
        with stack.name_scope():
            for layer in range(self._num_layers):
                if layer and self._dropout:
                    stack.add(DropoutCell(self._dropout))
                left, *right = (cell(name) for at, name in self._cells() if at == layer)
                stack.add(BidirectionalCell(left, right[0]) if right else left)
        return stack

    def cast(self, dtype: Any) -> None:
        super().cast(dtype)
        self._dtype = dtype

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        widths = [self._projection_size or self._hidden_size]
        if self._mode == "lstm":
            widths.append(self._hidden_size)
        rows = self._num_layers * self._dir, batch_size
        return [{"shape": (*rows, n), "__layout__": "LNC", "dtype": self._dtype} for n in widths]

    def begin_state(
        self, batch_size: int = 0, func: Callable[..., Any] = ndarray.zeros, **kwargs: Any
    ) -> States:
        """Returns the states before the first step. `func` makes each, and gets the keywords
        too."""
        described = enumerate(self.state_info(batch_size))
        return [func(name=f"{self.prefix}h0_{n}", **info | kwargs) for n, info in described]

    def __call__(self, inputs: Any, states: Any = None, sequence_length: Any = None) -> Any:
        if self.skip_states != (states is None):  # which changes what the graph gives
            self.skip_states = states is None
            self._clear_cached_op()
        if isinstance(inputs, NDArray):
            states = self._suited(inputs, states)
        elif states is None:
            states = self.begin_state(0, symbol.zeros)
        if self._use_sequence_length and sequence_length is None:
            raise InvalidValue(f"{self.name!r} was made to take a sequence_length")
        lengths = [sequence_length] if self._use_sequence_length else []
        return super().__call__(inputs, _listed(states), *lengths)

    def _suited(self, inputs: NDArray, states: Any) -> Any:
        if inputs.ndim != 3:
            raise InvalidValue(f"{self.name!r} takes {self._layout}, not shape {inputs.shape}")
        batch_size = inputs.shape[self._layout.index("N")]
        if states is None:
            return self.begin_state(batch_size, ctx=inputs.context, dtype=inputs.dtype)
        expected = [info["shape"] for info in self.state_info(batch_size)]
        if (found := [getattr(x, "shape", x) for x in _listed(states)]) != expected:
            raise InvalidValue(f"the states of {self.name!r} have shapes {expected}, not {found}")
        return states

    def hybrid_forward(
        self, F: Any, inputs: Any, states: States, sequence_length: Any = None, **own: Any
    ) -> Any:
        def time_first(x: Any) -> Any:
            return x if self._layout == "TNC" else F.swapaxes(x, 0, 1)

        x = time_first(inputs)
        if F is ndarray:
            outputs, *last = self._cell_by_cell(x, own, states, sequence_length)
        else:
            shape = {"num_layers": self._num_layers, "bidirectional": self._dir == 2}
            packed = self._packed(F, own, "")
            outputs, *last = self._run(F, x, packed, states, sequence_length, **shape)
        return time_first(outputs) if self.skip_states else (time_first(outputs), last)

    def _packed(self, F: Any, own: Mapping[str, Any], cell: str) -> Any:
        """Returns the parameters whose names begin with `cell`, as the operator takes them."""
        names = sorted(self._reg_params, key=lambda name: name.endswith("bias"))
        flat = [own[name].reshape((-1,)) for name in names if name.startswith(cell)]
        return F._internal._rnn_param_concat(*flat, dim=0)

    def _run(self, F: Any, x: Any, packed: Any, states: States, lengths: Any, **shape: Any) -> Any:
        return F.RNN(
            x,
            packed,
            *states,
            **({} if lengths is None else {"sequence_length": lengths}),
            state_size=self._hidden_size,
            **shape,
            mode=self._mode,
            p=self._dropout,
            state_outputs=True,
            projection_size=self._projection_size,
            use_sequence_length=lengths is not None,
            **self._clipping,
        )

    def _cell_by_cell(self, x: Any, own: Mapping[str, Any], states: States, lengths: Any) -> Any:
        """Computes what the operator `RNN` does, one cell at a time and in pieces of a few fixed
        lengths. The operator itself would be planned anew for each length of sequence."""
        lasts: list[States] = []
        for layer, cells in groupby(self._cells(), key=lambda cell: cell[0]):
            if layer and self._dropout:
                x = ndarray.Dropout(x, p=self._dropout)
            by_direction = []
            for _, cell in cells:
                is_backwards = cell.startswith("r")
                first = [state[len(lasts) : len(lasts) + 1] for state in states]
                packed = self._packed(ndarray, own, cell)
                read = turned(x, lengths) if is_backwards else x
                outputs, last = self._in_pieces(read, packed, first, lengths)
                by_direction.append(turned(outputs, lengths) if is_backwards else outputs)
                lasts.append(last)
            x = _joined(by_direction, axis=2)
        results = x, *[_joined(each, axis=0) for each in zip(*lasts, strict=True)]
        # A backward pass through the outputs frees the states too, as it does for the operator.
        return [NDArray(*y) for y in linked([y._tracked for y in results])]

    def _in_pieces(self, x: Any, packed: Any, states: States, lengths: Any) -> tuple[Any, States]:
        starts, outputs = [0], []
        while left := len(x) - starts[-1]:
            starts.append(starts[-1] + min(LONGEST_PIECE, 1 << left.bit_length() - 1))
        pieces = x.split_v2(tuple(starts[1:-1])) if len(starts) > 2 else [x]
        for start, piece in zip(starts, pieces, strict=False):
            rest = None if lengths is None else ndarray.maximum(lengths, start) - start
            output, *states = self._run(ndarray, piece, packed, states, rest, num_layers=1)
            outputs.append(output)
        return _joined(outputs, axis=0), states


def _joined(parts: Sequence[Any], axis: int) -> Any:
    return ndarray.concat(*parts, dim=axis) if len(parts) > 1 else parts[0]


def _listed(states: Any) -> States:
    return [states] if isinstance(states, Operand) else list(states)


class RNN(_RNNLayer):
    """Elman layers, with "relu" or "tanh"."""

    def __init__(
        self,
        hidden_size: int,
        num_layers: int = 1,
        activation: str = "relu",
        layout: str = "TNC",
        dropout: float = 0,
        bidirectional: bool = False,
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        i2h_bias_initializer: Any = "zeros",
        h2h_bias_initializer: Any = "zeros",
        input_size: int = 0,
        dtype: Any = "float32",
        **kwargs: Any,
    ) -> None:
        sizes = hidden_size, num_layers, layout, dropout, bidirectional, input_size
        weights = i2h_weight_initializer, h2h_weight_initializer
        biases = i2h_bias_initializer, h2h_bias_initializer
        super().__init__(f"rnn_{activation}", *sizes, *weights, *biases, dtype=dtype, **kwargs)


class LSTM(_RNNLayer):
    """LSTM layers, whose states are the hidden state and the cell state."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("lstm", *args, **kwargs)


class GRU(_RNNLayer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("gru", *args, **kwargs)
