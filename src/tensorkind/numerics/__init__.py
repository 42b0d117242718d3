"""Cast, pack, quantise, normalise, generate and compare tensors."""
