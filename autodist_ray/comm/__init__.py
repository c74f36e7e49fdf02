"""Moves tensors between replicas and owners. Nothing here passes through Ray."""
