"""Inputs, pairing, own error and the verdict. Knows no format or runtime by name."""
