"""The `convert` command."""
