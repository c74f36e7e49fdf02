"""`TFTrainer.fit`: the loop, its callbacks, its progress bar and its checkpoints."""
