"""DenseNet (Huang and others, 2016)."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from refold.mx.formats.files import FileName
from refold.mx.gluon import nn
from refold.mx.gluon.model_zoo.vision.parts import (
    Classifier,
    branches,
    chain,
    choose,
    convolution,
    finished,
    norm_and_relu,
    stem,
)
from refold.mx.gluon.nn import Identity
from refold.mx.ndarray.conversion import takes_device

__all__ = ["DenseNet", "densenet121", "densenet161", "densenet169", "densenet201"]

densenet_spec = {
    121: (64, 32, [6, 12, 24, 16]),
    161: (96, 48, [6, 12, 36, 24]),
    169: (64, 32, [6, 12, 32, 32]),
    201: (64, 32, [6, 12, 48, 32]),
}


def _growing(growth: int, inner: int, dropout: float) -> Any:
    layers = [
        *norm_and_relu(),
        convolution(inner, 1),
        *norm_and_relu(),
        convolution(growth, 3, pad=1),
    ]
    return branches([Identity(), chain([*layers, nn.Dropout(dropout)] if dropout else layers)])


class DenseNet(Classifier):
    """`block_config` has the depth of each stage. A layer adds `growth_rate` channels, which it
    computes from `bn_size` times as many."""

    def __init__(
        self,
        num_init_features: int,
        growth_rate: int,
        block_config: Sequence[int],
        bn_size: int = 4,
        dropout: float = 0,
        classes: int = 1000,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)

        def features(channels: int) -> Iterator[Any]:
            yield from stem(channels)
            for stage, depth in enumerate(block_config, 1):
                layers = (
                    _growing(growth_rate, bn_size * growth_rate, dropout) for _ in range(depth)
                )
                yield chain(layers, f"stage{stage}_")
                if stage < len(block_config):
                    channels = (channels + depth * growth_rate) // 2
                    yield chain([*norm_and_relu(), convolution(channels, 1), nn.AvgPool2D(2, 2)])
            yield from (*norm_and_relu(), nn.AvgPool2D(7), nn.Flatten())

        with self.name_scope():
            self.features = chain(features(num_init_features))
            self.output = nn.Dense(classes)


@takes_device
def get_densenet(
    num_layers: int,
    pretrained: bool = False,
    ctx: Any = None,
    root: FileName | None = None,
    **kwargs: Any,
) -> Any:
    net = DenseNet(*choose(densenet_spec, num_layers, "the depth of a DenseNet"), **kwargs)
    return finished(net, f"densenet{num_layers}", pretrained, ctx, root)


densenet121, densenet161, densenet169, densenet201 = (
    partial(get_densenet, depth) for depth in densenet_spec
)
