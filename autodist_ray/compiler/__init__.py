"""Turns the step of one process into the step of one replica.

`capture.py` reads the traced step, `propagate.py` gives each tensor a placement, and `lower.py` emits a replica's ops.
"""
