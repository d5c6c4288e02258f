"""Where MXNet had its exporter before 1.9."""

from refold.mx.onnx import export_model

__all__ = ["export_model"]
