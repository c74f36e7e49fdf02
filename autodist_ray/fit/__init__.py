"""Epochs, callbacks and logs, all on the driver."""
