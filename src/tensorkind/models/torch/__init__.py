"""PyTorch behind the neutral graph view: the operators that a call ran, and exported programs."""
