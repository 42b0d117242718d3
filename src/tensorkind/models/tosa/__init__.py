"""TOSA models."""
