"""Dry runs: traces a step without communication, to find its variables and optimizer calls."""
