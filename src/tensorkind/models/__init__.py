"""One view of a model's operators and tensors, and each format behind it."""
