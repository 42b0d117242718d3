"""onnxruntime-web, under Node."""
