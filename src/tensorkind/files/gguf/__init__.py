"""GGUF: its header, its block formats, and what llama.cpp's converter does to a checkpoint."""
