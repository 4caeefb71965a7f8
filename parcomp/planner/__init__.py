"""Chooses a plan's `auto` fields, by pricing candidates on one trace of the model."""
