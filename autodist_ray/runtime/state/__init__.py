"""Which variables hold each tensor of a checkpoint."""
