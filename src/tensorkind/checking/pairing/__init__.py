"""Which tensor of the candidate stands for which of the reference."""
