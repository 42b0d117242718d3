"""Keras 3 models, run in this process on whichever back end is installed."""
