"""Cells whose inputs and states are pictures: convolutions stand in for the dense layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from refold.mx import symbol as sym
from refold.mx.compat.exceptions import FailedCheck
from refold.mx.rnn.rnn_cell import GatedCell, GRUCell, LSTMCell, RNNCell, RNNParams
from refold.mx.symbol.symbol import Symbol

_LEAKY = partial(sym.LeakyReLU, act_type="leaky", slope=0.2)


class BaseConvRNNCell(GatedCell):
    _usual_prefix = ""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_hidden: int,
        h2h_kernel: Sequence[int] = (3, 3),
        h2h_dilate: Sequence[int] = (1, 1),
        i2h_kernel: Sequence[int] = (3, 3),
        i2h_stride: Sequence[int] = (1, 1),
        i2h_pad: Sequence[int] = (1, 1),
        i2h_dilate: Sequence[int] = (1, 1),
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        i2h_bias_initializer: Any = "zeros",
        h2h_bias_initializer: Any = "zeros",
        activation: Any = _LEAKY,
        prefix: str | None = None,
        params: RNNParams | None = None,
        conv_layout: str = "NCHW",
    ) -> None:
        if not all(size % 2 for size in h2h_kernel):
            raise FailedCheck(f"h2h_kernel needs odd sizes to keep the state's, not {h2h_kernel}")
        GatedCell.__init__(
            self,
            num_hidden,
            self._usual_prefix if prefix is None else prefix,
            params,
            i2h_weight=i2h_weight_initializer,
            h2h_weight=h2h_weight_initializer,
            i2h_bias=i2h_bias_initializer,
            h2h_bias=h2h_bias_initializer,
        )
        self._activation, self._layout = activation, conv_layout
        same = tuple(size // 2 * gap for size, gap in zip(h2h_kernel, h2h_dilate, strict=True))
        self._windows = {
            "i2h": {
                "kernel": i2h_kernel,
                "stride": i2h_stride,
                "pad": i2h_pad,
                "dilate": i2h_dilate,
            },
            "h2h": {"kernel": h2h_kernel, "pad": same, "dilate": h2h_dilate},
        }
        state = self._layer("i2h", sym.var("data"), num_hidden, "state")
        self._state_sizes = state.infer_shape(data=input_shape)[1][0][1:]

    def _layer(self, source: str, x: Symbol, width: int, name: str) -> Any:
        settings = {"num_filter": width, "layout": self._layout, **self._windows[source]}
        return sym.Convolution(x, *self._weights[source], name=name, **settings)


class ConvRNNCell(BaseConvRNNCell, RNNCell):
    _usual_prefix = "ConvRNN_"


class ConvLSTMCell(BaseConvRNNCell, LSTMCell):
    _usual_prefix = "ConvLSTM_"


class ConvGRUCell(BaseConvRNNCell, GRUCell):
    _usual_prefix = "ConvGRU_"
