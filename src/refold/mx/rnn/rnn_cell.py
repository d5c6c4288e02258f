"""Recurrent cells, which build a graph one step at a time. Names are MXNet's, so that its
checkpoints load."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from refold.errors import Error
from refold.mx import symbol as sym
from refold.mx.initializer import LSTMBias
from refold.mx.ndarray.creation import concatenate
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.recurrent.packing import GATES
from refold.mx.recurrent.sequences import as_steps
from refold.mx.symbol.checkpoints import Params
from refold.mx.symbol.symbol import Symbol

States = list[Symbol]
Stepped = tuple[Any, States]  # the output or outputs, and the next states


class RNNParams:
    """The variables of a cell. Cells that share one share their weights."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._params: dict[str, Symbol] = {}

    def get(self, name: str, **kwargs: Any) -> Symbol:
        if (full := self._prefix + name) not in self._params:
            self._params[full] = sym.var(full, **kwargs)
        return self._params[full]


def arranged(sequence: Any, length: int, layout: str, merge: bool | None) -> Any:
    """Like `recurrent.sequences.arranged`, but merges with the operators that MXNet's `mx.rnn` puts
    in its graphs."""
    if merge is None or (merge and isinstance(sequence, Symbol)):
        return sequence
    steps, axis = as_steps(sequence, length, layout), layout.index("T")
    return sym.Concat(*[sym.expand_dims(x, axis=axis) for x in steps], dim=axis) if merge else steps


class BaseRNNCell:
    """A subclass writes `state_info` and `__call__`, which takes one step."""

    _gate_names: Sequence[str] = ()

    def __init__(self, prefix: str = "", params: RNNParams | None = None) -> None:
        self._prefix, self._params = prefix, params or RNNParams(prefix)
        self._counter = self._init_counter = -1

    def reset(self) -> None:
        """Numbers steps from 0 again, for another graph."""
        self._counter = self._init_counter = -1

    def __call__(self, inputs: Symbol, states: States) -> Stepped:
        raise Error(f"a {type(self).__name__} cannot take single steps; use unroll")

    @property
    def params(self) -> RNNParams:
        return self._params

    @property
    def state_info(self) -> list[dict[str, Any]]:
        """Returns the shape and layout of each state, with 0 for the batch size."""
        raise NotImplementedError

    @property
    def state_shape(self) -> list[Any]:
        return [info["shape"] for info in self.state_info]

    def begin_state(self, func: Callable[..., Symbol] = sym.zeros, **kwargs: Any) -> States:
        """Returns the states before the first step. `func=mx.sym.var` makes them inputs."""
        states = []
        for info in self.state_info:
            self._init_counter += 1
            name = f"{self._prefix}begin_state_{self._init_counter}"
            states.append(func(name=name, **kwargs | (info or {})))
        return states

    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
    ) -> Stepped:
        """Runs `length` steps, on a list of inputs or on one symbol with a time axis."""
        self.reset()
        steps, outputs = as_steps(inputs, length, layout), []
        states = self.begin_state() if begin_state is None else begin_state
        for step in steps:
            output, states = self(step, states)
            outputs.append(output)
        return arranged(outputs, length, layout, merge_outputs), states

    def _stacked_names(self) -> Iterator[tuple[str, list[str]]]:
        """Lists each parameter that stacks the gates, with the names of its parts."""
        for source in ("i2h", "h2h") if self._gate_names else ():
            for kind in ("weight", "bias"):
                stem = self._prefix + source
                yield f"{stem}_{kind}", [f"{stem}{gate}_{kind}" for gate in self._gate_names]

    def unpack_weights(self, args: Mapping[str, NDArray]) -> Params:
        """Returns the parameters with an array for each gate, the form in which fused and unfused
        cells agree."""
        unpacked = dict(args)
        for stacked_name, parts in self._stacked_names():
            stacked = taken(unpacked, stacked_name)
            rows = len(stacked) // len(parts)
            unpacked |= {n: stacked[i * rows : (i + 1) * rows].copy() for i, n in enumerate(parts)}
        return unpacked

    def pack_weights(self, args: Mapping[str, NDArray]) -> Params:
        """Undoes `unpack_weights`."""
        packed = dict(args)
        for stacked_name, parts in self._stacked_names():
            packed[stacked_name] = concatenate([taken(packed, name) for name in parts])
        return packed


def taken(params: Params, name: str) -> NDArray:
    if name not in params:
        raise Error(f"the cell's parameter {name!r} is not among those given")
    return params.pop(name)


class GatedCell(BaseRNNCell):
    """Projects its input and its first state onto all of its gates at once."""

    _state_count = 1
    _layout = "NC"
    _activation: Any = "tanh"

    def __init__(
        self, num_hidden: int, prefix: str, params: RNNParams | None, **initializers: Any
    ) -> None:
        super().__init__(prefix, params)
        self._num_hidden, self._state_sizes = num_hidden, [num_hidden]
        self._weights = {
            source: [
                self.params.get(name, init=initializers.get(name))
                for name in (f"{source}_weight", f"{source}_bias")
            ]
            for source in ("i2h", "h2h")
        }

    @property
    def state_info(self) -> list[dict[str, Any]]:
        shape = (0, *self._state_sizes)
        return [{"shape": shape, "__layout__": self._layout} for _ in range(self._state_count)]

    def _layer(self, source: str, x: Symbol, width: int, name: str) -> Any:
        return sym.FullyConnected(x, *self._weights[source], num_hidden=width, name=name)

    def _gates(self, stacked: Symbol, name: str) -> Any:
        axis = {} if self._layout[1] == "C" else {"axis": self._layout.index("C")}
        return sym.SliceChannel(stacked, num_outputs=len(self._gate_names), name=name, **axis)

    def _project(self, inputs: Symbol, states: States) -> tuple[str, Symbol, Symbol]:
        """Returns the prefix of this step's names, and both projections."""
        self._counter += 1
        step, width = f"{self._prefix}t{self._counter}_", self._num_hidden * len(self._gate_names)
        i2h, h2h = (
            self._layer(source, x, width, step + source)
            for source, x in (("i2h", inputs), ("h2h", states[0]))
        )
        return step, i2h, h2h


def _activated(x: Symbol, activation: Any, name: str | None) -> Any:
    if callable(activation):
        return activation(x, name=name)
    return sym.Activation(x, act_type=activation, name=name)


class RNNCell(GatedCell):
    """An Elman cell. `activation` is a name or a function."""

    _gate_names = GATES["rnn_tanh"]

    def __init__(
        self,
        num_hidden: int,
        activation: Any = "tanh",
        prefix: str = "rnn_",
        params: RNNParams | None = None,
    ) -> None:
        super().__init__(num_hidden, prefix, params)
        self._activation = activation

    def __call__(self, inputs: Symbol, states: States) -> Stepped:
        step, i2h, h2h = self._project(inputs, states)
        output = _activated(i2h + h2h, self._activation, f"{step}out")
        return output, [output]


class LSTMCell(GatedCell):
    """An LSTM cell, whose states are the hidden state and the cell state."""

    _gate_names, _state_count = GATES["lstm"], 2

    def __init__(
        self,
        num_hidden: int,
        prefix: str = "lstm_",
        params: RNNParams | None = None,
        forget_bias: float = 1.0,
    ) -> None:
        super().__init__(num_hidden, prefix, params, i2h_bias=LSTMBias(forget_bias))

    def __call__(self, inputs: Symbol, states: States) -> Stepped:
        step, i2h, h2h = self._project(inputs, states)
        gates = self._gates(i2h + h2h, f"{step}slice")
        input_gate, forget_gate, candidate, output_gate = (
            _activated(gate, self._activation if letter == "c" else "sigmoid", step + letter)
            for letter, gate in zip("ifco", gates, strict=True)
        )
        cell_state = sym.elemwise_add(
            forget_gate * states[1], input_gate * candidate, name=f"{step}state"
        )
        output = sym.elemwise_mul(
            output_gate, _activated(cell_state, self._activation, None), name=f"{step}out"
        )
        return output, [output, cell_state]


class GRUCell(GatedCell):
    """A GRU cell. The reset gate applies after the state is projected, as in the fused operator."""

    _gate_names = GATES["gru"]

    def __init__(
        self, num_hidden: int, prefix: str = "gru_", params: RNNParams | None = None
    ) -> None:
        super().__init__(num_hidden, prefix, params)

    def __call__(self, inputs: Symbol, states: States) -> Stepped:
        step, i2h, h2h = self._project(inputs, states)
        from_input = self._gates(i2h, f"{step}_i2h_slice")
        from_state = self._gates(h2h, f"{step}_h2h_slice")
        reset_gate = _activated(from_input[0] + from_state[0], "sigmoid", f"{step}_r_act")
        update_gate = _activated(from_input[1] + from_state[1], "sigmoid", f"{step}_z_act")
        candidate = _activated(
            from_input[2] + reset_gate * from_state[2], self._activation, f"{step}_h_act"
        )
        output = sym.elemwise_add(
            (1.0 - update_gate) * candidate, update_gate * states[0], name=f"{step}out"
        )
        return output, [output]
