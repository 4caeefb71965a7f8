"""Traces and generated code, kept on disk from one process to the next."""
