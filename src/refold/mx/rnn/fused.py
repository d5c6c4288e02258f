"""A stack of recurrent layers as one operator."""

from collections.abc import Mapping
from typing import Any

from refold.mx import symbol as sym
from refold.mx.initializer import FusedRNN
from refold.mx.ndarray.creation import zeros
from refold.mx.ndarray.ndarray import NDArray, require_like
from refold.mx.recurrent.packing import Packing
from refold.mx.rnn.compound import BidirectionalCell, DropoutCell, SequentialRNNCell
from refold.mx.rnn.rnn_cell import (
    BaseRNNCell,
    GRUCell,
    LSTMCell,
    RNNCell,
    RNNParams,
    States,
    Stepped,
    arranged,
    taken,
)
from refold.mx.symbol.checkpoints import Params
from refold.mx.symbol.symbol import Symbol


class FusedRNNCell(BaseRNNCell):
    """Recurrent layers that run as one operator. `mode` is "rnn_relu", "rnn_tanh", "lstm" or "gru".
    It can only be unrolled."""

    def __init__(
        self,
        num_hidden: int,
        num_layers: int = 1,
        mode: str = "lstm",
        bidirectional: bool = False,
        dropout: float = 0.0,
        get_next_state: bool = False,
        forget_bias: float = 1.0,
        prefix: str | None = None,
        params: RNNParams | None = None,
    ) -> None:
        super().__init__(f"{mode}_" if prefix is None else prefix, params)
        self._packing = Packing(self._prefix, mode, num_hidden, num_layers, bidirectional)
        self._dropout, self._get_next_state = dropout, get_next_state
        init = FusedRNN(None, num_hidden, num_layers, mode, bidirectional, forget_bias)
        self._parameter = self.params.get("parameters", init=init)

    @property
    def state_info(self) -> list[dict[str, Any]]:
        packing = self._packing
        shape = (packing.layers * len(packing.directions), 0, packing.hidden)
        count = 2 if packing.mode == "lstm" else 1
        return [{"shape": shape, "__layout__": "LNC"} for _ in range(count)]

    def unroll(
        self,
        length: int,
        inputs: Any,
        begin_state: States | None = None,
        layout: str = "NTC",
        merge_outputs: bool | None = None,
    ) -> Stepped:
        self.reset()
        packing, batch_first = self._packing, layout.index("T") == 1
        if not isinstance(inputs, Symbol):
            inputs = arranged(inputs, length, "TNC", merge=True)
        elif batch_first:
            inputs = sym.swapaxes(inputs, dim1=0, dim2=1)
        outputs, *states = sym.RNN(
            inputs,
            self._parameter,
            *(self.begin_state() if begin_state is None else begin_state),
            state_size=packing.hidden,
            num_layers=packing.layers,
            bidirectional=packing.bidirectional,
            p=self._dropout,
            state_outputs=self._get_next_state,
            mode=packing.mode,
            name=f"{self._prefix}rnn",
        )
        outputs = sym.swapaxes(outputs, dim1=0, dim2=1) if batch_first else outputs
        return arranged(outputs, length, layout, merge_outputs), states

    def unpack_weights(self, args: Mapping[str, NDArray]) -> Params:
        unpacked = dict(args)
        views = self._packing.views(taken(unpacked, str(self._parameter.name)))
        return unpacked | {name: view.copy() for name, view in views.items()}

    def pack_weights(self, args: Mapping[str, NDArray]) -> Params:
        packed = dict(args)
        parts = {name: taken(packed, name) for name, _ in self._packing.parts(inputs=1)}
        first = next(iter(parts.values()))
        vector = zeros(self._packing.size(first.shape[-1]), first.context, first.dtype)
        for name, view in self._packing.views(vector).items():
            require_like(view, parts[name].shape, f"parameter {name!r}")
            view[...] = parts[name]
        return packed | {str(self._parameter.name): vector}

    def unfuse(self) -> SequentialRNNCell:
        """Returns the same layers as unfused cells, which can take single steps."""
        packing, stack = self._packing, SequentialRNNCell()
        for layer in range(packing.layers):
            cells = [
                self._unfused_cell(f"{self._prefix}{direction}{layer}_")
                for direction in packing.directions
            ]
            if packing.bidirectional:
                joined = f"{self._prefix}bi_l{layer}_"
                cells = [BidirectionalCell(cells[0], cells[1], output_prefix=joined)]
            stack.add(cells[0])
            if self._dropout > 0 and layer + 1 < packing.layers:
                stack.add(DropoutCell(self._dropout, f"{self._prefix}_dropout{layer}_"))
        return stack

    def _unfused_cell(self, prefix: str) -> BaseRNNCell:
        mode, hidden = self._packing.mode, self._packing.hidden
        if mode.startswith("rnn_"):
            return RNNCell(hidden, mode.removeprefix("rnn_"), prefix)
        return LSTMCell(hidden, prefix) if mode == "lstm" else GRUCell(hidden, prefix)
