"""What the networks share.

Saved files name a parameter by its path of attributes and positions, and exports by the order in
which layers were made. So both nesting and order are MXNet's.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from refold.mx.compat.exceptions import FailedCheck
from refold.mx.compat.messages import require_one_of
from refold.mx.context import cpu
from refold.mx.formats.files import FileName
from refold.mx.gluon import nn
from refold.mx.gluon.block import HybridBlock
from refold.mx.gluon.contrib.nn import HybridConcurrent
from refold.mx.gluon.model_zoo.model_store import get_model_file

_Row = TypeVar("_Row")


class Classifier(HybridBlock):
    """A network of two parts: `features`, which fine-tuning keeps, and `output`, which it
    replaces."""

    features: Any
    output: Any

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self.output(self.features(x))


def _filled(container: Any, layers: Iterable[Any]) -> Any:
    with container.name_scope():
        container.add(*layers)
    return container


def chain(layers: Iterable[Any], prefix: str | None = "") -> Any:
    """Puts layers in sequence. If a generator makes them, their names get the prefix."""
    return _filled(nn.HybridSequential(prefix=prefix), layers)


def branches(layers: Iterable[Any], prefix: str = "") -> Any:
    """Like `chain`, but side by side, with their channels joined."""
    return _filled(HybridConcurrent(axis=1, prefix=prefix), layers)


def convolution(channels: int, kernel: Any, stride: int = 1, pad: Any = 0, **more: Any) -> Any:
    """Returns a convolution with no bias, since a BatchNorm follows."""
    return nn.Conv2D(channels, kernel, stride, pad, use_bias=False, **more)


def norm_and_relu(**settings: Any) -> list[Any]:
    return [nn.BatchNorm(**settings), nn.Activation("relu")]


def stem(channels: int) -> list[Any]:
    """Returns the first layers, which shrink a picture to a quarter of its height and width."""
    return [convolution(channels, 7, 2, 3), *norm_and_relu(), nn.MaxPool2D(3, 2, 1)]


def choose(table: Mapping[Any, _Row], key: Any, what: str) -> _Row:
    require_one_of(key, table, what, FailedCheck)
    return table[key]


def finished(net: Any, name: str, pretrained: bool, ctx: Any, root: FileName | None) -> Any:
    if pretrained:
        net.load_parameters(get_model_file(name, root), ctx=ctx or cpu())
    return net
