"""Deformable convolutions (Dai and others, 2017), and modulated ones (Zhu and others, 2018)."""

import math
from typing import Any

from refold.mx.compat.exceptions import FailedCheck
from refold.mx.gluon.block import HybridBlock
from refold.mx.gluon.nn.basic_layers import activation_of, deferred, mapping
from refold.mx.gluon.nn.conv_layers import _each


class DeformableConvolution(HybridBlock):
    """An ordinary convolution with the same window gives the offset of each of its taps."""

    _per_tap = 2  # the numbers that the first convolution gives
    _order = "offset", "deformable_conv"  # by which a trainer's saved states go

    def __init__(
        self,
        channels: int,
        kernel_size: Any = 1,
        strides: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        num_deformable_group: int = 1,
        layout: str = "NCHW",
        use_bias: bool = True,
        in_channels: int = 0,
        activation: str | None = None,
        weight_initializer: Any = None,
        bias_initializer: Any = "zeros",
        offset_weight_initializer: Any = "zeros",
        offset_bias_initializer: Any = "zeros",
        offset_use_bias: bool = True,
        op_name: str | None = None,
        adj: None = None,
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        super().__init__(prefix, params)
        if layout != "NCHW" or adj:
            raise FailedCheck("a deformable convolution has the layout NCHW, and no adj")
        kernel = _each(kernel_size, 2, "kernel_size")
        self._window = {
            "kernel": kernel,
            "stride": _each(strides, 2, "strides"),
            "num_group": groups,
        }
        self._window |= {
            "pad": _each(padding, 2, "padding"),
            "dilate": _each(dilation, 2, "dilation"),
        }
        self._channels, self._fields = channels, num_deformable_group
        self._taps = math.prod(kernel) * num_deformable_group
        offset = offset_weight_initializer, offset_bias_initializer, offset_use_bias
        layers = {
            "offset": (self._taps * self._per_tap, *offset),
            "deformable_conv": (channels, weight_initializer, bias_initializer, use_bias),
        }
        for name in self._order:
            rows, weight, bias, has_bias = layers[name]
            shape = rows, in_channels // groups, *kernel
            setattr(self, f"{name}_weight", deferred(self, f"{name}_weight", shape, weight))
            setattr(
                self,
                f"{name}_bias",
                deferred(self, f"{name}_bias", (rows,), bias) if has_bias else None,
            )
        self.act = activation_of(self, activation)

    def _alias(self) -> str:
        return "deformable_conv"

    def _deformed(self, F: Any, x: Any, offset: Any, **rest: Any) -> Any:
        return F.contrib.DeformableConvolution(x, offset, **rest)

    def hybrid_forward(
        self,
        F: Any,
        x: Any,
        offset_weight: Any,
        deformable_conv_weight: Any,
        offset_bias: Any = None,
        deformable_conv_bias: Any = None,
    ) -> Any:
        def settings(rows: int, weight: Any, bias: Any) -> dict[str, Any]:
            own = {"num_filter": rows, "weight": weight, "bias": bias, "no_bias": bias is None}
            return own | self._window

        offset = F.Convolution(
            x, **settings(self._taps * self._per_tap, offset_weight, offset_bias)
        )
        rest = settings(self._channels, deformable_conv_weight, deformable_conv_bias)
        y = self._deformed(F, x, offset, num_deformable_group=self._fields, name="fwd", **rest)
        return y if self.act is None else self.act(y)

    def __repr__(self) -> str:
        rows, columns, *kernel = self._reg_params["deformable_conv_weight"].shape
        return f"{type(self).__name__}({mapping(columns, rows)}, kernel_size={tuple(kernel)})"


class ModulatedDeformableConvolution(DeformableConvolution):
    """The first convolution also gives each tap a factor, from 0 to 2."""

    _per_tap, _order = 3, ("deformable_conv", "offset")

    def _alias(self) -> str:
        return "modulated_deformable_conv"

    def _deformed(self, F: Any, x: Any, offset: Any, **rest: Any) -> Any:
        moves, factors = F.split_v2(offset, (2 * self._taps,), axis=1)
        return F.contrib.ModulatedDeformableConvolution(x, moves, F.sigmoid(factors) * 2, **rest)
