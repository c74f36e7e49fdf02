"""The messages of `distribute()` that hold tensors: its variables, its traced steps and its batches."""
