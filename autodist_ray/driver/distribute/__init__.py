"""The driver's side of `distribute()`: gives Keras's own loops their batches and their steps."""
