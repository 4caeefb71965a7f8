"""Checks a compiled model's gradients against the unmodified model in one process."""
