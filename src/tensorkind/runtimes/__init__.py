"""One protocol for running models, one module per runtime, and the worker process."""
