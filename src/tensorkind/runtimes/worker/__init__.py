"""The process that runs models, and the pipe to it."""
