"""The driver's side of a run: starts the runners, asks for steps, and recovers. Start at `supervisor.py`."""
