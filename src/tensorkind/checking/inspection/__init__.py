"""Looks inside both models: pairs, measures and judges their operators, and says what it found."""
