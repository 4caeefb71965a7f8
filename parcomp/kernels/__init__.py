"""Operators that generated code calls: Triton on GPUs, a plain PyTorch twin elsewhere."""
