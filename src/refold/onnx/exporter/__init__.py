"""From a Graph to ONNX. Only `proto` needs the onnx package."""
