"""How gradients become means. Start at `step.py`."""
