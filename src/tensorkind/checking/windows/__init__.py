"""Working through a graph a part at a time, so that memory does not grow with its depth."""
