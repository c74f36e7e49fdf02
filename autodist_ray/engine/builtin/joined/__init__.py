"""Runs a compiled model's step as one process would on the joined batch, through `compiler/`. Start at `traces.py`."""
