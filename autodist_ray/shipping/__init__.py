"""Packs the user's code and settings on the driver, and installs them on a host."""
