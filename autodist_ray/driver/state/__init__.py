"""Moves weights and optimizer state between the hosts, the driver and storage."""
