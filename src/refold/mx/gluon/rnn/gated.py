"""The Elman, LSTM and GRU cells."""

from collections.abc import Sequence
from typing import Any

from refold.mx.gluon.nn.basic_layers import deferred, mapping
from refold.mx.gluon.rnn.base import HybridRecurrentCell, States, Stepped
from refold.mx.recurrent.packing import GATES


class GatedCell(HybridRecurrentCell):
    """Projects its input and its first state onto all of its gates at once."""

    _mode: str
    _state_count = 1
    _activation: Any = "tanh"
    _recurrent_activation: Any = "sigmoid"

    def __init__(
        self,
        hidden_size: int,
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        i2h_bias_initializer: Any = "zeros",
        h2h_bias_initializer: Any = "zeros",
        input_size: int = 0,
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        super().__init__(prefix, params)
        self._hidden_size, self._input_size = hidden_size, input_size
        self._width = rows = hidden_size * len(GATES[self._mode])
        self.i2h_weight = deferred(self, "i2h_weight", (rows, input_size), i2h_weight_initializer)
        self.h2h_weight = deferred(self, "h2h_weight", (rows, hidden_size), h2h_weight_initializer)
        self.i2h_bias = deferred(self, "i2h_bias", (rows,), i2h_bias_initializer)
        self.h2h_bias = deferred(self, "h2h_bias", (rows,), h2h_bias_initializer)

    def _alias(self) -> str:
        return self._mode.partition("_")[0]

    def __repr__(self) -> str:
        rows, inputs = self.i2h_weight.shape
        return f"{type(self).__name__}({mapping(inputs, rows)})"

    def _expect(self, features: int) -> None:
        weight = self._reg_params["i2h_weight"]
        if len(weight.shape) == 2:  # a convolution's is known
            weight.shape = 0, features

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        shape = batch_size, self._hidden_size
        return [{"shape": shape, "__layout__": "NC"} for _ in range(self._state_count)]

    def hybrid_forward(
        self,
        F: Any,
        inputs: Any,
        states: States,
        i2h_weight: Any,
        h2h_weight: Any,
        i2h_bias: Any,
        h2h_bias: Any,
    ) -> Stepped:
        step = f"t{self._counter}_"
        i2h = self._project(F, 0, inputs, i2h_weight, i2h_bias, name=f"{step}i2h")
        h2h = self._project(F, 1, states[0], h2h_weight, h2h_bias, name=f"{step}h2h")
        next_states = self._advance(F, i2h, h2h, states, step)
        return next_states[0], next_states

    def _project(self, F: Any, side: int, *inputs: Any, name: str) -> Any:
        """Projects onto the gates. `side` is 0 for the input, and 1 for the state."""
        return F.FullyConnected(*inputs, num_hidden=self._width, name=name)

    def _advance(self, F: Any, i2h: Any, h2h: Any, states: Sequence[Any], step: str) -> States:
        """Returns the next states, from both projections. The names of new symbols begin with
        `step`."""
        raise NotImplementedError


class RNNCell(GatedCell):
    """An Elman cell: `activation` of the sum of both projections."""

    _mode = "rnn_tanh"

    def __init__(
        self, hidden_size: int, activation: Any = "tanh", *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(hidden_size, *args, **kwargs)
        self._activation = activation

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, {self._activation})"

    def _advance(self, F: Any, i2h: Any, h2h: Any, states: Sequence[Any], step: str) -> States:
        total = F.elemwise_add(i2h, h2h, name=f"{step}plus0")
        return [self._get_activation(F, total, self._activation, name=f"{step}out")]


class _WithGates(GatedCell):
    """A cell whose gates use `recurrent_activation`."""

    def __init__(
        self,
        *args: Any,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._activation, self._recurrent_activation = activation, recurrent_activation


class LSTMCell(_WithGates):
    """An LSTM cell, whose states are the hidden state and the cell state."""

    _mode, _state_count = "lstm", 2

    def _advance(self, F: Any, i2h: Any, h2h: Any, states: Sequence[Any], step: str) -> States:
        total = F.elemwise_add(i2h, h2h, name=f"{step}plus0")
        gates = F.SliceChannel(total, num_outputs=4, name=f"{step}slice")
        input_gate, forget_gate, candidate, output_gate = (
            self._get_activation(
                F, gate, self._activation if x == "c" else self._recurrent_activation, name=step + x
            )
            for x, gate in zip("ifco", gates, strict=True)
        )
        kept = F.elemwise_mul(forget_gate, states[1], name=f"{step}mul0")
        added = F.elemwise_mul(input_gate, candidate, name=f"{step}mul1")
        cell_state = F.elemwise_add(kept, added, name=f"{step}state")
        activated = self._get_activation(F, cell_state, self._activation, name=f"{step}activation0")
        return [F.elemwise_mul(output_gate, activated, name=f"{step}out"), cell_state]


class GRUCell(_WithGates):
    """A GRU cell. The reset gate applies after the state is projected, as in the layer."""

    _mode = "gru"

    def _advance(self, F: Any, i2h: Any, h2h: Any, states: Sequence[Any], step: str) -> States:
        from_input = F.SliceChannel(i2h, num_outputs=3, name=f"{step}i2h_slice")
        from_state = F.SliceChannel(h2h, num_outputs=3, name=f"{step}h2h_slice")
        reset_gate, update_gate = (
            self._get_activation(F, x + h, self._recurrent_activation, name=f"{step}{gate}_act")
            for gate, x, h in zip("rz", from_input, from_state, strict=False)
        )
        total = from_input[2] + reset_gate * from_state[2]
        candidate = self._get_activation(F, total, self._activation, name=f"{step}h_act")
        added, kept = (1 - update_gate) * candidate, update_gate * states[0]
        return [F.elemwise_add(added, kept, name=f"{step}out")]
