"""MobileNet (Howard and others, 2017) and MobileNetV2 (Sandler and others, 2018). A `multiplier`
scales the channels of every layer."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from refold.mx.formats.files import FileName
from refold.mx.gluon import nn
from refold.mx.gluon.block import HybridBlock
from refold.mx.gluon.model_zoo.vision.parts import Classifier, chain, convolution, finished
from refold.mx.ndarray.conversion import takes_device

__all__ = [
    "MobileNet",
    "MobileNetV2",
    "get_mobilenet",
    "get_mobilenet_v2",
    "mobilenet0_5",
    "mobilenet0_25",
    "mobilenet0_75",
    "mobilenet1_0",
    "mobilenet_v2_0_5",
    "mobilenet_v2_0_25",
    "mobilenet_v2_0_75",
    "mobilenet_v2_1_0",
]

# Each stage's channels, its number of units, and the stride of the first.
_STAGES = ((64, 1, 1), (128, 2, 2), (256, 2, 2), (512, 6, 2), (1024, 2, 2))
_STAGES_V2 = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))


class RELU6(HybridBlock):
    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.clip(x, 0, 6, name="relu6")


def _normalized(channels: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> list[Any]:
    return [convolution(channels, kernel, stride, kernel // 2, groups=groups), nn.BatchNorm()]


class _Unit(NamedTuple):
    in_channels: int
    out_channels: int
    stride: int


def _units(stages: tuple[tuple[int, int, int], ...], multiplier: float) -> Iterator[_Unit]:
    """Yields the units of stages that are given as (channels, number of units, first stride)."""
    before = int(32 * multiplier)
    for channels, count, stride in stages:
        for place in range(count):
            after = int(channels * multiplier)
            yield _Unit(before, after, 1 if place else stride)
            before = after


class MobileNet(Classifier):
    def __init__(self, multiplier: float = 1.0, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            layers = [*_normalized(int(32 * multiplier), 3, 2), nn.Activation("relu")]
            for before, after, stride in _units(_STAGES, multiplier):
                layers += [*_normalized(before, 3, stride, groups=before), nn.Activation("relu")]
                layers += [*_normalized(after), nn.Activation("relu")]
            self.features = chain([*layers, nn.GlobalAvgPool2D(), nn.Flatten()])
            self.output = nn.Dense(classes)


class LinearBottleneck(HybridBlock):
    """Widens its input `t` times, filters each channel alone, and narrows it to `channels`."""

    def __init__(self, in_channels: int, channels: int, t: int, stride: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.use_shortcut, wide = stride == 1 and in_channels == channels, in_channels * t
        with self.name_scope():
            layers = [*_normalized(wide), RELU6(), *_normalized(wide, 3, stride, wide), RELU6()]
            self.out = chain([*layers, *_normalized(channels)], prefix=None)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self.out(x) + x if self.use_shortcut else self.out(x)


class MobileNetV2(Classifier):
    def __init__(self, multiplier: float = 1.0, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)

        def features() -> Iterator[Any]:
            yield from (*_normalized(int(32 * multiplier), 3, 2), RELU6())
            for place, (before, after, stride) in enumerate(_units(_STAGES_V2, multiplier)):
                yield LinearBottleneck(before, after, 6 if place else 1, stride)
            yield from (*_normalized(int(1280 * max(multiplier, 1))), RELU6(), nn.GlobalAvgPool2D())

        def output() -> Iterator[Any]:
            yield from (convolution(classes, 1, prefix="pred_"), nn.Flatten())

        with self.name_scope():
            self.features, self.output = chain(features(), "features_"), chain(output(), "output_")


def _getter(kind: type[MobileNet | MobileNetV2], name: str) -> Any:
    @takes_device
    def get(
        multiplier: float,
        pretrained: bool = False,
        ctx: Any = None,
        root: FileName | None = None,
        **kwargs: Any,
    ) -> Any:
        net = kind(multiplier, **kwargs)
        return finished(net, f"{name}{round(float(multiplier), 2)}", pretrained, ctx, root)

    return get


get_mobilenet, get_mobilenet_v2 = (
    _getter(MobileNet, "mobilenet"),
    _getter(MobileNetV2, "mobilenetv2_"),
)
_MULTIPLIERS = (1.0, 0.75, 0.5, 0.25)
mobilenet1_0, mobilenet0_75, mobilenet0_5, mobilenet0_25 = (
    partial(get_mobilenet, multiplier) for multiplier in _MULTIPLIERS
)
mobilenet_v2_1_0, mobilenet_v2_0_75, mobilenet_v2_0_5, mobilenet_v2_0_25 = (
    partial(get_mobilenet_v2, multiplier) for multiplier in _MULTIPLIERS
)
