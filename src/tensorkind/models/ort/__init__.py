"""Models in ONNX Runtime's own format."""
