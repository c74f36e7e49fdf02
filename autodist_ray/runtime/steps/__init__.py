"""The traced steps that a replica runs, with their collectives and their logs. `traces.py` is the way in."""
