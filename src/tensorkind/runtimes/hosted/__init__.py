"""Models that run in this process: Python objects, and the files that their frameworks load."""
