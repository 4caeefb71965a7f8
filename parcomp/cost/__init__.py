"""Prices a schedule on a cluster: its time, its communication and its memory."""
