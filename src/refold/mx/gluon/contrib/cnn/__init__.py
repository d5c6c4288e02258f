"""`gluon.contrib.cnn`: convolutions that learn where to look."""

from refold.mx.gluon.nn.deformable import (
    DeformableConvolution,
    ModulatedDeformableConvolution,
)

__all__ = ["DeformableConvolution", "ModulatedDeformableConvolution"]
