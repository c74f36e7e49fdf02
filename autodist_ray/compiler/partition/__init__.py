"""Gives each tensor a placement, and emits one replica's ops. Start at `propagate.py`."""
