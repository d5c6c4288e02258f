"""`gluon.contrib.cnn`: convolutions that learn where to look."""

from refold.mx.gluon.contrib.cnn.conv_layers import (
    DeformableConvolution,
    ModulatedDeformableConvolution,
)

__all__ = ["DeformableConvolution", "ModulatedDeformableConvolution"]
