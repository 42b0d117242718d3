"""The reports of `inspect`, `convert` and `diff`."""
