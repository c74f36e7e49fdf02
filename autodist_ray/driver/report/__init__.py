"""What the trainer tells people about a strategy and about where the time goes."""
