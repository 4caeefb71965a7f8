"""Measurements of parcomp beside the tools that it is meant to replace."""
