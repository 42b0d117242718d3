"""The two things that a check compares, live models or recordings, behind one protocol."""
