"""From numbers to verdicts, in pure functions."""
