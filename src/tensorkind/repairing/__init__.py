"""The fewest operators to keep in float, and the model with them. Knows no format or runtime by name."""
