"""Every form of a check's report."""
