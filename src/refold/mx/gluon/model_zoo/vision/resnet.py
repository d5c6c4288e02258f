"""ResNet (He and others, 2015), and version 2, which normalises before each convolution."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from refold.mx.compat.exceptions import FailedCheck
from refold.mx.formats.files import FileName
from refold.mx.gluon import nn
from refold.mx.gluon.block import HybridBlock
from refold.mx.gluon.model_zoo.vision.parts import (
    Classifier,
    chain,
    choose,
    convolution,
    finished,
    norm_and_relu,
    stem,
)
from refold.mx.ndarray.conversion import takes_device

__all__ = [
    "BasicBlockV1",
    "BasicBlockV2",
    "BottleneckV1",
    "BottleneckV2",
    "ResNetV1",
    "ResNetV2",
    "get_resnet",
    "resnet18_v1",
    "resnet18_v2",
    "resnet34_v1",
    "resnet34_v2",
    "resnet50_v1",
    "resnet50_v2",
    "resnet101_v1",
    "resnet101_v2",
    "resnet152_v1",
    "resnet152_v2",
]

_NARROW, _WIDE = [64, 64, 128, 256, 512], [64, 256, 512, 1024, 2048]
resnet_spec = {
    18: ("basic_block", [2, 2, 2, 2], _NARROW),
    34: ("basic_block", [3, 4, 6, 3], _NARROW),
    50: ("bottle_neck", [3, 4, 6, 3], _WIDE),
    101: ("bottle_neck", [3, 4, 23, 3], _WIDE),
    152: ("bottle_neck", [3, 8, 36, 3], _WIDE),
}


def _conv3x3(channels: int, stride: int, in_channels: int) -> Any:
    return convolution(channels, 3, stride, 1, in_channels=in_channels)


class _Unit(HybridBlock):
    """Convolutions, and a shortcut round them. With `downsample`, the shortcut has a convolution
    too."""

    def __init__(
        self,
        channels: int,
        stride: int,
        downsample: bool = False,
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._add_body(self._convolutions(channels, stride, in_channels))
        self.downsample = None
        if downsample:
            self.downsample = self._shortcut(
                convolution(channels, 1, stride, in_channels=in_channels)
            )

    def _convolutions(self, channels: int, stride: int, in_channels: int) -> list[Any]:
        return [_conv3x3(channels, stride, in_channels), _conv3x3(channels, 1, channels)]

    def _add_body(self, convolutions: list[Any]) -> None:
        raise NotImplementedError

    def _shortcut(self, projection: Any) -> Any:
        return projection


class BasicBlockV1(_Unit):
    def _add_body(self, convolutions: list[Any]) -> None:
        inner = [layer for each in convolutions[:-1] for layer in (each, *norm_and_relu())]
        self.body = chain([*inner, convolutions[-1], nn.BatchNorm()])

    def _shortcut(self, projection: Any) -> Any:
        return chain([projection, nn.BatchNorm()])

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        y = self.body(x)
        return F.Activation(y + (x if self.downsample is None else self.downsample(x)), "relu")


class BottleneckV1(BasicBlockV1):
    def _convolutions(self, channels: int, stride: int, in_channels: int) -> list[Any]:
        thin = channels // 4  # the published weights have biases in the two outer layers
        return [nn.Conv2D(thin, 1, stride), _conv3x3(thin, 1, thin), nn.Conv2D(channels, 1)]


class BasicBlockV2(_Unit):
    def _add_body(self, convolutions: list[Any]) -> None:
        self._depth = len(convolutions)
        for number, layer in enumerate(convolutions, 1):
            setattr(self, f"bn{number}", nn.BatchNorm())
            setattr(self, f"conv{number}", layer)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        shortcut = x
        for number in range(1, self._depth + 1):
            x = F.Activation(getattr(self, f"bn{number}")(x), "relu")
            if number == 1 and self.downsample is not None:
                shortcut = self.downsample(x)
            x = getattr(self, f"conv{number}")(x)
        return x + shortcut


class BottleneckV2(BasicBlockV2):
    def _convolutions(self, channels: int, stride: int, in_channels: int) -> list[Any]:
        thin = channels // 4
        return [convolution(thin, 1), _conv3x3(thin, stride, thin), convolution(channels, 1)]


class _ResNet(Classifier):
    """A residual network, whose stage i has `layers[i]` units of `block`. `channels` has the
    stem's, and then each stage's. With `thumbnail` the stem keeps the picture's size."""

    def __init__(
        self,
        block: Callable[..., Any],
        layers: Sequence[int],
        channels: Sequence[int],
        classes: int = 1000,
        thumbnail: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if len(channels) != len(layers) + 1:
            raise FailedCheck(
                f"{len(layers)} stages and a stem need {len(layers) + 1} numbers of channels, "
                f"not {len(channels)}"
            )

        def trunk() -> Iterator[Any]:
            yield from [_conv3x3(channels[0], 1, 0)] if thumbnail else stem(channels[0])
            for stage, depth in enumerate(layers, 1):
                yield self._make_layer(
                    block, depth, channels[stage], min(stage, 2), stage, channels[stage - 1]
                )

        with self.name_scope():
            self.features = chain(self._round(trunk()))
            self.output = nn.Dense(classes, in_units=channels[-1])

    def _make_layer(
        self,
        block: Callable[..., Any],
        layers: int,
        channels: int,
        stride: int,
        stage_index: int,
        in_channels: int = 0,
    ) -> Any:
        def units() -> Iterator[Any]:
            yield block(
                channels, stride, channels != in_channels, in_channels=in_channels, prefix=""
            )
            for _ in range(layers - 1):
                yield block(channels, 1, False, in_channels=channels, prefix="")

        return chain(units(), f"stage{stage_index}_")

    def _round(self, trunk: Iterator[Any]) -> list[Any]:
        raise NotImplementedError


class ResNetV1(_ResNet):
    def _round(self, trunk: Iterator[Any]) -> list[Any]:
        return [*trunk, nn.GlobalAvgPool2D()]


class ResNetV2(_ResNet):
    def _round(self, trunk: Iterator[Any]) -> list[Any]:
        first = nn.BatchNorm(scale=False, center=False)
        return [first, *trunk, *norm_and_relu(), nn.GlobalAvgPool2D(), nn.Flatten()]


resnet_net_versions = [ResNetV1, ResNetV2]
resnet_block_versions: list[dict[str, type[_Unit]]] = [
    {"basic_block": BasicBlockV1, "bottle_neck": BottleneckV1},
    {"basic_block": BasicBlockV2, "bottle_neck": BottleneckV2},
]


@takes_device
def get_resnet(
    version: int,
    num_layers: int,
    pretrained: bool = False,
    ctx: Any = None,
    root: FileName | None = None,
    **kwargs: Any,
) -> Any:
    kind, layers, channels = choose(resnet_spec, num_layers, "the depth of a ResNet")
    index = choose({1: 0, 2: 1}, version, "the version of a ResNet")
    net = resnet_net_versions[index](resnet_block_versions[index][kind], layers, channels, **kwargs)
    return finished(net, f"resnet{num_layers}_v{version}", pretrained, ctx, root)


resnet18_v1, resnet34_v1, resnet50_v1, resnet101_v1, resnet152_v1 = (
    partial(get_resnet, 1, depth) for depth in resnet_spec
)
resnet18_v2, resnet34_v2, resnet50_v2, resnet101_v2, resnet152_v2 = (
    partial(get_resnet, 2, depth) for depth in resnet_spec
)
