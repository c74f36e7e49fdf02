"""What the user gave: code, variables and random state."""
