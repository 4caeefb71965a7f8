"""Prints a schedule as one Python module, which is the code that runs."""
