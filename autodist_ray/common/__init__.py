"""Argument checks, logging, tracebacks and process settings, for every other folder."""
