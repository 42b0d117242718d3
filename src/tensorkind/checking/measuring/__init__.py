"""Numbers about constants, operators and outputs. No opinions: those are in `judging`."""
