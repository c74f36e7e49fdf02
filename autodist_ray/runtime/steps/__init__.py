"""The traced steps that a replica runs: `own.py` for the user's, and `joined.py` for a compiled model's."""
