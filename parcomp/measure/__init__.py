"""Measures the machine at hand, and a plan on it, for comparison with the cost model."""
