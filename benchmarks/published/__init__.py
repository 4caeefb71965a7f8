"""Checks the cost model against training runs that others have published."""
