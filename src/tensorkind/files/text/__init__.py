"""Tensors as delimited text."""
