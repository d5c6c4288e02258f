"""AlexNet (Krizhevsky, 2014), in its form for one device."""

from collections.abc import Iterator
from typing import Any

from refold.mx.formats.files import FileName
from refold.mx.gluon import nn
from refold.mx.gluon.model_zoo.vision.parts import Classifier, chain, finished
from refold.mx.ndarray.conversion import takes_device

__all__ = ["AlexNet", "alexnet"]

# Channels, kernel, stride, padding, and whether pooling follows.
_CONVOLUTIONS = (
    (64, 11, 4, 2, True),
    (192, 5, 1, 2, True),
    (384, 3, 1, 1, False),
    (256, 3, 1, 1, False),
    (256, 3, 1, 1, True),
)


def _features() -> Iterator[Any]:
    for channels, kernel, stride, pad, pools in _CONVOLUTIONS:
        yield nn.Conv2D(channels, kernel, stride, pad, activation="relu")
        if pools:
            yield nn.MaxPool2D(3, 2)
    yield nn.Flatten()
    for _ in range(2):
        yield from (nn.Dense(4096, activation="relu"), nn.Dropout(0.5))


class AlexNet(Classifier):
    def __init__(self, classes: int = 1000, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        with self.name_scope():
            self.features = chain(_features())
            self.output = nn.Dense(classes)


@takes_device
def alexnet(
    pretrained: bool = False, ctx: Any = None, root: FileName | None = None, **kwargs: Any
) -> Any:
    return finished(AlexNet(**kwargs), "alexnet", pretrained, ctx, root)
