"""What users call. The package's own `__init__.py`, `sgd.py`, `layers.py` and `callbacks.py` export it."""
