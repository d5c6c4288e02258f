"""Layers that run the operator `RNN` over an entire sequence."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

from refold.ir.types import Shape
from refold.mx import ndarray, symbol
from refold.mx.calls.operands import Operand
from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.compat.messages import require_known, require_one_of
from refold.mx.gluon.block import HybridBlock
from refold.mx.gluon.nn.basic_layers import deferred, mapping
from refold.mx.gluon.parameter import Parameter
from refold.mx.gluon.parameter.base import fill
from refold.mx.gluon.rnn.base import RecurrentCell, States, first_state
from refold.mx.gluon.rnn.compound import BidirectionalCell, DropoutCell, HybridSequentialRNNCell
from refold.mx.gluon.rnn.gated import GRUCell, LSTMCell, RNNCell
from refold.mx.gluon.rnn.lengths import Lengths
from refold.mx.graph.nodes import Net, names_of
from refold.mx.imperative.links import linked
from refold.mx.imperative.modes import modes
from refold.mx.imperative.planned import inputs_of
from refold.mx.initializer import InitDesc
from refold.mx.ndarray.conversion import as_chosen, as_numpy, has_numpy
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.recurrent.packing import GATES
from refold.mx.recurrent.sequences import turned
from refold.settings import current_options

__all__ = ["GRU", "LSTM", "RNN"]

LONGEST_PIECE = 256  # steps; what is left over goes in smaller powers of two


class _RNNLayer(HybridBlock):
    """`layer(x)` gives the outputs, and `layer(x, states)` the last states too. In Gluon 2, all its
    weights and biases lie in one parameter, `rnn_param`."""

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
        self._lengths = Lengths()
        self._initializers = {
            "i2h_weight": i2h_weight_initializer,
            "h2h_weight": h2h_weight_initializer,
            "i2h_bias": i2h_bias_initializer,
            "h2h_bias": h2h_bias_initializer,
            "h2r_weight": h2r_weight_initializer,
        }
        if self._is_numpy:
            size = sum(map(math.prod, self._layout_of(input_size).values())) if input_size else 0
            self.rnn_param = deferred(self, "rnn_param", (size,), self._fill_parts, dtype=dtype)
            return
        for name, shape in self._parts(input_size).items():
            init = self._initializers[name.partition("_")[2]]
            setattr(self, name, deferred(self, name, shape, init, dtype=dtype))

    def _parts(self, input_size: int) -> dict[str, Shape]:
        """Returns the shape of each weight and bias, cell by cell."""
        rows = len(GATES[self._mode]) * self._hidden_size
        width, shapes = self._projection_size or self._hidden_size, dict[str, Shape]()
        for layer, cell in self._cells():
            shapes[f"{cell}i2h_weight"] = rows, width * self._dir if layer else input_size
            shapes[f"{cell}h2h_weight"] = rows, width
            shapes[f"{cell}i2h_bias"] = shapes[f"{cell}h2h_bias"] = (rows,)
            if self._projection_size:
                shapes[f"{cell}h2r_weight"] = width, self._hidden_size
        return shapes

    def _layout_of(self, input_size: int) -> dict[str, Shape]:
        """Returns the parts in the order that the operator takes them, and `rnn_param` has them."""
        return dict(sorted(self._parts(input_size).items(), key=lambda x: x[0].endswith("bias")))

    @property
    def _features(self) -> int:
        """The size of each input, or 0 while it is not known."""
        if "rnn_param" not in self._reg_params:
            return int(max(self._reg_params["l0_i2h_weight"].shape[1], 0))
        none, one = (sum(map(math.prod, self._parts(count).values())) for count in (0, 1))
        return int(max((self.rnn_param.shape[0] - none) // (one - none), 0))

    def _unpacked(self, packed: Any) -> dict[str, Any]:
        """Returns each part of `rnn_param`, as a flat array."""
        layout = self._layout_of(self._features)
        ends = list(accumulate(map(math.prod, layout.values())))
        return dict(zip(layout, packed.split_v2(tuple(ends[:-1])), strict=True))

    def _fill_parts(self, name: InitDesc, packed: NDArray) -> None:
        """Initializes each part of `rnn_param` as it would be if it were a parameter."""
        start = 0
        for part, shape in self._layout_of(self._features).items():
            values = as_chosen(ndarray.zeros(shape, dtype=packed.dtype))
            init = self._initializers[part.partition("_")[2]]
            fill(values, self.prefix + part, init, name.global_init)
            packed[start : (start := start + values.size)] = values._values.ravel()

    def infer_shape(self, *args: Any) -> None:
        if "rnn_param" not in self._reg_params:
            return super().infer_shape(*args)
        self.rnn_param.shape = (sum(map(math.prod, self._parts(args[0].shape[2]).values())),)
        return None

    def _cells(self) -> Iterator[tuple[int, str]]:
        """Yields, for each direction of each layer, the layer's number and the prefix of its
        parameters' names."""
        for layer in range(self._num_layers):
            yield from ((layer, f"{direction}{layer}_") for direction in "lr"[: self._dir])

    def __repr__(self) -> str:
        parts = [
            mapping(self._features, self._hidden_size),
            self._layout,
        ]
        if self._num_layers != 1:
            parts.append(f"num_layers={self._num_layers}")
        if self._dropout != 0:
            parts.append(f"dropout={self._dropout}")
        if self._dir == 2:
            parts.append("bidirectional")
        return f"{type(self).__name__}({', '.join(parts)})"

    def _saved_paths(self, prefix: str) -> dict[str, str]:
        """Returns each part's path in a stack of cells, by which Gluon 1 saves it."""
        return {
            name: f"{prefix}_unfused.{name[1:].partition('_')[0]}."
            + f"{name[0]}_cell." * (self._dir - 1)
            + name.partition("_")[2]
            for name in self._layout_of(0)
        }

    def _collect_params_with_prefix(self, prefix: str = "") -> dict[str, Parameter]:
        found, path = super()._collect_params_with_prefix(prefix), f"{prefix}.".lstrip(".")
        if "rnn_param" not in self._reg_params:
            saved = self._saved_paths(path)
            for name in self._parts(0):
                found[saved[name]] = found.pop(path + name)
        return found

    def _adapt_saved(self, arrays: dict[str, NDArray], path: str) -> None:
        saved = list(self._saved_paths(path).values())
        if "rnn_param" in self._reg_params and all(name in arrays for name in saved):
            flat = [arrays.pop(name).as_nd_ndarray().reshape(-1) for name in saved]
            arrays[f"{path}rnn_param"] = ndarray.concat(*flat, dim=0)

    def _unfuse(self) -> HybridSequentialRNNCell:
        """Returns a stack of cells on the same parameters."""
        if "rnn_param" in self._reg_params:
            raise FailedCheck("a layer of Gluon 2 has one parameter, which cells cannot share")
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
        return [first_state(func, f"{self.prefix}h0_{n}", info | kwargs) for n, info in described]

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
            zeros = self.begin_state(batch_size, ctx=inputs.context, dtype=inputs.dtype)
            return as_numpy(zeros) if has_numpy(inputs) else zeros
        expected = [info["shape"] for info in self.state_info(batch_size)]
        if (found := [getattr(x, "shape", x) for x in _listed(states)]) != expected:
            raise InvalidValue(f"the states of {self.name!r} have shapes {expected}, not {found}")
        return states

    def hybrid_forward(
        self, F: Any, inputs: Any, states: States, sequence_length: Any = None, **own: Any
    ) -> Any:
        given = [inputs, *states, *([] if sequence_length is None else [sequence_length])]
        if F is symbol or modes.trace:
            outputs, *last = self._whole(F, given, own)
        elif results := self._planned(given, own):
            outputs, *last = results
        else:
            x = self._time_first(F, inputs)
            outputs, *last = self._cell_by_cell(x, own, states, sequence_length)
            outputs = self._time_first(F, outputs)
        return outputs if self.skip_states else (outputs, last)

    def _time_first(self, F: Any, x: Any) -> Any:
        return x if self._layout == "TNC" else F.swapaxes(x, 0, 1)

    def _whole(self, F: Any, given: Sequence[Any], own: Mapping[str, Any]) -> list[Any]:
        """Runs all layers as one operator. `given` has the inputs, the states and any lengths."""
        x, *states = given
        lengths = states.pop() if self._use_sequence_length else None
        shape = {"num_layers": self._num_layers, "bidirectional": self._dir == 2}
        x = self._time_first(F, x)
        packed = own["rnn_param"] if "rnn_param" in own else self._packed(F, own, "")
        outputs, *last = self._run(F, x, packed, states, lengths, **shape)
        return [self._time_first(F, outputs), *last]

    def _planned(self, given: Sequence[NDArray], own: Mapping[str, NDArray]) -> list[Any] | None:
        """Runs the whole layer as a planned step, if sequences of this shape have earned one."""
        x = given[0]
        work = x.size // max(x.shape[2], 1) * sum(weight.size for weight in own.values())
        if not self._lengths.earns_a_plan(x.shape, work):
            return None

        def net() -> Net:
            inputs = [symbol.var(str(at)) for at in range(len(given))]
            weights = {name: symbol.var(name) for name in own}
            return Net(y._only_output() for y in self._whole(symbol, inputs, weights))

        planned = self._lengths.planned((self._dropout, *self._clipping.values()), net)
        arrays = {str(at): x for at, x in enumerate(given)} | dict(own)
        names = names_of(inputs_of(planned.net))
        weights = [at for at, name in enumerate(names) if name in own]
        inputs = [arrays[name]._tracked for name in names]
        return [NDArray(*y) for y in planned(inputs, x.context, current_options(), weights)]

    def _packed(self, F: Any, own: Mapping[str, Any], cell: str) -> Any:
        """Returns the parts whose names begin with `cell`, as the operator takes them."""
        flat = [own[name].reshape((-1,)) for name in self._layout_of(0) if name.startswith(cell)]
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
        own = self._unpacked(own["rnn_param"]) if "rnn_param" in own else own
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
