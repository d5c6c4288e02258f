"""Layers that slide a window over one, two or three axes."""

import numbers
from typing import Any

from refold.mx.compat.exceptions import FailedCheck
from refold.mx.compat.messages import require_one_of
from refold.mx.gluon.block import HybridBlock
from refold.mx.gluon.nn.basic_layers import activation_of, deferred, mapping

__all__ = [
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "Conv1D",
    "Conv1DTranspose",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "GlobalAvgPool1D",
    "GlobalAvgPool2D",
    "GlobalAvgPool3D",
    "GlobalMaxPool1D",
    "GlobalMaxPool2D",
    "GlobalMaxPool3D",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "ReflectionPad2D",
]


def _each(given: Any, count: int, what: str) -> tuple[Any, ...]:
    """Returns a number for each of `count` axes. A single number stands for all of them."""
    sizes = (given,) * count if isinstance(given, numbers.Number) else tuple(given)
    if len(sizes) != count:
        raise FailedCheck(f"{what} must be a number or {count} of them, not {given!r}")
    return sizes


def _layout(given: str | None, axes: str) -> str:
    """Checks a layout. The default has the channels first."""
    layout = f"NC{axes}" if given is None else given
    require_one_of(layout, (f"NC{axes}", f"N{axes}C"), "layout", FailedCheck)
    return layout


class _Conv(HybridBlock):
    """The base of the convolutions. Libraries subclass this private name of MXNet's."""

    def __init__(
        self,
        channels: int,
        kernel_size: Any,
        strides: Any,
        padding: Any,
        dilation: Any,
        groups: int,
        layout: str,
        in_channels: int = 0,
        activation: str | None = None,
        use_bias: bool = True,
        weight_initializer: Any = None,
        bias_initializer: Any = "zeros",
        op_name: str = "Convolution",
        adj: Any = None,
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        super().__init__(prefix, params)
        self._channels, self._in_channels, self._op_name = channels, in_channels, op_name
        rank = len(layout) - 2
        self._kwargs: dict[str, Any] = {
            "kernel": _each(kernel_size, rank, "kernel_size"),
            "stride": _each(strides, rank, "strides"),
            "dilate": _each(dilation, rank, "dilation"),
            "pad": _each(padding, rank, "padding"),
            "num_filter": channels,
            "num_group": groups,
            "no_bias": not use_bias,
            "layout": layout,
        }
        if adj is not None:
            self._kwargs["adj"] = self.outpad = _each(adj, rank, "output_padding")
        if groups < 1 or channels % groups or max(in_channels, 0) % groups:
            raise FailedCheck(f"{mapping(in_channels, channels)} channels have no {groups} groups")
        is_transposed = op_name == "Deconvolution"
        rows, columns = (in_channels, channels) if is_transposed else (channels, in_channels)
        shape = [rows, *self._kwargs["kernel"]]
        shape.insert(layout.index("C"), columns // groups)
        self.weight = deferred(self, "weight", shape, weight_initializer)
        self.bias = deferred(self, "bias", (channels,), bias_initializer) if use_bias else None
        self.act = activation_of(self, activation)

    def _alias(self) -> str:
        return "conv"

    def hybrid_forward(self, F: Any, x: Any, weight: Any, bias: Any = None) -> Any:
        y = getattr(F, self._op_name)(x, weight, bias, name="fwd", **self._kwargs)
        return y if self.act is None else self.act(y)

    def __repr__(self) -> str:
        settings, (rows, columns, *_) = self._kwargs, self.weight.shape
        parts = [
            mapping(columns, rows),
            f"kernel_size={settings['kernel']}, stride={settings['stride']}",
        ]
        if any(settings["pad"]):
            parts.append(f"padding={settings['pad']}")
        if set(settings["dilate"]) != {1}:
            parts.append(f"dilation={settings['dilate']}")
        if settings["num_group"] != 1:
            parts.append(f"groups={settings['num_group']}")
        if self.bias is None:
            parts.append("bias=False")
        if self.act:
            parts.append(repr(self.act))
        return f"{type(self).__name__}({', '.join(parts)})"


class _Forward(_Conv):
    _axes: str

    def __init__(
        self,
        channels: int,
        kernel_size: Any,
        strides: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        layout: str | None = None,
        activation: str | None = None,
        use_bias: bool = True,
        weight_initializer: Any = None,
        bias_initializer: Any = "zeros",
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        window = kernel_size, strides, padding, dilation, groups, _layout(layout, self._axes)
        rest = in_channels, activation, use_bias, weight_initializer, bias_initializer
        super().__init__(channels, *window, *rest, **kwargs)


class _Transposed(_Forward):
    """A transposed convolution. `output_padding` adds to the far end of each axis."""

    def __init__(
        self,
        channels: int,
        kernel_size: Any,
        strides: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        kwargs = {"op_name": "Deconvolution", "adj": output_padding, **kwargs}
        super().__init__(channels, kernel_size, strides, padding, *args, **kwargs)


class Conv1D(_Forward):
    _axes = "W"


class Conv2D(_Forward):
    _axes = "HW"


class Conv3D(_Forward):
    _axes = "DHW"


class Conv1DTranspose(_Transposed):
    _axes = "W"


class Conv2DTranspose(_Transposed):
    _axes = "HW"


class Conv3DTranspose(_Transposed):
    _axes = "DHW"


class _Pooling(HybridBlock):
    """The base of the pooling layers. The stride is the window's size, unless it is given.
    `ceil_mode` keeps a last window that reaches past the edge."""

    _axes: str
    _kind: str
    _is_global = False

    def __init__(
        self,
        pool_size: Any = 2,
        strides: Any = None,
        padding: Any = 0,
        layout: str | None = None,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        rank = len(self._axes)
        self._kwargs: dict[str, Any] = {
            "kernel": _each(pool_size, rank, "pool_size"),
            "stride": _each(pool_size if strides is None else strides, rank, "strides"),
            "pad": _each(padding, rank, "padding"),
            "global_pool": self._is_global,
            "pool_type": self._kind,
            "layout": _layout(layout, self._axes),
            "pooling_convention": "full" if ceil_mode else "valid",
        }
        if self._kind == "avg" and not self._is_global:
            self._kwargs["count_include_pad"] = count_include_pad

    def _alias(self) -> str:
        return "pool"

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.Pooling(x, name="fwd", **self._kwargs)

    def __repr__(self) -> str:
        own = self._kwargs
        shown = {"size": own["kernel"], "stride": own["stride"], "padding": own["pad"]}
        shown["ceil_mode"] = own["pooling_convention"] == "full"
        shown |= {key: own[key] for key in ("global_pool", "pool_type", "layout")}
        return f"{type(self).__name__}({', '.join(f'{key}={x}' for key, x in shown.items())})"


class _CeilModeFirst(_Pooling):
    """A pooling layer that takes `ceil_mode` before `layout`, as some of MXNet's do."""

    def __init__(
        self,
        pool_size: Any = 2,
        strides: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        layout: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(pool_size, strides, padding, layout, ceil_mode, *args, **kwargs)


class _Global(_Pooling):
    _is_global = True

    def __init__(self, layout: str | None = None, **kwargs: Any) -> None:
        super().__init__(1, layout=layout, ceil_mode=True, **kwargs)


class MaxPool1D(_Pooling):
    _kind, _axes = "max", "W"


class MaxPool2D(_Pooling):
    _kind, _axes = "max", "HW"


class MaxPool3D(_CeilModeFirst):
    _kind, _axes = "max", "DHW"


class AvgPool1D(_Pooling):
    _kind, _axes = "avg", "W"


class AvgPool2D(_CeilModeFirst):
    _kind, _axes = "avg", "HW"


class AvgPool3D(_CeilModeFirst):
    _kind, _axes = "avg", "DHW"


class GlobalMaxPool1D(_Global):
    _kind, _axes = "max", "W"


class GlobalMaxPool2D(_Global):
    _kind, _axes = "max", "HW"


class GlobalMaxPool3D(_Global):
    _kind, _axes = "max", "DHW"


class GlobalAvgPool1D(_Global):
    _kind, _axes = "avg", "W"


class GlobalAvgPool2D(_Global):
    _kind, _axes = "avg", "HW"


class GlobalAvgPool3D(_Global):
    _kind, _axes = "avg", "DHW"


class ReflectionPad2D(HybridBlock):
    """Mirrors the edges of images: by one width, or by the eight of the operator `pad`."""

    def __init__(self, padding: Any = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        widths = (0,) * 4 + (padding,) * 4 if isinstance(padding, numbers.Number) else padding
        self._padding = _each(widths, 8, "padding")

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.pad(x, mode="reflect", pad_width=self._padding)
