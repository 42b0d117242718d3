"""One format-neutral view of a model, with ONNX, TFLite and TOSA behind it."""
