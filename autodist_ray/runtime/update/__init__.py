"""Applies mean gradients to variables and to their shards. Start at `apply.py`."""
