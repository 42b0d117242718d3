"""What the models are fed: sizes, generated values, and files that the user supplies."""
