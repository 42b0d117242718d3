"""The hot loops. Nothing else imports Numba."""
