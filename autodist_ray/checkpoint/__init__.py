"""A run's state as named tensors, and its format on disk."""
