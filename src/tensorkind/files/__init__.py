"""Tensor files, one module per format."""
