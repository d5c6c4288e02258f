"""Export to ONNX."""

from refold.mx.exporting import export

__all__ = ["export"]
