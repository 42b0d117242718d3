"""Keras 3 behind the neutral graph view."""
