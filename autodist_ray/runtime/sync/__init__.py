"""Synchronises gradients, by all-reduce or by parameter servers. Start at `step.py`."""
