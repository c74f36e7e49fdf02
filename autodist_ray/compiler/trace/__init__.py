"""Traces a step with its optimizer calls and table lookups taken out. Start at `tracer.py`."""
