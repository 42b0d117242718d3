"""ExecuTorch's .pte files, with the graphs inside their XNNPACK delegates."""
