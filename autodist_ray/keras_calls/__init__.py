"""`distribute()`: Keras's own `fit`, `evaluate` and `predict`, with their steps on the cluster."""
