"""Finds the operator at fault: pairs inner tensors, then judges each operator by its own error."""
