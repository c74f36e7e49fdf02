"""Runs strategies on the real, unmodified `autodist` package."""
