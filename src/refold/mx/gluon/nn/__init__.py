"""`gluon.nn`: layers. Each calls an operator, on parameters that it owns."""

from refold.mx.gluon.block import Block, HybridBlock, SymbolBlock
from refold.mx.gluon.nn import activations, basic_layers, conv_layers
from refold.mx.gluon.nn.activations import *  # noqa: F403
from refold.mx.gluon.nn.basic_layers import *  # noqa: F403
from refold.mx.gluon.nn.conv_layers import *  # noqa: F403
from refold.mx.gluon.nn.deformable import DeformableConvolution, ModulatedDeformableConvolution
from refold.mx.gluon.nn.extra_layers import Concurrent as Concatenate
from refold.mx.gluon.nn.extra_layers import HybridConcurrent as HybridConcatenate
from refold.mx.gluon.nn.extra_layers import (
    Identity,
    PixelShuffle1D,
    PixelShuffle2D,
    PixelShuffle3D,
    SyncBatchNorm,
)

__all__ = [
    "Block",
    "Concatenate",
    "DeformableConvolution",
    "HybridBlock",
    "HybridConcatenate",
    "Identity",
    "ModulatedDeformableConvolution",
    "PixelShuffle1D",
    "PixelShuffle2D",
    "PixelShuffle3D",
    "SymbolBlock",
    "SyncBatchNorm",
]
__all__ += activations.__all__
__all__ += basic_layers.__all__
__all__ += conv_layers.__all__
