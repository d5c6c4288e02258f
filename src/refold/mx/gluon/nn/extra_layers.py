"""The layers of `gluon.contrib.nn`, most of which MXNet 2 has in `gluon.nn`."""

import numbers
from collections.abc import Sequence
from typing import Any

from refold.mx import ndarray
from refold.mx.compat.exceptions import FailedCheck
from refold.mx.compat.refusals import refuse
from refold.mx.context import num_gpus
from refold.mx.gluon.block import Block, HybridBlock
from refold.mx.gluon.nn.basic_layers import BatchNorm, HybridSequential, Sequential

__all__ = [
    "Concurrent",
    "HybridConcurrent",
    "Identity",
    "PixelShuffle1D",
    "PixelShuffle2D",
    "PixelShuffle3D",
    "SparseEmbedding",
    "SyncBatchNorm",
]


class _SideBySide(Block):
    def __init__(self, axis: int = -1, prefix: str | None = None, params: Any = None) -> None:
        super().__init__(prefix=prefix, params=params)
        self.axis = axis

    def _joined(self, F: Any, x: Any) -> Any:
        return F.concat(*[branch(x) for branch in self._children.values()], dim=self.axis)


class Concurrent(_SideBySide, Sequential):
    """Gives its input to every child, and joins their outputs along `axis`."""

    def forward(self, x: Any) -> Any:
        return self._joined(ndarray, x)


class HybridConcurrent(_SideBySide, HybridSequential):
    """A `Concurrent` that can be hybridized."""

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self._joined(F, x)


class Identity(HybridBlock):
    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return x


class SparseEmbedding(Block):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        refuse("SparseEmbedding", "sparse storage")


class SyncBatchNorm(BatchNorm):
    """A `BatchNorm` whose statistics are those of `num_devices` devices, by default all the GPUs.
    Refold cannot share them, so training with more than one is an error."""

    def __init__(
        self, in_channels: int = 0, num_devices: int | None = None, *args: Any, **kwargs: Any
    ) -> None:
        """The other arguments are those of `BatchNorm` from `momentum` on."""
        kwargs["in_channels"] = in_channels
        super().__init__(1, *args, **kwargs)
        del self._kwargs["axis"]
        self._kwargs |= {"ndev": num_devices or num_gpus() or 1, "key": self.prefix}

    def _operator(self, F: Any) -> Any:
        return F.contrib.SyncBatchNorm


class _PixelShuffle(HybridBlock):
    """Enlarges each axis of a picture by its factor, with pixels taken from the channels."""

    _rank: int

    def __init__(self, factor: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        given: Sequence[Any] = [factor] * self._rank if isinstance(factor, numbers.Real) else factor
        self._factors = tuple(map(int, given))
        if len(self._factors) != self._rank or min(self._factors) < 1:
            raise FailedCheck(
                f"{type(self).__name__} takes one factor or {self._rank}, each at least 1, "
                f"not {factor}"
            )

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        for factor in reversed(self._factors):  # -4 splits an axis, and -2 keeps the rest
            x = F.reshape(x, (0, -4, -1, factor, -2))
        pairs = [axis + 2 + side for axis in range(self._rank) for side in (self._rank, 0)]
        return F.reshape(F.transpose(x, (0, 1, *pairs)), (0, 0) + (-3,) * self._rank)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._factors if self._rank > 1 else self._factors[0]})"


class PixelShuffle1D(_PixelShuffle):
    _rank = 1


class PixelShuffle2D(_PixelShuffle):
    _rank = 2


class PixelShuffle3D(_PixelShuffle):
    _rank = 3
