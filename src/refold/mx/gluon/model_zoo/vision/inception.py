"""Inception v3 (Szegedy and others, 2015), for pictures of 299 x 299."""

from collections.abc import Iterator
from typing import Any

from refold.mx.formats.files import FileName
from refold.mx.gluon import nn
from refold.mx.gluon.model_zoo.vision.parts import (
    Classifier,
    branches,
    chain,
    convolution,
    finished,
    norm_and_relu,
)
from refold.mx.ndarray.conversion import takes_device

__all__ = ["Inception3", "inception_v3"]

_ROW, _COLUMN = (1, 7), (7, 1)


def _unpadded(channels: int, kernel: Any = 1, stride: int = 1, pad: Any = 0) -> Any:
    return chain([convolution(channels, kernel, stride, pad), *norm_and_relu(epsilon=0.001)])


def _same(channels: int, kernel: tuple[int, int] = (1, 1)) -> Any:
    """Returns a convolution that keeps the picture's size."""
    return _unpadded(channels, kernel, pad=(kernel[0] // 2, kernel[1] // 2))


def _smoothed(channels: int) -> Any:
    return chain([nn.AvgPool2D(3, 1, 1), _same(channels)])


def _squares(pooled: int) -> Iterator[Any]:
    yield chain([_same(64)])
    yield chain([_same(48), _same(64, (5, 5))])
    yield chain([_same(64), _same(96, (3, 3)), _same(96, (3, 3))])
    yield _smoothed(pooled)


def _first_halving() -> Iterator[Any]:
    yield chain([_unpadded(384, 3, 2)])
    yield chain([_same(64), _same(96, (3, 3)), _unpadded(96, 3, 2)])
    yield chain([nn.MaxPool2D(3, 2)])


def _crosses(inner: int) -> Iterator[Any]:
    yield chain([_same(192)])
    for *kernels, last in ([_ROW, _COLUMN], [_COLUMN, _ROW] * 2):
        yield chain([_same(inner), *[_same(inner, each) for each in kernels], _same(192, last)])
    yield _smoothed(192)


def _second_halving() -> Iterator[Any]:
    yield chain([_same(192), _unpadded(320, 3, 2)])
    yield chain([_same(192), _same(192, _ROW), _same(192, _COLUMN), _unpadded(192, 3, 2)])
    yield chain([nn.MaxPool2D(3, 2)])


def _forked(*trunk: Any) -> Any:
    return chain([chain(trunk), branches(chain([_same(384, each)]) for each in ((1, 3), (3, 1)))])


def _forks() -> Iterator[Any]:
    yield chain([_same(320)])
    yield _forked(_same(384))
    yield _forked(_same(448), _same(384, (3, 3)))
    yield _smoothed(192)


def _features() -> Iterator[Any]:
    yield from (_unpadded(32, 3, 2), _unpadded(32, 3), _same(64, (3, 3)), nn.MaxPool2D(3, 2))
    yield from (_same(80), _unpadded(192, 3), nn.MaxPool2D(3, 2))
    for number, pooled in enumerate((32, 64, 64), 1):
        yield branches(_squares(pooled), f"A{number}_")
    yield branches(_first_halving(), "B_")
    for number, inner in enumerate((128, 160, 160, 192), 1):
        yield branches(_crosses(inner), f"C{number}_")
    yield branches(_second_halving(), "D_")
    yield from (branches(_forks(), "E1_"), branches(_forks(), "E2_"))
    yield from (nn.AvgPool2D(8), nn.Dropout(0.5))


def make_aux(classes: int) -> Any:
    """Builds the paper's second classifier, which reads the maps of 17 x 17."""
    return chain(
        [nn.AvgPool2D(5, 3), _same(128), _unpadded(768, 5), nn.Flatten(), nn.Dense(classes)]
    )


class Inception3(Classifier):
    def __init__(self, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            self.features = chain(_features())
            self.output = nn.Dense(classes)


@takes_device
def inception_v3(
    pretrained: bool = False, ctx: Any = None, root: FileName | None = None, **kwargs: Any
) -> Any:
    return finished(Inception3(**kwargs), "inceptionv3", pretrained, ctx, root)
