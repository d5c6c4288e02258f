"""VGG (Simonyan and Zisserman, 2014)."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from refold.mx.compat.exceptions import FailedCheck
from refold.mx.formats.files import FileName
from refold.mx.gluon import nn
from refold.mx.gluon.model_zoo.vision.parts import Classifier, chain, choose, finished
from refold.mx.initializer import Xavier
from refold.mx.ndarray.conversion import takes_device

__all__ = [
    "VGG",
    "get_vgg",
    "vgg11",
    "vgg11_bn",
    "vgg13",
    "vgg13_bn",
    "vgg16",
    "vgg16_bn",
    "vgg19",
    "vgg19_bn",
]

_DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}
vgg_spec = {name: (list(depths), [64, 128, 256, 512, 512]) for name, depths in _DEPTHS.items()}


def _features(layers: Sequence[int], filters: Sequence[int], batch_norm: bool) -> Iterator[Any]:
    for depth, channels in zip(layers, filters, strict=True):
        for _ in range(depth):
            yield nn.Conv2D(channels, 3, padding=1, weight_initializer=Xavier("gaussian", "out", 2))
            if batch_norm:
                yield nn.BatchNorm()
            yield nn.Activation("relu")
        yield nn.MaxPool2D(strides=2)
    for _ in range(2):
        yield nn.Dense(4096, activation="relu", weight_initializer="normal")
        yield nn.Dropout(0.5)


class VGG(Classifier):
    """A network whose stage i has `layers[i]` convolutions of `filters[i]` channels."""

    def __init__(
        self,
        layers: Sequence[int],
        filters: Sequence[int],
        classes: int = 1000,
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if len(layers) != len(filters):
            raise FailedCheck(f"{len(layers)} stages need as many filters, not {len(filters)}")
        with self.name_scope():
            self.features = chain(_features(layers, filters, batch_norm))
            self.output = nn.Dense(classes, weight_initializer="normal")


@takes_device
def get_vgg(
    num_layers: int,
    pretrained: bool = False,
    ctx: Any = None,
    root: FileName | None = None,
    **kwargs: Any,
) -> Any:
    net = VGG(*choose(vgg_spec, num_layers, "the depth of a VGG"), **kwargs)
    name = f"vgg{num_layers}{'_bn' if kwargs.get('batch_norm') else ''}"
    return finished(net, name, pretrained, ctx, root)


vgg11, vgg13, vgg16, vgg19 = (partial(get_vgg, depth) for depth in _DEPTHS)
vgg11_bn, vgg13_bn, vgg16_bn, vgg19_bn = (partial(get_vgg, n, batch_norm=True) for n in _DEPTHS)
