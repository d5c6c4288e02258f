"""SqueezeNet (Iandola and others, 2016)."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from refold.mx.formats.files import FileName
from refold.mx.gluon import nn
from refold.mx.gluon.model_zoo.vision.parts import Classifier, branches, chain, choose, finished
from refold.mx.ndarray.conversion import takes_device

__all__ = ["SqueezeNet", "squeezenet1_0", "squeezenet1_1"]

# The first layer's channels and kernel, and after each pooling, the squeezed widths of its modules.
_VERSIONS = {
    "1.0": (96, 7, [[16, 16, 32], [32, 48, 48, 64], [64]]),
    "1.1": (64, 3, [[16, 16], [32, 32], [48, 48, 64, 64]]),
}


def _rectified(channels: int, kernel: int, stride: int = 1, pad: int = 0) -> list[Any]:
    return [nn.Conv2D(channels, kernel, stride, pad), nn.Activation("relu")]


def _fire(width: int) -> Any:
    squeeze = chain(_rectified(width, 1))
    return chain([squeeze, branches(chain(_rectified(4 * width, k, pad=k // 2)) for k in (1, 3))])


def _features(channels: int, kernel: int, stages: list[list[int]]) -> Iterator[Any]:
    yield from _rectified(channels, kernel, stride=2)
    for widths in stages:
        yield nn.MaxPool2D(3, 2, ceil_mode=True)
        yield from map(_fire, widths)
    yield nn.Dropout(0.5)


class SqueezeNet(Classifier):
    def __init__(self, version: str, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            self.features = chain(_features(*choose(_VERSIONS, version, "a SqueezeNet's version")))
            self.output = chain([*_rectified(classes, 1), nn.AvgPool2D(13), nn.Flatten()])


@takes_device
def get_squeezenet(
    version: str,
    pretrained: bool = False,
    ctx: Any = None,
    root: FileName | None = None,
    **kwargs: Any,
) -> Any:
    return finished(SqueezeNet(version, **kwargs), f"squeezenet{version}", pretrained, ctx, root)


squeezenet1_0, squeezenet1_1 = (partial(get_squeezenet, version) for version in _VERSIONS)
