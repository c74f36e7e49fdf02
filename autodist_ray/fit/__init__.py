"""Training by epochs: the loop, its callbacks, and what it records."""
