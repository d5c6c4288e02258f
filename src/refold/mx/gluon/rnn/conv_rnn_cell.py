"""Cells whose inputs and states have one, two or three spatial axes (Shi and others, 2015)."""

from collections.abc import Sequence
from typing import Any

from refold.mx.compat.exceptions import FailedCheck
from refold.mx.gluon.nn.basic_layers import deferred, mapping
from refold.mx.gluon.nn.conv_layers import _each, _layout
from refold.mx.gluon.rnn.base import RecurrentCell, States
from refold.mx.gluon.rnn.gated import GatedCell, GRUCell, LSTMCell, RNNCell
from refold.mx.recurrent.packing import GATES

__all__ = [
    "Conv1DGRUCell",
    "Conv1DLSTMCell",
    "Conv1DRNNCell",
    "Conv2DGRUCell",
    "Conv2DLSTMCell",
    "Conv2DRNNCell",
    "Conv3DGRUCell",
    "Conv3DLSTMCell",
    "Conv3DRNNCell",
]


class _Convolutional(GatedCell):
    """A cell that projects by convolution. `input_shape` is the shape of one sample at one step. If
    it has 0 channels, their number comes from the data."""

    _axes: str

    def __init__(
        self,
        input_shape: Sequence[int],
        hidden_channels: int,
        i2h_kernel: Any,
        h2h_kernel: Any,
        i2h_pad: Any = 0,
        i2h_dilate: Any = 1,
        h2h_dilate: Any = 1,
        i2h_weight_initializer: Any = None,
        h2h_weight_initializer: Any = None,
        i2h_bias_initializer: Any = "zeros",
        h2h_bias_initializer: Any = "zeros",
        conv_layout: str | None = None,
        activation: Any = "tanh",
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        RecurrentCell.__init__(self, prefix, params)  # its weights have shapes of their own
        self._activation, self._recurrent_activation = activation, "sigmoid"
        self._layout, rank = _layout(conv_layout, self._axes), len(self._axes)
        self._axis = self._layout.index("C")
        self._width = rows = hidden_channels * len(GATES[self._mode])
        if len(sizes := list(input_shape)) != rank + 1:
            raise FailedCheck(f"input_shape must have {rank + 1} sizes, not {input_shape}")
        channels = sizes.pop(self._axis - 1)
        i2h = _window(rank, "i2h", kernel=i2h_kernel, dilate=i2h_dilate, pad=i2h_pad)
        h2h = _window(rank, "h2h", kernel=h2h_kernel, dilate=h2h_dilate)
        if not all(size % 2 for size in h2h["kernel"]):
            raise FailedCheck(f"h2h_kernel needs odd sizes to keep the state's, not {h2h_kernel}")
        h2h["pad"] = tuple(reach // 2 for reach in _reaches(h2h))
        self._windows = i2h, h2h
        spans = zip(sizes, i2h["pad"], _reaches(i2h), strict=True)
        self._state_shape = self._placed(
            hidden_channels, [n + 2 * pad - reach if n else 0 for n, pad, reach in spans]
        )
        for name, shape, init in (
            ("i2h_weight", self._placed(channels, i2h["kernel"]), i2h_weight_initializer),
            ("h2h_weight", self._placed(hidden_channels, h2h["kernel"]), h2h_weight_initializer),
            ("i2h_bias", (), i2h_bias_initializer),
            ("h2h_bias", (), h2h_bias_initializer),
        ):
            setattr(self, name, deferred(self, name, (rows, *shape), init))

    def _placed(self, channels: int, sizes: Sequence[int]) -> tuple[int, ...]:
        return (channels, *sizes) if self._axis == 1 else (*sizes, channels)

    def _alias(self) -> str:
        return f"conv_{super()._alias()}"

    def __repr__(self) -> str:
        sizes = mapping(self.i2h_weight.shape[self._axis], self._width)
        return f"{type(self).__name__}({sizes}, {self._activation}, {self._layout})"

    def state_info(self, batch_size: int = 0) -> list[dict[str, Any]]:
        shape = batch_size, *self._state_shape
        return [{"shape": shape, "__layout__": self._layout} for _ in range(self._state_count)]

    def _project(self, F: Any, side: int, *inputs: Any, name: str) -> Any:
        settings = {"num_filter": self._width, "layout": self._layout, **self._windows[side]}
        return F.Convolution(*inputs, name=name, **settings)

    def _advance(self, F: Any, i2h: Any, h2h: Any, states: Sequence[Any], step: str) -> States:
        def swapped(*values: Any) -> States:  # the gates are cut from axis 1
            return [x if self._axis == 1 else F.swapaxes(x, 1, self._axis) for x in values]

        i2h, h2h, *states = swapped(i2h, h2h, *states)
        return swapped(*super()._advance(F, i2h, h2h, states, step))


def _window(rank: int, side: str, **given: Any) -> dict[str, tuple[int, ...]]:
    return {name: _each(sizes, rank, f"{side}_{name}") for name, sizes in given.items()}


def _reaches(window: dict[str, tuple[int, ...]]) -> list[int]:
    """Returns the distance from the window's first tap to its last, on each axis."""
    return [(size - 1) * gap for size, gap in zip(window["kernel"], window["dilate"], strict=True)]


class Conv1DRNNCell(_Convolutional, RNNCell):
    _axes = "W"


class Conv1DLSTMCell(_Convolutional, LSTMCell):
    _axes = "W"


class Conv1DGRUCell(_Convolutional, GRUCell):
    _axes = "W"


class Conv2DRNNCell(_Convolutional, RNNCell):
    _axes = "HW"


class Conv2DLSTMCell(_Convolutional, LSTMCell):
    _axes = "HW"


class Conv2DGRUCell(_Convolutional, GRUCell):
    _axes = "HW"


class Conv3DRNNCell(_Convolutional, RNNCell):
    _axes = "DHW"


class Conv3DLSTMCell(_Convolutional, LSTMCell):
    _axes = "DHW"


class Conv3DGRUCell(_Convolutional, GRUCell):
    _axes = "DHW"
