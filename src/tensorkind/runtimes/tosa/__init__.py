"""Arm's TOSA reference model."""
