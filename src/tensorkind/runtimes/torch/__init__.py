"""PyTorch modules, exported programs and Hugging Face models, run in this process."""
